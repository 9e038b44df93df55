"""Checks state that the program has computed before it is loaded, while the model is still as it was."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module

from firstfault._integrations.torch.checks import damage, follow_up
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.diagnose.plan import Sign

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
        and not damage.is_deliberate(checker, given, before.get(name), own)
    }
    if not invalid:
        return False
    from firstfault._integrations.torch.checks import origins

    made = origins.first_made(diagnoser, list(invalid.values()))
    name = next(name for name, given in invalid.items() if made is None or given is made[0])
    seen = damage.of_loaded(checker, name, invalid[name], is_weight=name in dict(model.named_parameters()))
    diagnosis = _replayed(checker, Anomaly(seen, name), invalid[name]) or Diagnosis(seen)
    diagnosis.stored = [invalid[name]] if seen.code == "FF0604" else list(invalid.values())
    diagnosis = origins.refine(diagnoser, diagnosis)
    if diagnosis.finding is seen:
        return False
    with checker.copying(list(model.parameters())):
        if diagnoser.handle(diagnosis, droppable=True):
            return True
    damage.stop_after_ignored(checker)
    return False


def after_load(checker: ThreadChecker, model: Module, before: dict[str, tuple[int, int]]) -> None:
    """Check what a load has left in the model. It may have repaired a damaged one, or spread the damage."""
    diagnoser = checker.diagnoser
    diagnoser.has_loaded = True
    own = set(map(id, model.parameters()))
    for progress in list(
        diagnoser.optimizers.values()
    ):  # with other weights, the same optimizer begins another training
        if progress.training is not None and not own.isdisjoint(map(id, progress.parameters())):
            progress.training = checker.session.damage.begin_training()
    if diagnoser.handler.is_following:
        follow_up.loaded(diagnoser, model)
    checker.evaluation.forget()
    checker.context.epoch += 1
    stored = damage.stored_in(model)
    new = ((name, value) for name, value in stored if not damage.is_deliberate(checker, value, before.get(name), value))
    with checker.copying(list(model.parameters())):
        damage.in_loaded(checker, new)
    diagnoser.aggregations.loaded(model)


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
    if not diagnosis.explained or (
        diagnosis.finding.location == anomaly.seen.location and diagnosis.finding.op is None
    ):
        return None
    finding = diagnosis.finding
    finding.tensor = anomaly.seen.tensor
    if finding.module is None:
        finding.phase = "state"
    return diagnosis
