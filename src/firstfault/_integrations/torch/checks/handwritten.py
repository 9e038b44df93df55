"""Checks the updates that a program writes into its parameters itself, with no optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import kind_of
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks import assigned, damage, follow_up
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.checks.progress import OptimizerProgress
from firstfault._integrations.torch.diagnose.plan import Input, Plan, Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_TAME = ("clamp", "clip", "div", "addcdiv", "masked_", "where", "min", "max")
# With these a program puts an infinity into a divisor on purpose, to leave some weights as they are.
_SELECTS = ("where", "masked_fill", "index_put", "index_fill", "fill")
# These only store the values that they are given, or that they draw.
_STORES = """
    copy index_put index_copy fill masked_fill index_fill zero normal uniform trunc_normal constant kaiming_uniform
"""


class HandwrittenUpdates:
    """Checks one thread's writes to parameters."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self._harmless: set[tuple[object, int]] = set()  # lines whose infinities are deliberate
        self.state = HandwrittenState(checker)

    def updating(self) -> OptimizerProgress | None:
        """Add a step to the history, before its first write. The tape adds ordinary steps to the result by itself."""
        checker, progress = self._checker, self._diagnoser.by_hand
        if self._diagnoser.handler.is_following:
            follow_up.before_update(self._diagnoser, checker.parameters_of_step(), None)
        is_new = progress.training is None or any(parameter is None for parameter in progress.parameters())
        if is_new and not self._diagnoser.is_quiet:
            progress.training = checker.session.damage.begin_training()
        if checker.session.stopped:
            checker.session.stop_again()
        checker.catch_up()
        if not self._diagnoser.is_quiet:
            if not (parameters := progress.parameters()) or any(parameter is None for parameter in parameters):
                progress.follow(parameters_on(self._tape), self._diagnoser)
                parameters = progress.parameters()
            survey = tensors.survey([None if p is None else p.grad for p in parameters])
            if self._tape.remember_step(progress.history, survey.norms, ()):
                self.warn()
        checker.updated(checker.context.steps + 1)
        return None if self._diagnoser.is_quiet else progress

    def warn(self) -> None:
        """Report that the updates by hand are diverging."""
        self._diagnoser.by_hand.warn(self._diagnoser.handler)

    def writing(self, check: Callable[[Entry, list[Tensor]], None], entry: Entry, inputs: list[Tensor]) -> None:
        """Make a check of a write to a parameter. With no gradient behind it, that is a copy and no step."""
        checker, diagnoser = self._checker, self._diagnoser
        checker.flush()
        targets = [tensor for argument, tensor in zip(entry.arguments, inputs, strict=True) if argument.written]
        is_copy = not self._tape.updating_by_hand and not any(call.pinned for call in self._tape.entries())
        if is_copy and checker.session.damage.is_muted and diagnoser.handler.is_following:
            follow_up.written(diagnoser, targets)
        elif not is_copy and not self._tape.updating_by_hand and diagnoser.handler.is_following:
            follow_up.before_update(diagnoser, checker.parameters_of_step(), None)
        with assigned(checker, "copied_to", targets if is_copy else None):
            check(entry, inputs)

    def before_write(self, entry: Entry, inputs: list[Tensor]) -> None:
        """Report a write that is about to use a bad value, or gradients that an overflow has spoiled."""
        checker, diagnoser, tape = self._checker, self._diagnoser, self._tape
        if diagnoser.is_quiet or _line(entry) in self._harmless:
            return
        target, operands = _target_and_operands(entry, inputs)
        if self._is_unfilled(operands):
            return
        diagnosis: Diagnosis | None = None
        bad = [stats for stats in map(tensors.stats_if_bad, operands or inputs) if stats is not None]
        # An infinite bound or divisor leaves a finite result, and that is checked after the write.
        if bad and (any(stats.nan for stats in bad) or not traits.op_of(entry).startswith(_TAME)):
            anomaly = checker.gradients.anomaly(parameters_on(self._tape))
            diagnosis = diagnoser.diagnose(anomaly) if anomaly else None
            if diagnosis is None or not diagnosis.explained:
                plans = checker.plans(Sign.INPUT, [entry])
                diagnosis = self._diagnose(entry, inputs, operands or inputs, plans) or diagnosis
        elif (anomaly := checker.gradients.bad_loss()) and not tensors.any_bad(p.grad for p in parameters_on(tape)):
            diagnosis = diagnoser.diagnose(anomaly) if checker.gradients.anomaly(parameters_on(self._tape)) else None
        else:
            diagnosis = self.state.diagnosis(entry, target) or checker.clips.diagnosis()
            diagnosis = diagnosis or (checker.clips.diagnosis_of_update() if entry.stalled else None)
        if checker.gradients.bad_loss() is None or diagnosis is not None:
            checker.gradients.dropping = False
            checker.gradients.forget()
            checker.clips.forget()
        if diagnosis is not None:
            diagnoser.handle(diagnosis, intact=not self._tape.updating_by_hand)

    def after_bad_write(self, entry: Entry, inputs: list[Tensor]) -> None:
        """Report a write that has left a bad value in a parameter."""
        if self._diagnoser.is_quiet or _line(entry) in self._harmless:
            return
        target, operands = _target_and_operands(entry, inputs)
        # A parameter that has been trained was initialised long ago, whatever its memory held when it was allocated.
        runs = (*self._diagnoser.optimizers.values(), *self._diagnoser.recent, self._diagnoser.by_hand)
        trained = [parameter for run in runs for parameter in run.parameters()]
        is_new = all(p is None or tensors.address(p) != tensors.address(target) for p in trained)
        if _stores_finite_values(entry, target, operands) or self._is_unfilled(inputs if is_new else operands):
            return  # the bad values were there before, and are a fault only if the model uses them
        if damage.stop_after_ignored(self._checker):
            return
        targets = [tensor for argument, tensor in zip(entry.arguments, inputs, strict=True) if argument.written]
        if (diagnosis := self._diagnose(entry, inputs, targets, self._plans_of_write(entry, inputs))) is not None:
            self._diagnoser.handle(diagnosis, intact=False)

    def spoils(self, entry: Entry, inputs: list[Tensor]) -> bool:
        """Return whether a write leaves a bad value when it is run again on finite weights."""
        return any(map(self._checker.shows_symptom, self._plans_of_write(entry, inputs)))

    def _plans_of_write(self, entry: Entry, inputs: list[Tensor]) -> list[Plan]:
        plans = self._checker.plans(Sign.OUTPUT, [entry])
        for position, (argument, tensor) in enumerate(zip(entry.arguments, inputs, strict=True)):
            for plan in plans if argument.written else ():
                plan.calls[-1].inputs[position] = Input(_as_before(entry, tensor), written=True)
        return plans

    def drop_if_bad(self) -> None:
        """Zero the gradients of a bad step under skip, as the program's own update cannot be left out."""
        checker, parameters = self._checker, parameters_on(self._tape)
        if not checker.gradients.dropping:
            anomaly = checker.gradients.anomaly(parameters)
            if anomaly is None or not self._diagnoser.handle(self._diagnoser.diagnose(anomaly), droppable=True):
                return
        checker.gradients.undo_step(parameters)
        checker.gradients.dropping = False
        checker.gradients.forget()

    def _is_unfilled(self, values: list[Tensor]) -> bool:
        """Tell whether some are bad, and all of those only because `torch.empty` has left them so."""
        origins = [self._checker.context.origin_of_bad(value) for value in values if tensors.any_bad([value])]
        return bool(origins) and all(origin and "empty" in traits.op_of(origin[0]) for origin in origins)

    def _diagnose(
        self, entry: Entry, inputs: list[Tensor], symptoms: list[Tensor], plans: list[Plan]
    ) -> Diagnosis | None:
        stats = next(filter(None, map(tensors.stats_if_bad, symptoms)))
        target, _ = _target_and_operands(entry, inputs)
        names = Names()
        name = names.parameter(target)
        message = Message("torch.bad_update", name=name, label=tensors.label(stats))
        seen = finding_of(message, kind_of(stats), "observed", place_of(entry), phase="optimizer", step=entry.step)
        for plan in plans:
            plan.calls[-1].updates = True
        diagnosis = self._diagnoser.diagnose(Anomaly(seen, name, plans, symptoms))
        if not diagnosis.explained and not stats.nan:
            self._harmless.add(_line(entry))
            return None
        diagnosis.finding.tensor = diagnosis.finding.tensor or names.tensor(target)
        diagnosis.stored = [*symptoms, *inputs]
        return diagnosis


