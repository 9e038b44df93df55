"""GradScaler. Skipping a few steps is how it finds its scale; skipping them all is a fault."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from firstfault import _native
from firstfault.adapters.torch.watch.gradients import parameters_of
from firstfault.adapters.torch.watch.judge import Case, Verdict
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.adapters.torch.watch.sentinel import Sentinel

_FEW = 5
# A search for the scale is over long before either: below 1, the scale is not what makes a gradient overflow.
_MANY, _ENDLESS = 20, 100
_TINY_SCALE = 2.0**-6
_CURED_BY_SCALING = ("FF0304", "FF0202")


@dataclasses.dataclass
class _Streak:
    step: int
    place: Place
    count: int = 0
    scale: float = 0.0
    case: Case | None = None


class Scaling:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._judge = sentinel, sentinel.judge
        self._streaks: dict[int, _Streak] = {}  # by optimizer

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
                self.skipped(scaler.get_scale(), optimizer)
        finally:
            sentinel.steps.close(counts=False)

    def finish(self) -> None:
        for streak in self._streaks.values():
            if streak.case is None or self._judge.resting:
                continue
            verdict = self._judge.diagnose(streak.case, thorough=False)
            if streak.scale <= 1 or (verdict.explained and verdict.finding.code not in _CURED_BY_SCALING):
                self._judge.convict(_endless(streak, verdict), ending=True)

    def skipped(self, scale: float, optimizer: Optimizer) -> None:
        sentinel, judge = self._sentinel, self._judge
        streak = self._streaks.setdefault(id(optimizer), _Streak(sentinel.context.steps, Place.here()))
        streak.count, streak.scale = streak.count + 1, scale
        loss = sentinel.gradients.bad_loss()
        if loss is not None and loss.seen.kind == "nan" and judge.may_warn_at(loss.seen.location):
            judge.warn(judge.diagnose(loss), "GradScaler skipped a step whose loss was NaN.")
        if streak.count >= _FEW:
            streak.case = sentinel.gradients.case(parameters_of(optimizer))
        if streak.case and (streak.count >= _ENDLESS or (streak.count >= _MANY and streak.scale <= _TINY_SCALE)):
            del self._streaks[id(optimizer)]
            judge.convict(_endless(streak, judge.diagnose(streak.case, thorough=False)))


def _endless(streak: _Streak, verdict: Verdict) -> Verdict:
    inner = verdict.finding
    behind = _native.Explanation(inner.code, inner.cause, inner.fix) if verdict.explained else None
    whole = _native.explain_skipping(streak.count, streak.scale, behind)
    notes = [*inner.notes, "the step and the loop variables are those of the first skip; the last one was replayed"]
    finding = dataclasses.replace(inner, code=whole.code, cause=whole.cause, fix=whole.fix, kind="silent", notes=notes)
    finding.step, finding.context = streak.step, streak.place.context
    return dataclasses.replace(verdict, finding=finding)
