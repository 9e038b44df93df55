"""Diagnoses a step that another integration has watched, as Keras's does."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.tensorflow import checks, integration, variables
from firstfault._integrations.tensorflow.diagnose import exceptions
from firstfault._integrations.tensorflow.diagnose.investigation import TapeInvestigation, pick_check, picker
from firstfault._integrations.tensorflow.diagnoser import Diagnoser
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.watcher import Watcher
from firstfault._runtime.session import Session


class _Keeper(Diagnoser):
    """Keeps the tapes of one thread, and reports nothing."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.handler.disabled = True
        self.tapes: list[Tape] = []
        self.error: Exception | None = None  # that the step raised
        self.has_failed_call = False
        self._thread = threading.current_thread()

    def keep(self, tape: Tape) -> None:
        if threading.current_thread() is self._thread and tape not in self.tapes:
            self.tapes.append(tape)

    def raised(self, tape: Tape, error: Exception) -> None:
        self.has_failed_call = True
        self.keep(tape)


def explain_step(
    step: Callable[[], object], symptom: Symptom, place: Place, on_origin: Callable[[Origin], None]
) -> Finding | None:
    """Take `step` once more, on a tape, and return the origin of its symptom if that comes back."""
    reason: Exception | None = None
    if (keeper := _taped(step, may_raise=symptom.role == "error")) is None:
        return None
    for tape in keeper.tapes if symptom.role != "error" else keeper.tapes[-1:] if keeper.error else ():
        try:
            with np.errstate(all="ignore"):
                if keeper.error is None:
                    origin = _investigation(tape, symptom).isolate()
                else:
                    search = TapeInvestigation(tape, pick_check, may_call_python=True)
                    exceptions.expect(search, keeper.error, in_function=keeper.has_failed_call)
                    origin = exceptions.isolate(search)
                on_origin(origin)
                finding = origin.finding()
        except Exception as failure:  # an eager step with two optimizers has two tapes
            reason = failure
            continue
        whole = Place(finding.stack).inside(place)
        finding.location, finding.stack, finding.context = whole.location, whole.stack, place.context
        return finding
    if reason is not None:
        raise reason
    return None


def _investigation(tape: Tape, symptom: Symptom) -> TapeInvestigation:
    variable = None if symptom.variable is None else variables.notice(symptom.variable._value)
    own = Symptom(symptom.name, "loss" if variable is None else symptom.role, symptom.stats, variable)
    if variable is not None and symptom.role == "parameter" and (stats := tape.stats_after(variable)) is not None:
        own = checks.symptom_in(tape, variable, stats) or own
    picks = [picker(tape, own)]
    if symptom.invalid is None:  # a bad loss is a fault even where the gradients are repaired
        picks.append(picker(tape, checks.BAD_LOSS))

    def pick(*given: Any) -> Any:
        return next(filter(None, (one(*given) for one in picks)), None)

    investigation = TapeInvestigation(tape, pick, loss_too=symptom.invalid is None, may_call_python=True)
    if variable is None:
        investigation.last_resort = lambda recorder: recorder.bad_gradient or recorder.bad_loss
    return investigation


def _taped(step: Callable[[], object], *, may_raise: bool) -> _Keeper | None:
    if (usual := integration.watcher) is None:
        return None
    integration.watcher = taper = Watcher(usual.session)
    taper.diagnoser = keeper = _Keeper(usual.session)
    taper.on_close = keeper.keep
    try:
        step()
    except Exception as error:
        if not may_raise:
            raise
        keeper.error = error
    finally:
        integration.watcher = usual
        taper.finish()
    return keeper