def _target_and_operands(write: Entry, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the first tensor that a call writes to, and those that it only reads."""
    pairs = list(zip(write.arguments, inputs, strict=True))
    target = next(tensor for argument, tensor in pairs if argument.written)
    return target, [tensor for argument, tensor in pairs if not argument.written]


def _stores_finite_values(write: Entry, target: Tensor, operands: list[Tensor]) -> bool:
    """Tell whether a write cannot have made a bad value, as when it fills one part of a new parameter."""
    if traits.op_of(write) not in _STORES.split() or write.constant:
        return False
    others = [*(write.args or ()), *(write.kwargs or {}).values()]
    numbers = [torch.tensor(value, dtype=torch.float64) for value in others if isinstance(value, float)]
    # A value that is finite may still overflow the target's type.
    return not tensors.any_bad(value.detach().to(target.dtype) for value in (*operands, *numbers))


def _as_before(entry: Entry, target: Tensor) -> Tensor:
    """Return a stand-in for what a write has overwritten. A division leaves NaN only where it found 0."""
    divides = traits.op_of(entry) == "div"
    return target.detach().nan_to_num(0.0, 0.5, 0.5) if divides else tensors.sanitized(target)


def _line(entry: Entry) -> tuple[object, int]:
    return entry.stack.frames()[0][:2]


@dataclass
class _Overflow:
    """Infinite state that a division has read."""

    entry: Entry  # the call that left the state infinite
    stats: _native.Stats
    dtype: str
    epoch: int
    line: tuple[object, int]  # of the division


class HandwrittenState:
    """Finds the state of a hand-written update that has overflowed, such as its own second moment.

    The update divides by that state, so it is zero from then on, while the loss and the weights stay finite.
    """

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape = checker, checker.tape
        self._overflow: _Overflow | None = None
        self._accepted: set[tuple[object, int]] = set()  # lines that were reported, or whose infinities are deliberate

    def infinite_divisor(self, division: Entry, position: int) -> None:
        """Look for infinite state behind a divisor that was computed from gradients."""
        epoch = self._checker.context.epoch
        line = _native.Stack.capture(self._checker.tapes.loop_variables).frames()[0][:2]
        is_known = line in self._accepted or (self._overflow and self._overflow.epoch == epoch)
        if is_known or self._checker.diagnoser.is_quiet:
            return
        calls, carries_state = self._calls_behind(division.arguments[position].producer)
        if any(traits.op_of(entry) in _SELECTS for entry in calls):
            self._accepted.add(line)
            return
        for entry in calls if carries_state else ():
            for _, state in self._tape.live_outputs(entry.id):
                if (stats := tensors.stats_if_bad(state)) is not None:
                    self._overflow = _Overflow(entry, stats, tensors.dtype_name(state), epoch, line)
                    return

    def diagnosis(self, write: Entry, target: Tensor) -> Diagnosis | None:
        """Return the fault, if this write to a parameter was computed from such a division."""
        overflow = self._overflow
        if overflow is None or not write.stalled or overflow.epoch != self._checker.context.epoch:
            return None
        self._overflow = None
        self._accepted.add(overflow.line)
        same = [p for p in parameters_on(self._tape) if tensors.address(p) == tensors.address(target)]
        gradient = tensors.stats_of(same[0].grad if same else None)
        largest = max(abs(gradient.min), abs(gradient.max)) if gradient.count else 0.0
        if gradient.bad:  # that is the fault, and the state only shows it
            return None
        names, place = Names(), place_of(overflow.entry)
        explanation = _native.explain_frozen(names.parameter(target), "state", largest, overflow.dtype)
        finding = finding_of(explanation, "silent", "observed", place, phase="optimizer", step=write.step)
        finding.op, finding.tensor = traits.op_of(overflow.entry), names.tensor(target)
        finding.label = f"in this state, {tensors.label(overflow.stats)}"
        return Diagnosis(finding)

    def _calls_behind(self, root: int) -> tuple[list[Entry], bool]:
        """Return this step's arithmetic that leads to a call, in order, and whether it reads more than gradients."""
        entries = self._tape.entries()
        passes = [call.id for call in entries if call.kind is Kind.backward or call.traits & Trait.DIFFERENTIATES]
        recent = {call.id: call for call in entries if call.id >= max(passes, default=0) and call.from_gradient}
        found: dict[int, Entry] = {}
        waiting, carries_state = [root], False
        while waiting:
            entry = recent.get(waiting.pop())
            if entry is None or entry.id in found or entry.traits & (Trait.GETS_GRADIENT | Trait.DIFFERENTIATES):
                continue
            found[entry.id] = entry
            waiting += (producers := [argument.producer for argument in entry.arguments])
            carries_state = carries_state or any(producer not in recent for producer in producers)
        return [found[key] for key in sorted(found)], carries_state
