"""Checks the state that a program loads: what it has computed itself before the load, and the rest after it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import assigned, damage, follow_up
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._integrations.torch.names import Names

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker


def is_refused(checker: ThreadChecker, model: Module, state: object, before: dict[str, tuple[int, int]]) -> bool:
    """Return whether the load is to be left out. State of unknown origin is left to the check after the load."""
    diagnoser = checker.diagnoser
    diagnoser.loop_contexts.add(checker.context.steps)
    if diagnoser.is_quiet or not isinstance(state, dict):
        return False
    invalid = {
        name: given
        for name, own in damage.stored_in(model)
        if isinstance(given := state.get(name), Tensor)
        and given.shape == own.shape
        and damage.is_invalid(name, given) is not None
        and not _is_deliberate(checker, given, before.get(name), own)
    }
    if not invalid:
        return False
    from firstfault._integrations.torch.checks import origins

    made = origins.first_made(diagnoser, list(invalid.values()))
    name = next(name for name, given in invalid.items() if made is None or given is made[0])
    seen = _of_loaded(checker, name, invalid[name], is_weight=name in dict(model.named_parameters()))
    diagnosis = _replayed(checker, Anomaly(seen, name), invalid[name]) or Diagnosis(seen)
    diagnosis.stored = [invalid[name]] if seen.code == "FF0604" else list(invalid.values())
    diagnosis = origins.refine(diagnoser, diagnosis)
    if diagnosis.finding is seen:
        return False
    with assigned(checker, "copied_to", list(model.parameters())):
        if diagnoser.handle(diagnosis, droppable=True):
            return True
    damage.stop_after_ignored(checker)
    return False


def after_load(checker: ThreadChecker, model: Module, before: dict[str, tuple[int, int]]) -> None:
    """Check what a load has left in the model. It may have repaired a damaged one, or spread the damage."""
    diagnoser = checker.diagnoser
    diagnoser.has_loaded = True
    own = set(map(id, model.parameters()))
    for progress in diagnoser.optimizers.values():  # with other weights, an optimizer begins another training
        if progress.training is not None and not own.isdisjoint(map(id, progress.parameters())):
            progress.training = checker.session.damage.begin_training()
    if diagnoser.handler.is_following:
        follow_up.loaded(diagnoser, model)
    checker.evaluation.forget()
    checker.context.epoch += 1
    stored = damage.stored_in(model)
    new = ((name, value) for name, value in stored if not _is_deliberate(checker, value, before.get(name), value))
    with assigned(checker, "copied_to", list(model.parameters())):
        _in_loaded(checker, new)
    diagnoser.aggregations.loaded(model)


def after_optimizer_load(checker: ThreadChecker, optimizer: Optimizer) -> None:
    """Check the state that a load has left in an optimizer."""
    state = list(damage.state_of(optimizer))
    if any(damage.is_invalid(f"optimizer.parameter.{key}", value) for _, key, value in state):
        names = Names()
        _in_loaded(checker, ((f"optimizer.{names.parameter(p)}.{key}", value) for p, key, value in state))


def bad_state_of(model: Module) -> dict[str, tuple[int, int]]:
    """Return the counts of NaN and Inf in each parameter or buffer that has any."""
    found = ((name, tensors.stats_if_bad(tensor)) for name, tensor in damage.stored_in(model))
    return {name: (stats.nan, stats.inf) for name, stats in found if stats is not None}


def _is_deliberate(checker: ThreadChecker, values: Tensor, before: tuple[int, int] | None, home: Tensor) -> bool:
    """Return whether loaded values are bad only as the model's own were before, which means on purpose."""
    if (stats := tensors.stats_if_bad(values)) is None:
        return False
    return (stats.nan == stats.count and checker.diagnoser.was_placeholder(home)) or before == (stats.nan, stats.inf)


def _of_loaded(checker: ThreadChecker, name: str, tensor: Tensor, *, is_weight: bool) -> Finding:
    """Return the finding for an invalid tensor that this line loads."""
    explanation, stats = damage.is_invalid(name, tensor), tensors.stats_of(tensor)
    assert explanation is not None
    finding = finding_of(explanation, kind_of(stats) if is_weight and stats.bad else "silent", "observed", Place.here())
    finding.phase, finding.step, finding.tensor = "state", checker.context.steps, name
    finding.label = "the state that this line loads is invalid"
    finding.operands = [tensors.describe(name, tensor)]
    return finding


def _in_loaded(checker: ThreadChecker, named: Iterable[tuple[str, Tensor]]) -> None:
    """Report the invalid ones among tensors that have been loaded."""
    for name, tensor in named:
        if checker.diagnoser.is_quiet:
            return
        if damage.is_invalid(name, tensor) is not None:
            finding = _of_loaded(checker, name, tensor, is_weight=isinstance(tensor, Parameter))
            checker.diagnoser.handle(Diagnosis(finding), intact=False)


def _replayed(checker: ThreadChecker, anomaly: Anomaly, tensor: Tensor) -> Diagnosis | None:
    """Diagnose a tensor by replay. One more call, which only takes it, gives a plan its starting point."""
    if anomaly.seen.code == "FF0604":
        return None
    checker.tape.call(Tensor.detach, (tensor,), {})
    entry = checker.tape.entries()[-1]
    if entry.callable is not Tensor.detach or entry.arguments[0].producer < 0:
        return None
    anomaly.plans = checker.plans(Sign.INPUT, [entry])
    diagnosis = checker.diagnoser.diagnose(anomaly)
    finding = diagnosis.finding
    if not diagnosis.explained or (finding.location == anomaly.seen.location and finding.op is None):
        return None
    finding.tensor = anomaly.seen.tensor
    if finding.module is None:
        finding.phase = "state"
    return diagnosis
