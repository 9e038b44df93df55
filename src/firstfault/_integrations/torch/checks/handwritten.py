"""Updates that a program writes into its parameters itself, with no optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.findings import kind_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.frozen import HandwrittenState
from firstfault._integrations.torch.checks.gradients import parameters_on, zero_gradients
from firstfault._integrations.torch.checks.judge import Case, Verdict, observed
from firstfault._integrations.torch.diagnose.plan import Input, Plan, Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_TAME = ("clamp", "clip", "div", "addcdiv", "masked_", "where", "min", "max")
# These only store the values that they are given, or that they draw.
_STORES = """
    copy index_put index_copy fill masked_fill index_fill zero normal uniform trunc_normal constant kaiming_uniform
"""


class HandwrittenUpdates:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self._harmless: set[tuple[object, int]] = set()  # lines whose infinities are deliberate
        self.state = HandwrittenState(sentinel)

    def updating(self) -> None:
        """The first write of a step is about to happen."""
        sentinel, progress = self._sentinel, self._judge.by_hand
        if sentinel.session.stopped:
            sentinel.session.insist()
        sentinel.catch_up()
        if not self._judge.resting:
            parameters = progress.parameters()
            if not parameters or any(each is None for each in parameters):
                progress.follow(parameters_on(self._tape))
                progress.record(sentinel.session, self._judge.models.values())
                parameters = progress.parameters()
                self._judge.landmarks.add(sentinel.context.steps)
            survey = tensors.survey([None if each is None else each.grad for each in parameters])
            if self._tape.remember_step(progress.history, survey.norms, ()):
                progress.warn(sentinel.session)
        sentinel.updated(sentinel.context.steps + 1)

    def before_write(self, entry: Entry, inputs: list[Tensor]) -> None:
        sentinel, judge = self._sentinel, self._judge
        if judge.resting or _line(entry) in self._harmless:
            return
        target, operands = _target_and_operands(entry, inputs)
        if self._is_unfilled(operands):
            return
        verdict: Verdict | None = None
        bad = [stats for stats in map(tensors.stats_if_bad, operands or inputs) if stats is not None]
        # An infinite bound or divisor leaves a finite result, and that is checked after the write.
        if bad and (any(stats.nan for stats in bad) or not traits.op_name(entry.callable).startswith(_TAME)):
            case = sentinel.gradients.case(parameters_on(self._tape))
            verdict = judge.diagnose(case) if case else None
            if verdict is None or not verdict.explained:
                verdict = (
                    self._diagnose(entry, inputs, operands or inputs, sentinel.plans(Sign.INPUT, [entry])) or verdict
                )
        elif (case := sentinel.gradients.bad_loss()) is not None and not tensors.any_bad(_gradients(self._tape)):
            verdict = judge.diagnose(case) if sentinel.gradients.case(parameters_on(self._tape)) else None
        else:
            verdict = self.state.verdict(entry, target) or sentinel.clips.verdict()
            verdict = verdict or (sentinel.clips.verdict_on_update() if entry.stalled else None)
        if sentinel.gradients.bad_loss() is None or verdict is not None:
            sentinel.gradients.dropping = False
            sentinel.gradients.forget()
            sentinel.clips.forget()
        if verdict is not None:
            judge.convict(verdict, intact=not self._tape.updating_by_hand)

    def after_bad_write(self, entry: Entry, inputs: list[Tensor]) -> None:
        if self._judge.resting or _line(entry) in self._harmless:
            return
        target, operands = _target_and_operands(entry, inputs)
        # A parameter that has been trained was initialised long ago, whatever its memory held when it was allocated.
        runs = (*self._judge.optimizers.values(), *self._judge.recent, self._judge.by_hand)
        trained = [each for run in runs for each in run.parameters()]
        is_new = all(each is None or tensors.address(each) != tensors.address(target) for each in trained)
        if _stores_finite_values(entry, target, operands) or self._is_unfilled(inputs if is_new else operands):
            return  # the bad values were there before, and are a fault only if the model uses them
        if damage.rests_after_ignored(self._sentinel):
            return
        plans = self._sentinel.plans(Sign.OUTPUT, [entry])
        targets = []
        for position, (argument, tensor) in enumerate(zip(entry.arguments, inputs, strict=True)):
            targets += [tensor] if argument.written else []
            for plan in plans if argument.written else ():
                plan.calls[-1].inputs[position] = Input(_as_before(entry, tensor), written=True)
        if (verdict := self._diagnose(entry, inputs, targets, plans)) is not None:
            self._judge.convict(verdict, intact=False)

    def drop_if_bad(self) -> None:
        """The program's own update cannot be left out, but it can be given gradients of zero."""
        sentinel, parameters = self._sentinel, parameters_on(self._tape)
        if not sentinel.gradients.dropping:
            case = sentinel.gradients.case(parameters)
            if case is None or not self._judge.convict(self._judge.diagnose(case), droppable=True):
                return
        zero_gradients(parameters)
        for watch in self._judge.buffers:
            watch.restore()
        sentinel.gradients.dropping = False
        sentinel.gradients.forget()

    def _is_unfilled(self, values: list[Tensor]) -> bool:
        """Tell whether some are bad, and all of those only because `torch.empty` has left them so."""
        origins = [self._sentinel.context.origin_of_bad(each) for each in values if tensors.any_bad([each])]
        return bool(origins) and all(each and "empty" in traits.op_name(each[0].callable) for each in origins)

    def _diagnose(
        self, entry: Entry, inputs: list[Tensor], symptoms: list[Tensor], plans: list[Plan]
    ) -> Verdict | None:
        stats = next(filter(None, map(tensors.stats_if_bad, symptoms)))
        target, _ = _target_and_operands(entry, inputs)
        names = Names()
        name = names.parameter(target)
        seen = observed(
            f"In the update of {name}, {tensors.label(stats)}.",
            kind_of(stats),
            "optimizer",
            place_of(entry),
            entry.step,
        )
        for plan in plans:
            plan.calls[-1].updates = True
        verdict = self._judge.diagnose(Case(seen, name, plans, symptoms))
        if not verdict.explained and not stats.nan:
            self._harmless.add(_line(entry))
            return None
        verdict.finding.tensor = verdict.finding.tensor or names.tensor(target)
        verdict.stored = [*symptoms, *inputs]
        return verdict


