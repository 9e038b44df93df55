"""Diagnoses a taped step: a bad variable, an overflowing clip, or updates that are all skipped."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from firstfault import _native
from firstfault._base import debug
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.investigation import Investigation
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Key
from firstfault._diagnosis.search.rows import Batch, Trial
from firstfault._diagnosis.search.symptom import Symptom, is_worse
from firstfault._integrations.tensorflow import compat, tensors
from firstfault._integrations.tensorflow.diagnose import pipelines
from firstfault._integrations.tensorflow.diagnose.interpreter import Found, Interpreter, Shared
from firstfault._integrations.tensorflow.diagnose.origin import TapeOrigin
from firstfault._integrations.tensorflow.diagnose.recorder import TapeRecorder
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable

_MOST_DRAWS = 3

# Given a write to a variable, or the operand of a check, picks the value that is to be explained.
Pick = Callable[[TapeRecorder, Variable | None, Cell], Cell | None]


class TapeInvestigation(Investigation):
    """Replays one tape as far as the first bad value that `pick` gives."""

    recorder_type, origin_type = TapeRecorder, TapeOrigin
    origin: TapeOrigin

    def __init__(self, tape: Tape, pick: Pick, *, loss_too: bool = False, may_call_python: bool = False) -> None:
        super().__init__(tape, loss_too=loss_too)
        tape.fetch_batches()
        self._pick, self._shared = pick, Shared(tape, may_call_python)
        self.last_resort: Callable[[TapeRecorder], Cell | None] = lambda _: None  # if `pick` has given nothing
        self.expects_error = False  # the symptom is then the last bad value before an operation raises
        self.ends_in_error: Callable[[int, list[Cell]], bool] | None = None  # as for `Interpreter.run`

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with super().undisturbed(), compat.record.stop_recording():
            yield

    def experiment(self, finding: Finding) -> Finding:
        if self._shared.draws:
            finding.notes.append("the replay drew other random numbers than the step had, and gave the same symptom")
        return super().experiment(finding)

    def _name_elsewhere(self, finding: Finding, batch: Batch, bad: list[int], faulty: Trial) -> Finding:
        return pipelines.name_rows(finding, batch, bad, faulty)

    def clip_behind(self, divisor: Cell | None, kind: str) -> Finding | None:
        """Return the finding for a clip, if the origin is the overflow of a norm that gradients were divided by."""
        op = self.origin.op
        if divisor is None or op is None or op.site.backward or not op.from_gradient or self.origin.stats.nan:
            return None
        name = next((function.lstrip("_") for function, _ in op.site.callers if "clip_by" in function), op.site.name)
        return self.as_clip(divisor, [(weight.name, tuple(weight.shape)) for weight in self.taped.sources], name, kind)

    def _diagnose(self, symptom: Symptom) -> Finding:
        finding = super()._diagnose(symptom)
        if self.origin.is_carried and self.origin.recorder.lost_gradient is not None:
            self._pick, self.loss_too, self.benign = lambda *_: None, True, []
            self.last_resort = lambda recorder: recorder.lost_gradient
            finding = self.isolate().finding()
            finding.confidence = "inferred"
            finding.notes.append("the bad gradient left TensorFlow, and a bad value then came back for the update")
        elif symptom.invalid is None and finding.phase in ("clip", "optimizer"):
            return self.clip_behind(self.origin.symptom.divisor, "inf") or finding
        return finding

    def _run(self, recorder: TapeRecorder, others: Mapping[Key, Any]) -> tuple[Cell | None, str]:
        def on_write(variable: Variable | None, cell: Cell) -> None:
            if (picked := self._pick(recorder, variable, cell)) is not None and recorder.is_suspect(picked):
                name = "loss" if picked is recorder.bad_loss else "the check" if variable is None else variable.name
                raise Found(picked, name)

        try:
            Interpreter(self._shared, recorder, others, on_write).run(self.ends_in_error)
        except Found as found:
            return found.cell, found.name
        except Exception as error:
            if not self.expects_error or isinstance(error, CannotReplay):
                raise
            if recorder.latest is None:
                raise CannotReplay("it raises without any bad value") from error
            return recorder.latest, "the operation that raised"
        return self.last_resort(recorder), "the gradient" if self.loss_too else "the check"

    def _prefers(self, of_loss: Origin, of_symptom: Origin | None) -> bool:
        return of_symptom is not None and of_loss.trace.origin <= of_symptom.trace.origin

    def _reproduce(self) -> Origin:
        for _ in range(_MOST_DRAWS):
            self._shared.draws.clear()
            if (origin := self.replay()) is not None:
                return origin
            if not self._shared.draws:
                raise CannotReplay("one operation at a time, the same step gave no bad value")
        raise CannotReplay("its random numbers cannot be drawn again, and with others it is healthy")

    def _batch(self) -> Mapping[Key, Any]:
        used = [given for at, given in enumerate(self.origin.recorder.batches) if self.origin.symptom.batches >> at & 1]
        batch = {given.key: tensors.on_host(given.array) for given in used if given.updates == used[-1].updates}
        # In eager code, axes and shapes arrive as tensors too.
        rows = len(max(batch.values(), key=lambda array: array.size, default=()))
        return {key: array for key, array in batch.items() if len(array) == rows}


def picker(tape: Tape, symptom: Symptom) -> Pick:
    """Return the `Pick` that recognizes this symptom in a replay."""

    def pick(recorder: TapeRecorder, variable: Variable | None, cell: Cell) -> Cell | None:
        if variable is None or symptom.role == "loss":
            return recorder.bad_loss if variable is not None and variable.is_parameter else None
        if variable is symptom.variable and (symptom.inherited or not variable.is_parameter):
            return cell
        is_bad = variable.is_parameter and symptom.role == "parameter" and cell.value >= 0
        was = tensors.stats_of(tape.before[variable]) if is_bad else None
        return cell if was is not None and is_worse(recorder.graph.value(cell.value).stats, was) else None

    return pick


def pick_check(_: TapeRecorder, variable: Variable | None, cell: Cell) -> Cell | None:
    """Pick the operand of one of the program's own checks."""
    return None if variable else cell


