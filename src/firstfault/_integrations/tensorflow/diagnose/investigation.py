"""The whole diagnosis of one symptom: reproduce it, isolate its origin, and then look for the row."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding, kind_of, label
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.search.explaining import benign
from firstfault._diagnosis.search.tracing import Key
from firstfault._integrations.tensorflow import checks, tensors
from firstfault._integrations.tensorflow.checks import Symptom
from firstfault._integrations.tensorflow.compat import record
from firstfault._integrations.tensorflow.diagnose.account import Account
from firstfault._integrations.tensorflow.diagnose.interpreter import CannotReplay, Found, Interpreter, Shared
from firstfault._integrations.tensorflow.diagnose.recorder import Cell, Recorder
from firstfault._integrations.tensorflow.diagnose.wording import finding_of, in_tensorflow
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import Explanation

_SECONDS_TO_EXPLAIN, _SECONDS_TO_EXPERIMENT = 180, 60
_MOST_DRAWS = 3

# Given a write to a variable, or the operand of a check, picks the value that is to be explained.
Pick = Callable[[Recorder, Variable | None, Cell], Cell | None]


@dataclass
class Replayed:
    recorder: Recorder
    trace: _native.Trace | None = None
    symptom: Cell | None = None
    ending: str = ""

    @property
    def origin(self) -> Key | None:
        return None if self.trace is None else self.recorder.key_of(self.trace.origin)


def picker(tape: Tape, symptom: Symptom) -> Pick:
    def pick(recorder: Recorder, variable: Variable | None, cell: Cell) -> Cell | None:
        if variable is None or symptom.role == "loss":
            return recorder.bad_loss if variable is not None and variable.is_parameter else None
        if variable is symptom.variable and (symptom.inherited or not variable.is_parameter):
            return cell
        is_hurt = variable.is_parameter and symptom.role == "parameter" and cell.value >= 0
        was = tensors.stats_of(tape.before[variable]) if is_hurt else None
        return cell if was is not None and checks.is_worse(recorder.graph.value(cell.value).stats, was) else None

    return pick


def investigate(tape: Tape, symptom: Symptom) -> Finding:
    """Always answers, if only with what was seen."""
    pick = picker(tape, symptom)
    with undisturbed():
        try:
            if not symptom.stats.bad or (symptom.inherited and symptom.invalid is not None):
                return _observed(tape, symptom)
            investigation = Investigation(tape, pick, loss_too=symptom.invalid is None, may_call_python=True)
            account = investigation.isolate()
            if account.is_carried and investigation.first.recorder.lost_gradient is not None:
                investigation = Investigation(tape, lambda *_: None, loss_too=True, may_call_python=True)
                investigation.last_resort = lambda recorder: recorder.lost_gradient
                finding = investigation.isolate().finding()
                finding.confidence = "inferred"
                finding.notes.append("the bad gradient left TensorFlow, and a bad value then came back for the update")
                investigation.finish(finding)
                return finding
            finding = account.finding()
            if symptom.invalid is not None:
                _as_silent(finding, account, symptom)
            elif finding.phase in ("clip", "optimizer"):
                finding = _as_clip(investigation, account, "inf") or finding
        except Exception as failure:
            reason = (
                str(failure) if isinstance(failure, CannotReplay) else f"it raised {type(failure).__name__}: {failure}"
            )
            finding = _observed(tape, symptom)
            finding.notes.append(f"a replay of the step did not reproduce it: {reason}")
            return finding
        investigation.finish(finding)
        return finding


def overflowing_clip(tape: Tape) -> Finding | None:
    with undisturbed(), contextlib.suppress(Exception):  # then nothing shows that the step was anything but idle
        investigation = Investigation(
            tape, lambda _, variable, cell: cell.divisor if variable in tape.sources else None
        )
        replayed = investigation.first = investigation.replay()
        if replayed.trace is not None:
            account = Account(tape, replayed.recorder, replayed.trace, replayed.ending)
            if (finding := _as_clip(investigation, account, "silent")) is not None:
                investigation.finish(finding)
            return finding
    return None


def failed_check(tape: Tape) -> Finding | None:
    """Return the origin of the last bad value, for a step that the program has given up."""
    with undisturbed(), contextlib.suppress(Exception):
        investigation = Investigation(tape, lambda _, variable, cell: None if variable else cell, may_call_python=True)
        investigation.last_resort = lambda recorder: recorder.latest if tape.entries[-1].outputs else None
        investigation.finish(finding := investigation.isolate().finding())
        return finding
    return None


def as_optimizer_state(tape: Tape, symptom: Symptom) -> Symptom | None:
    """Return the symptom as an optimizer's, if the variable is made from gradients and the update depends on it."""
    spoiled: list[Cell] = []
    updates: list[bytes] = []

    def note(_: Recorder, variable: Variable | None, cell: Cell) -> None:
        if variable is symptom.variable:
            spoiled.append(cell)
        elif variable is not None and variable.is_parameter:
            updates.append(tensors.on_host(cell.tensor).tobytes())

    with undisturbed(), contextlib.suppress(Exception):  # then nothing shows that it is more than a metric
        investigation = Investigation(tape, note)
        recorder = investigation.replay().recorder
        cell = next(each for each in spoiled if recorder.is_suspect(each) and each.from_gradient)
        trace, plain = recorder.graph.trace(cell.value), updates[:]
        updates.clear()
        # An eager operation reads a variable that it is given without telling, so the value also arrives from outside.
        held = tensors.on_host(cell.tensor).tobytes()
        reads = [each.key for each in recorder.arrivals.values() if tensors.on_host(each.tensor).tobytes() == held]
        if trace is not None and investigation.replay([recorder.key_of(trace.origin), *reads]) and updates != plain:
            frozen = _native.explain_frozen(symptom.name, "state", 0.0, cell.tensor.dtype.name)
            return Symptom("optimizer", symptom.variable, symptom.stats, invalid=frozen)
    return None


