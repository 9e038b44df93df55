"""Checks GradScaler. Skipping a few steps is how it finds its scale, and skipping them all is a fault."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from firstfault._base.catalogue import Message
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_of

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_FEW = 5
# A search for the scale is over long before either: below 1, the scale is not what makes a gradient overflow.
_MANY, _ENDLESS = 20, 100
_TINY_SCALE = 2.0**-6
_CURED_BY_SCALING = ("FF0304", "FF0202")
_ORIGIN = ("code", "phase", "op", "module", "location")


@dataclasses.dataclass
class _Streak:
    """The steps that an optimizer has skipped in a row."""

    count: int = 0
    scale: float = 0.0
    scale_tensor: Tensor | None = None
    is_whole_run: bool = False  # the optimizer has never made an update
    first: Anomaly | None = None
    last: Anomaly | None = None  # once the streak is one that the run must not end in
    owner: weakref.ref[Optimizer] | None = None


class ScalerChecks:
    """Counts each optimizer's skipped steps."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._diagnoser = checker, checker.diagnoser
        self.streaks: dict[int, _Streak] = {}  # by optimizer
        self._ended: list[_Streak] = []  # at most one, as each keeps its model alive

    def stepped(self, scaler: Any, optimizer: Optimizer, reached: bool) -> None:
        """Check a call of `GradScaler.step`. `reached` says that the optimizer has taken its step."""
        checker, diagnoser = self._checker, self._diagnoser
        # An optimizer that only wraps another may take its step where the tape does not see it.
        if reached or not any(scaler._found_inf_per_device(optimizer).values()):
            self.streaks.pop(id(optimizer), None)
            return
        if checker.session.stopped:
            checker.session.stop_again()
        try:
            checker.catch_up()
            if not diagnoser.is_quiet and not checker.gradients.dropping:
                self.skipped(scaler.get_scale(), optimizer, scaler._scale)
        finally:
            checker.steps.close(counts=False)

    def finish(self) -> None:
        """Report the streaks that the run ends in."""
        diagnoser = self._diagnoser
        for streak in [*self._ended, *self.streaks.values()]:
            if streak.last is None or diagnoser.is_quiet:
                continue
            diagnosis = self._diagnose(streak)
            if diagnosis.explained or (streak.count >= _FEW and streak.scale <= 1):
                diagnoser.handle(_endless(streak, diagnosis), ending=True)
            elif streak.is_whole_run:
                seen, message = streak.last.seen, Message("torch.scale_not_found", count=streak.count)
                if diagnoser.session.rule_for(dataclasses.replace(seen, code=message.code)) is None:
                    diagnoser.session.warn(message.code, message.cause, step=seen.step, location=seen.location)

    def skipped(self, scale: float, optimizer: Optimizer, scale_tensor: Tensor | None = None) -> None:
        """Count a skipped step, and report a streak that no scale will end."""
        checker, diagnoser = self._checker, self._diagnoser
        if (streak := self.streaks.get(id(optimizer))) is None:
            streak = self.streaks[id(optimizer)] = _Streak()
            streak.owner = weakref.ref(optimizer, functools.partial(self._freed, id(optimizer)))
        streak.count, streak.scale, streak.scale_tensor = streak.count + 1, scale, scale_tensor
        streak.is_whole_run = (progress := diagnoser.optimizers.get(optimizer)) is None or not progress.steps
        loss = checker.gradients.bad_loss()
        if loss is not None and loss.seen.kind == "nan" and diagnoser.may_warn_at(loss.seen.location):
            diagnoser.warn(diagnoser.diagnose(loss), "GradScaler skipped a step whose loss was NaN.")
        is_suspect = streak.count >= _FEW or streak.is_whole_run
        if streak.count == 1 or is_suspect:
            anomaly = checker.gradients.anomaly(parameters_of(optimizer))
            streak.first, streak.last = streak.first or anomaly, anomaly if is_suspect else None
        if streak.last and (streak.count >= _ENDLESS or (streak.count >= _MANY and streak.scale <= _TINY_SCALE)):
            del self.streaks[id(optimizer)]
            diagnoser.handle(_endless(streak, self._diagnose(streak)))

    def _freed(self, key: int, _: object) -> None:
        if (streak := self.streaks.pop(key, None)) is not None and streak.last is not None:
            self._ended = [streak]

    def _diagnose(self, streak: _Streak) -> Diagnosis:
        """Diagnose the last skipped step at a tiny scale, and return the first one's diagnosis if it is the same.

        The first may have been skipped for another reason, such as a scale that was too large.
        """
        assert streak.last is not None
        is_rescaled = _lower_scale(streak.last, streak.scale_tensor)
        last = self._diagnoser.diagnose(streak.last, thorough=False)
        is_range = last.finding.phase == "backward" and last.finding.code in _CURED_BY_SCALING
        if is_range and not is_rescaled and streak.scale > 1 and streak.count < _ENDLESS:
            return dataclasses.replace(last, explained=False)
        if not last.explained or streak.first is None or streak.first is streak.last:
            return last
        _lower_scale(streak.first, streak.scale_tensor)
        first = self._diagnoser.diagnose(streak.first, thorough=False)
        is_same = all(getattr(first.finding, name) == getattr(last.finding, name) for name in _ORIGIN)
        return first if first.explained and is_same else last


def _lower_scale(anomaly: Anomaly, scale: Tensor | None) -> bool:
    """Make the case's replays use a loss scale that overflows nothing. Return whether they had the scaler's."""
    if scale is None:
        return False
    found = [given for plan in anomaly.plans for given in plan.held() if given.value is scale]
    for given in found:
        given.value = scale.clamp(max=_TINY_SCALE)
    return bool(found)


def _endless(streak: _Streak, diagnosis: Diagnosis) -> Diagnosis:
    gradient = diagnosis.finding.message if diagnosis.explained else None
    message = Message("rules.skipping", count=streak.count, scale=streak.scale, gradient=gradient)
    return dataclasses.replace(diagnosis, finding=dataclasses.replace(diagnosis.finding, kind="silent").reword(message))