def investigate(tape: Tape, symptom: Symptom) -> Finding:
    """Return the origin of a bad variable or loss, or else just what was seen."""
    search = TapeInvestigation(tape, picker(tape, symptom), loss_too=symptom.invalid is None, may_call_python=True)
    return search.explain(symptom)


def overflowing_clip(tape: Tape) -> Finding | None:
    """Return the finding for a step whose clip overflowed, or None if a replay shows no such thing."""
    search = TapeInvestigation(tape, lambda _, variable, cell: cell.divisor if variable in tape.sources else None)
    with search.undisturbed(), debug.tolerate():
        if isinstance(origin := search.replay(), TapeOrigin):
            search.origin = origin
            return (finding := search.clip_behind(origin.symptom, "silent")) and search.experiment(finding)
    return None


def failed_check(tape: Tape) -> Finding | None:
    """Return the origin of the last bad value, for a step that the program has given up."""
    search = TapeInvestigation(tape, pick_check, may_call_python=True)
    search.last_resort = lambda recorder: recorder.latest if tape.entries[-1].outputs else None
    with search.undisturbed(), debug.tolerate():
        return search.experiment(search.isolate().finding())
    return None


def as_optimizer_state(tape: Tape, symptom: Symptom) -> Symptom | None:
    """Return the symptom as an optimizer's, if the variable is made from gradients and the update depends on it."""
    spoiled: list[tuple[TapeRecorder, Cell]] = []
    updates: list[bytes] = []

    def note(recorder: TapeRecorder, variable: Variable | None, cell: Cell) -> None:
        if variable is symptom.variable and recorder.is_suspect(cell) and cell.from_gradient:
            spoiled.append((recorder, cell))
        elif variable is not None and variable.is_parameter:
            updates.append(tensors.on_host(cell.array).tobytes())

    search = TapeInvestigation(tape, note)
    with search.undisturbed(), debug.tolerate():  # then nothing shows that it is more than a metric
        search.replay()
        if not spoiled or (trace := spoiled[0][0].graph.trace(spoiled[0][1].value)) is None:
            return None
        (recorder, cell), plain = spoiled[0], updates[:]
        # An eager operation reads a variable that it is given without telling, so the value also arrives from outside.
        held = tensors.on_host(cell.array).tobytes()
        reads = [given.key for given in recorder.bad_inputs.values() if tensors.on_host(given.array).tobytes() == held]
        search.replay([recorder.key_of(trace.origin), *reads])
        if updates[len(plain) :] != plain:
            frozen = _native.explain_frozen(symptom.name, "state", 0.0, cell.array.dtype.name)
            return replace(symptom, role="optimizer", invalid=frozen)
    return None


def endless_skipping(tape: Tape, count: int, scale: float | None) -> Finding | None:
    """Return the origin of the gradient that was refused in a step that changed no weight, if there was one."""
    search = TapeInvestigation(tape, lambda *_: None, loss_too=True)
    search.last_resort = lambda recorder: recorder.bad_gradient
    with search.undisturbed(), debug.tolerate():
        finding = search.isolate().finding()
        if scale is None:
            return finding.reword(Message("search.no_updates", count=count, gradient=finding.message))
        message = Message("rules.skipping", count=count, scale=scale, gradient=finding.message)
        return replace(finding, kind="silent").reword(message.worded_for("tensorflow"))
    return None