def endless_skipping(tape: Tape, count: int, scale: float | None) -> Finding | None:
    """For a step that changed no weight: the origin of the gradient that was refused, if there was one."""
    with undisturbed(), contextlib.suppress(Exception):
        investigation = Investigation(tape, lambda *_: None, loss_too=True)
        investigation.last_resort = lambda recorder: recorder.bad_gradient
        finding = investigation.isolate().finding()
        if scale is None:
            finding.cause = f"{count} steps in a row changed no weight, so the model is not learning. {finding.cause}"
            return finding
        whole = _native.explain_skipping(count, scale, Explanation(finding.code, finding.cause, finding.fix))
        finding.code, finding.cause, finding.kind = whole.code, in_tensorflow(whole.cause), "silent"
        return finding
    return None


class Investigation:
    def __init__(self, tape: Tape, pick: Pick, *, loss_too: bool = False, may_call_python: bool = False) -> None:
        self.tape, self._pick, self._loss_too = tape, pick, loss_too
        self._shared = Shared(tape, may_call_python)
        self._shared.deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        self._bystanders: list[Key] = []
        self.last_resort: Callable[[Recorder], Cell | None] = lambda _: None
        self.expects_error = False  # the symptom is then the last bad value before an operation raises
        self.ends_in_error: Callable[[int, list[Cell]], bool] | None = None  # as for `Interpreter.run`
        self.first: Replayed

    def replay(
        self, sanitized: Collection[Key] = (), kept: Collection[object] = (), others: Mapping[Key, Any] | None = None
    ) -> Replayed:
        recorder = Recorder(sanitized, kept)

        def heard(variable: Variable | None, cell: Cell) -> None:
            if (picked := self._pick(recorder, variable, cell)) is not None and recorder.is_suspect(picked):
                name = "loss" if picked is recorder.bad_loss else "the check" if variable is None else variable.name
                raise Found(picked, name)

        try:
            Interpreter(self._shared, recorder, others or {}, heard).run(self.ends_in_error)
            symptom, ending = self.last_resort(recorder), "the gradient" if self._loss_too else "the check"
        except Found as found:
            symptom, ending = found.cell, found.name
        except Exception as error:
            if not self.expects_error or isinstance(error, CannotReplay):
                raise
            if (latest := recorder.latest) is None:
                raise CannotReplay("it raises without any bad value") from error
            symptom, ending = latest, "the operation that raised"
        trace = None if symptom is None else recorder.graph.trace(symptom.value)
        # What spoils the loss often spoils its own derivative afresh, and then the gradients do not lead back to it.
        loss = recorder.bad_loss if self._loss_too and trace is not None else None
        earlier = None if loss is None else recorder.graph.trace(loss.value)
        if earlier is not None and trace is not None and earlier.origin <= trace.origin:
            return Replayed(recorder, earlier, loss, "loss")
        return Replayed(recorder, trace, symptom, ending)

    def isolate(self) -> Account:
        first = self._reproduce()
        with contextlib.suppress(Exception):
            self._bystanders = benign(first.origin, lambda sanitized: self.replay(sanitized).origin)
        self._shared.deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        alone = self.replay(self._bystanders) if self._bystanders else first
        again = self.replay(self._bystanders, self._account(alone).operations())
        self.first = again if again.origin == alone.origin else alone
        return self._account(self.first)

    def is_cured_by_healing(self) -> bool:
        """Return whether the step gets past its exception once the origin's value is made finite."""
        return self.first.origin is not None and self.replay([*self._bystanders, self.first.origin]).trace is None

    def finish(self, finding: Finding) -> None:
        if self._shared.draws:
            finding.notes.append("the replay drew other random numbers than the step had, and gave the same symptom")
        if finding.phase == "state" or finding.code == "FF1209":
            return
        self._shared.deadline = time.monotonic() + _SECONDS_TO_EXPERIMENT
        try:
            self._find_rows(finding)
        except Exception as failure:
            finding.notes.append(f"the experiments did not finish: {failure}")

    def _reproduce(self) -> Replayed:
        for _ in range(_MOST_DRAWS):
            self._shared.draws.clear()
            if (replayed := self.replay()).trace is not None:
                return replayed
            if not self._shared.draws:
                raise CannotReplay("one operation at a time, the same step gave no bad value")
        raise CannotReplay("its random numbers cannot be drawn again, and with others it is healthy")

    def _account(self, replayed: Replayed) -> Account:
        assert replayed.trace is not None
        return Account(self.tape, replayed.recorder, replayed.trace, replayed.ending)

    def _find_rows(self, finding: Finding) -> None:
        first = self.first
        assert first.symptom is not None
        used = [each for at, each in enumerate(first.recorder.batches) if first.symptom.batches >> at & 1]
        used = [each for each in used if each.updates == used[-1].updates]
        # In eager code, axes and shapes arrive as tensors too.
        largest = max((each.tensor for each in used), key=lambda each: each._num_elements(), default=None)
        used = [each for each in used if largest is not None and len(each.tensor) == len(largest)]

        def faulty(others: dict[int, Any]) -> bool | None:
            changed = {used[at].key: tensors.tensor_of(each, used[at].tensor.dtype) for at, each in others.items()}
            replayed = self.replay(self._bystanders, others=changed)
            if replayed.trace is None or replayed.recorder.updates > first.recorder.updates:
                return False
            return True if replayed.origin == first.origin else None

        batch = rows.batch_in({at: tensors.on_host(each.tensor) for at, each in enumerate(used)})
        if guilty := rows.guilty_rows(batch, faulty):
            rows.accuse(finding, batch, guilty, tensors.is_tensor, faulty)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    with pause_hang_timer(), record.stop_recording(), np.errstate(all="ignore"):
        yield


