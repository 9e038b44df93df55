"""Weights and optimizer state that a step, or a checkpoint, has left invalid."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.checks.judge import Case, Verdict
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._integrations.torch.names import Names
from firstfault._integrations.torch.telling import already_bad

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.checks.progress import Progress


def rests_after_ignored(sentinel: Sentinel) -> bool:
    """Once a fault that the user accepted has reached the weights, every later one is only its echo."""
    if sentinel.judge.has_ignored:
        sentinel.judge.handler.lose_track("torch", sentinel.context.steps)
    return sentinel.judge.has_ignored


def _newly_bad(optimizer: Optimizer, progress: Progress) -> Iterator[tuple[Tensor, _native.Stats]]:
    for parameter in parameters_of(optimizer):
        if parameter.grad is None or (stats := tensors.stats_if_bad(parameter)) is None:
            continue
        known = progress.known_bad.get(id(parameter), _native.Stats())
        if stats.nan > known.nan or stats.inf > known.inf:
            yield parameter, stats


def at_trial_point(sentinel: Sentinel, optimizer: Optimizer, case: Case, last_loss: object) -> Verdict:
    """Explain a bad evaluation of a closure, other than a step's first. `last_loss` is that of the one before it."""
    from firstfault._integrations.torch.diagnose.update import as_bad_trial_point

    progress = sentinel.judge.optimizers.get(optimizer)
    for parameter, stats in () if progress is None else _newly_bad(optimizer, progress):
        names = Names()
        explanation = as_bad_trial_point(optimizer, parameter, name := names.parameter(parameter), last_loss)
        finding = finding_of(explanation, kind_of(stats), "observed", Place.here(), phase="optimizer")
        finding.step, finding.tensor = sentinel.context.steps, names.tensor(parameter)
        finding.label = f"in {name}, {tensors.label(stats)}"
        return Verdict(finding)
    return sentinel.judge.diagnose(case)


def in_weights(sentinel: Sentinel, optimizer: Optimizer, progress: Progress, trial: Verdict | None) -> Verdict | None:
    for parameter, stats in _newly_bad(optimizer, progress):
        if trial is not None:
            return trial
        if parameter.grad is not None and tensors.any_bad([parameter.grad]) and rests_after_ignored(sentinel):
            return None
        if (verdict := _explain_update(sentinel, optimizer, parameter, stats)) is not None:
            return verdict
        progress.known_bad[id(parameter)] = stats
    return None


def _explain_update(
    sentinel: Sentinel, optimizer: Optimizer, parameter: Tensor, stats: _native.Stats
) -> Verdict | None:
    from firstfault._integrations.torch.diagnose.update import evidence_of, rerun_update

    names, place = Names(), Place.here()
    name = names.parameter(parameter)
    finding = sentinel.judge.apart(lambda: rerun_update(optimizer, parameter, name, names)).result
    update = None if finding is None else (optimizer, parameter, place)
    if finding is not None:
        place = Place(finding.stack).inside(place)
        finding = dataclasses.replace(finding, location=place.location, stack=place.stack, context=place.context)
    elif stats.nan or stats.inf == stats.count or stats.negative_inf < stats.inf:
        evidence = evidence_of(optimizer, parameter, name)
        explanation = already_bad(parameter, "parameter", evidence.pop("tensor"), **evidence)
        finding = finding_of(explanation, kind_of(stats), "observed", place, phase="optimizer")
    else:
        return None  # the program wrote -inf there itself, as into a table of forbidden transitions
    finding.step, finding.tensor = sentinel.context.steps, names.tensor(parameter)
    finding.label = f"in {name}, {tensors.label(stats)}"
    return Verdict(finding, update=update)


def state_of(optimizer: Optimizer) -> Iterator[tuple[Tensor, str, Tensor]]:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            yield from ((parameter, key, value) for key, value in state.items() if isinstance(value, Tensor))