def _target_and_operands(write: Entry, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the first tensor that a call writes to, and those that it only reads."""
    pairs = list(zip(write.arguments, inputs, strict=True))
    target = next(tensor for argument, tensor in pairs if argument.written)
    return target, [tensor for argument, tensor in pairs if not argument.written]


def _stores_finite_values(write: Entry, target: Tensor, operands: list[Tensor]) -> bool:
    """Tell whether a write cannot have made a bad value, as when it fills one part of a new parameter."""
    if traits.op_name(write.callable) not in _STORES.split() or write.constant:
        return False
    others = [*(write.args or ()), *(write.kwargs or {}).values()]
    numbers = [torch.tensor(each, dtype=torch.float64) for each in others if isinstance(each, float)]
    # A value that is finite may still overflow the target's type.
    return not tensors.any_bad(each.detach().to(target.dtype) for each in (*operands, *numbers))


def _as_before(entry: Entry, target: Tensor) -> Tensor:
    """A stand-in for what a write has overwritten. A division leaves NaN only where it found 0."""
    divides = traits.op_name(entry.callable) == "div"
    return target.detach().nan_to_num(0.0, 0.5, 0.5) if divides else tensors.sanitized(target)


def _line(entry: Entry) -> tuple[object, int]:
    return entry.stack.frames()[0][:2]


def _gradients(tape: _native.Tape) -> list[Tensor]:
    return [each.grad for each in parameters_on(tape) if each.grad is not None]