def _observed(tape: Tape, symptom: Symptom) -> Finding:
    seen = f"in {symptom.name}, {label(symptom.stats)}" if symptom.stats.bad and symptom.variable else None
    fields = {"step": tape.number, "label": seen, "tensor": symptom.variable and symptom.name}
    if symptom.invalid is not None:
        return finding_of(symptom.invalid, "silent", "observed", tape.place(), phase="state", **fields)
    fix = (
        "Call tf.config.run_functions_eagerly(True) first, so that each operation is seen as it runs. If the fault "
        "then goes away, run `firstfault doctor`."
    )
    explanation = Explanation("FF0002", f"After this step, {symptom.name} is not finite.", fix)
    return finding_of(explanation, kind_of(symptom.stats), "observed", tape.place(), **fields)


def _as_clip(investigation: Investigation, account: Account, kind: str) -> Finding | None:
    """If the origin is the overflow of a norm that the gradients were then divided by."""
    symptom, op, tape = investigation.first.symptom, account.op, investigation.tape
    divisor = None if symptom is None else symptom if kind == "silent" else symptom.divisor
    if divisor is None or op is None or op.site.backward or not op.from_gradient or account.stats.nan:
        return None
    parts, weights = list((divisor.squares or {}).values()), list(tape.sources)
    if [tuple(each.shape) for each in weights] != [shape for shape, _ in parts]:
        alike = [[each for each in weights if tuple(each.shape) == shape] for shape, _ in parts]
        weights = [each[0] for each in alike] if all(len(each) == 1 for each in alike) else []
    named = [(each.name, norm) for each, (_, norm) in zip(weights, parts, strict=False)]
    total = math.hypot(*(norm for _, norm in parts))
    explanation = _native.explain_clip(total, divisor.tensor.dtype.name, named, True)
    name = next((each.function.lstrip("_") for each in op.site.frames if "clip_by" in each.function), op.site.name)
    finding = finding_of(explanation, kind, "reproduced", op.site.place(), phase="clip", op=name)
    effect = "made every gradient NaN" if kind == "inf" else "set it to 0" if len(parts) == 1 else None
    finding.cause = finding.cause.replace("set every gradient to 0", effect) if effect else finding.cause
    finding.step, finding.label = tape.number + op.updates, "the norm of the gradients is Inf"
    return finding


def _as_silent(finding: Finding, account: Account, symptom: Symptom) -> None:
    assert symptom.invalid is not None
    explanation = symptom.invalid
    if symptom.role == "optimizer" and finding.phase == "optimizer" and account.op is not None and account.op.inputs:
        gradient = next((each for each in account.op.inputs if each.from_gradient), account.op.inputs[0]).tensor
        stats = tensors.stats_of(gradient)
        explanation = _native.explain_frozen(symptom.name, "state", max(-stats.min, stats.max), gradient.dtype.name)
    in_tensorflow.make_silent(finding, explanation, symptom.name)