def in_state(sentinel: Sentinel, optimizer: Optimizer, step: int | None) -> Verdict | None:
    """`step` is the one that did it, if that is known."""
    for parameter, key, value in state_of(optimizer):
        if value.shape != parameter.shape or (stats := tensors.stats_if_bad(value)) is None:
            continue
        if _native.check_state(f"optimizer.parameter.{key}", stats) is None or tensors.any_bad([parameter]):
            continue
        name = Names().parameter(parameter)
        gradient = _native.Stats() if parameter.grad is None else tensors.stats_of(parameter.grad)
        largest = max(abs(gradient.min), abs(gradient.max)) if gradient.count else 0.0
        explanation = _native.explain_frozen(name, key, largest, tensors.dtype_name(value.real))
        place = Place.here() if step is not None else sentinel.judge.optimizers[optimizer].place
        finding = finding_of(
            explanation, "silent", "observed", place, phase="optimizer", step=step, tensor=f"{name}.{key}"
        )
        finding.label = f"in {key}, {tensors.label(stats)}"
        if step is None:
            finding.notes.append(f"it grew slowly, and was found at step {sentinel.context.steps}")
            return Verdict(finding)
        return with_sample(sentinel, Verdict(finding), [parameter], gradient.norm)
    return None


def with_sample(sentinel: Sentinel, verdict: Verdict, parameters: list[Tensor], norm: float) -> Verdict:
    """Add the sample that made these parameters' gradients, whose true norm is `norm`, too large to square."""
    from firstfault._integrations.torch.diagnose import overflow, records

    for plan in sentinel.plans(Sign.GRADIENT, sentinel.gradients.passes()):
        if records.batches_in(plan) and sentinel.session.rule_for(verdict.finding) is None:
            if sentinel.judge.peers is not None:
                sentinel.judge.peers.adapt(plan)
            search = functools.partial(overflow.with_sample, verdict.finding, plan, parameters, norm)
            verdict.finding = sentinel.judge.apart(search).result or verdict.finding
    return verdict


def is_invalid(name: str, tensor: Tensor) -> _native.Explanation | None:
    """A large tensor on a device is brought to the host only if it is not finite."""
    stats = tensors.stats_of(tensor) if tensor.numel() < 1 << 16 or tensor.is_cpu else tensors.stats_if_bad(tensor)
    return None if stats is None else _native.check_state(name, stats)


def stored_in(model: Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if key not in module._non_persistent_buffers_set and not is_lazy(tensor):
                yield f"{prefix}.{key}".lstrip("."), tensor


def bad_state_of(model: Module) -> dict[str, tuple[int, int]]:
    found = ((name, tensors.stats_if_bad(tensor)) for name, tensor in stored_in(model))
    return {name: (stats.nan, stats.inf) for name, stats in found if stats is not None}


def is_deliberate(sentinel: Sentinel, values: Tensor, before: tuple[int, int] | None, home: Tensor) -> bool:
    """What the model held in the same number before, it holds on purpose."""
    if (stats := tensors.stats_if_bad(values)) is None:
        return False
    is_unset = stats.nan == stats.count and any(watch.was_placeholder(home) for watch in sentinel.judge.buffers)
    return is_unset or before == (stats.nan, stats.inf)


def in_loaded_model(sentinel: Sentinel, model: Module, before: dict[str, tuple[int, int]]) -> None:
    sentinel.evaluation.forget()
    sentinel.context.epoch += 1
    named = stored_in(model)
    in_loaded(
        sentinel, ((name, each) for name, each in named if not is_deliberate(sentinel, each, before.get(name), each))
    )


def of_loaded(sentinel: Sentinel, name: str, tensor: Tensor, *, is_weight: bool) -> Finding:
    explanation, stats = is_invalid(name, tensor), tensors.stats_of(tensor)
    assert explanation is not None
    finding = finding_of(explanation, kind_of(stats) if is_weight and stats.bad else "silent", "observed", Place.here())
    finding.phase, finding.step, finding.tensor = "state", sentinel.context.steps, name
    finding.label = "the state that this line loads is invalid"
    finding.operands = [tensors.describe(name, tensor)]
    return finding


def in_loaded(sentinel: Sentinel, named: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in () if sentinel.judge.resting else named:
        if is_invalid(name, tensor) is None:
            continue
        finding = of_loaded(sentinel, name, tensor, is_weight=isinstance(tensor, Parameter))
        sentinel.judge.convict(Verdict(finding), intact=False)
        if sentinel.judge.resting:
            return
