"""GradScaler. Skipping a few steps is how it finds its scale; skipping them all is a fault."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.checks.judge import Case, Verdict

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_FEW = 5
# A search for the scale is over long before either: below 1, the scale is not what makes a gradient overflow.
_MANY, _ENDLESS = 20, 100
_TINY_SCALE = 2.0**-6
_CURED_BY_SCALING = ("FF0304", "FF0202")
_ORIGIN = ("code", "phase", "op", "module", "location")


@dataclasses.dataclass
class _Streak:
    count: int = 0
    scale: float = 0.0
    scale_tensor: Tensor | None = None
    is_whole_run: bool = False  # the optimizer has never made an update
    first: Case | None = None
    last: Case | None = None  # once the streak is one that the run must not end in
    owner: weakref.ref[Optimizer] | None = None


class Scaling:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._judge = sentinel, sentinel.judge
        self._streaks: dict[int, _Streak] = {}  # by optimizer
        self._ended: list[_Streak] = []  # at most one, as each keeps its model alive

    def stepped(self, scaler: Any, optimizer: Optimizer, reached: bool) -> None:
        sentinel, judge = self._sentinel, self._judge
        # An optimizer that only wraps another may take its step where the tape does not see it.
        if reached or not any(scaler._found_inf_per_device(optimizer).values()):
            self._streaks.pop(id(optimizer), None)
            return
        if sentinel.session.stopped:
            sentinel.session.insist()
        try:
            sentinel.catch_up()
            if not judge.resting and not sentinel.gradients.dropping:
                self.skipped(scaler.get_scale(), optimizer, scaler._scale)
        finally:
            sentinel.steps.close(counts=False)

    def finish(self) -> None:
        judge = self._judge
        for streak in [*self._ended, *self._streaks.values()]:
            if streak.last is None or judge.resting:
                continue
            verdict = self._diagnose(streak)
            if verdict.explained or (streak.count >= _FEW and streak.scale <= 1):
                judge.convict(_endless(streak, verdict), ending=True)
            elif streak.is_whole_run:
                seen = streak.last.seen
                cause = f"GradScaler skipped all {streak.count} steps while it was lowering its scale"
                cause = "GradScaler skipped the only step, to lower its scale" if streak.count == 1 else cause
                cause += ", so the weights were never updated. Train for longer, or pass a smaller init_scale."
                if judge.session.rule_for(dataclasses.replace(seen, code="FF0605")) is None:
                    judge.session.warn("FF0605", cause, step=seen.step, location=seen.location)

    def skipped(self, scale: float, optimizer: Optimizer, scale_tensor: Tensor | None = None) -> None:
        sentinel, judge = self._sentinel, self._judge
        if (streak := self._streaks.get(id(optimizer))) is None:
            streak = self._streaks[id(optimizer)] = _Streak()
            streak.owner = weakref.ref(optimizer, functools.partial(self._freed, id(optimizer)))
        streak.count, streak.scale, streak.scale_tensor = streak.count + 1, scale, scale_tensor
        streak.is_whole_run = (progress := judge.optimizers.get(optimizer)) is None or not progress.steps
        loss = sentinel.gradients.bad_loss()
        if loss is not None and loss.seen.kind == "nan" and judge.may_warn_at(loss.seen.location):
            judge.warn(judge.diagnose(loss), "GradScaler skipped a step whose loss was NaN.")
        is_suspect = streak.count >= _FEW or streak.is_whole_run
        if streak.count == 1 or is_suspect:
            case = sentinel.gradients.case(parameters_of(optimizer))
            streak.first, streak.last = streak.first or case, case if is_suspect else None
        if streak.last and (streak.count >= _ENDLESS or (streak.count >= _MANY and streak.scale <= _TINY_SCALE)):
            del self._streaks[id(optimizer)]
            judge.convict(_endless(streak, self._diagnose(streak)))

    def _freed(self, key: int, _: object) -> None:
        if (streak := self._streaks.pop(key, None)) is not None and streak.last is not None:
            self._ended = [streak]

    def _diagnose(self, streak: _Streak) -> Verdict:
        """Diagnose the last skipped step at a tiny scale, and return the first one's diagnosis if it is the same.

        The first may have been skipped for another reason, such as a scale that was too large.
        """
        assert streak.last is not None
        is_rescaled = _lower_scale(streak.last, streak.scale_tensor)
        last = self._judge.diagnose(streak.last, thorough=False)
        is_range = last.finding.phase == "backward" and last.finding.code in _CURED_BY_SCALING
        if is_range and not is_rescaled and streak.scale > 1 and streak.count < _ENDLESS:
            return dataclasses.replace(last, explained=False)
        if not last.explained or streak.first is None or streak.first is streak.last:
            return last
        _lower_scale(streak.first, streak.scale_tensor)
        first = self._judge.diagnose(streak.first, thorough=False)
        is_same = all(getattr(first.finding, each) == getattr(last.finding, each) for each in _ORIGIN)
        return first if first.explained and is_same else last


def _lower_scale(case: Case, scale: Tensor | None) -> bool:
    """Make the case's replays use a loss scale that overflows nothing. Return whether they had the scaler's."""
    if scale is None:
        return False
    found = [each for plan in case.plans for each in plan.held() if each.value is scale]
    for each in found:
        each.value = scale.clamp(max=_TINY_SCALE)
    return bool(found)


def _endless(streak: _Streak, verdict: Verdict) -> Verdict:
    inner = verdict.finding
    behind = _native.Explanation(inner.code, inner.cause, inner.fix) if verdict.explained else None
    whole = _native.explain_skipping(streak.count, streak.scale, behind)
    finding = dataclasses.replace(inner, code=whole.code, cause=whole.cause, fix=whole.fix, kind="silent")
    return dataclasses.replace(verdict, finding=finding)
