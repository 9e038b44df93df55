"""State that the program has computed, checked before it is loaded: the model is then still as it was."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module

from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.judge import Case, Verdict
from firstfault._integrations.torch.diagnose.plan import Sign

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel


def is_refused(sentinel: Sentinel, model: Module, state: object, before: dict[str, tuple[int, int]]) -> bool:
    """True if the load is to be left out. State of unknown origin is left to the check after the load."""
    judge = sentinel.judge
    judge.landmarks.add(sentinel.context.steps)
    if judge.resting or not isinstance(state, dict):
        return False
    invalid = {
        name: given
        for name, own in damage.stored_in(model)
        if isinstance(given := state.get(name), Tensor)
        and given.shape == own.shape
        and damage.is_invalid(name, given) is not None
        and not damage.is_deliberate(sentinel, given, before.get(name), own)
    }
    if not invalid:
        return False
    from firstfault._integrations.torch.checks import origins

    made = origins.first_made(judge, list(invalid.values()))
    name = next(name for name, given in invalid.items() if made is None or given is made[0])
    seen = damage.of_loaded(sentinel, name, invalid[name], is_weight=name in dict(model.named_parameters()))
    verdict = _replayed(sentinel, Case(seen, name), invalid[name]) or Verdict(seen)
    verdict.stored = [invalid[name]] if seen.code == "FF0604" else list(invalid.values())
    verdict = origins.refine(judge, verdict)
    if verdict.finding is seen:
        return False
    with sentinel.copying(list(model.parameters())):
        if judge.convict(verdict, droppable=True):
            return True
    damage.rests_after_ignored(sentinel)
    return False


def after_load(sentinel: Sentinel, model: Module, before: dict[str, tuple[int, int]]) -> None:
    """Check what a load has left in the model. It may have repaired a damaged one, or spread the damage."""
    judge = sentinel.judge
    judge.has_loaded = True
    own = set(map(id, model.parameters()))
    for progress in list(judge.optimizers.values()):  # with other weights, the same optimizer begins another training
        if progress.training is not None and not own.isdisjoint(map(id, progress.parameters())):
            progress.training = sentinel.session.damage.begin_training()
    if judge.handler.is_following:
        from firstfault._integrations.torch.checks import follow_up

        follow_up.loaded(judge, model)
    with sentinel.copying(list(model.parameters())):
        damage.in_loaded_model(sentinel, model, before)
    judge.aggregations.loaded(model)


def _replayed(sentinel: Sentinel, case: Case, tensor: Tensor) -> Verdict | None:
    """One more call, which only takes the tensor, puts on the tape what a plan needs to find its way back."""
    if case.seen.code == "FF0604":
        return None
    sentinel.tape.call(Tensor.detach, (tensor,), {})
    entry = sentinel.tape.entries()[-1]
    if entry.callable is not Tensor.detach or entry.arguments[0].producer < 0:
        return None
    case.plans = sentinel.plans(Sign.INPUT, [entry])
    verdict = sentinel.judge.diagnose(case)
    if not verdict.explained or (verdict.finding.location == case.seen.location and verdict.finding.op is None):
        return None
    finding = verdict.finding
    finding.tensor = case.seen.tensor
    if finding.module is None:
        finding.phase = "state"
    return verdict
