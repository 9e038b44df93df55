"""Finds the weights and optimizer state that a step has left invalid."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._integrations.torch.names import Names

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.checks.progress import OptimizerProgress


def stop_after_ignored(checker: ThreadChecker) -> bool:
    """Stop checking once an ignored fault has reached the weights, and return whether one has."""
    if checker.diagnoser.has_ignored:
        checker.diagnoser.handler.lose_track("torch", checker.context.steps)
    return checker.diagnoser.has_ignored


def _newly_bad(
    optimizer: Optimizer, progress: OptimizerProgress, norms: Sequence[float] = ()
) -> Iterator[tuple[Tensor, _native.Stats]]:
    for parameter, norm in zip(parameters_of(optimizer), norms or itertools.repeat(math.nan), strict=False):
        if not math.isnan(norm) or parameter.grad is None or (stats := tensors.stats_if_bad(parameter)) is None:
            continue
        known = progress.known_bad.get(id(parameter), _native.Stats())
        if stats.nan > known.nan or stats.inf > known.inf:
            yield parameter, stats


def at_trial_point(checker: ThreadChecker, optimizer: Optimizer, anomaly: Anomaly, last_loss: object) -> Diagnosis:
    """Explain a bad evaluation of a closure, other than a step's first. `last_loss` is that of the one before it."""
    from firstfault._integrations.torch.diagnose.update import as_bad_trial_point

    progress = checker.diagnoser.optimizers.get(optimizer)
    for parameter, stats in () if progress is None else _newly_bad(optimizer, progress):
        names = Names()
        explanation = as_bad_trial_point(optimizer, parameter, name := names.parameter(parameter), last_loss)
        finding = finding_of(explanation, kind_of(stats), "observed", Place.here(), phase="optimizer")
        finding.step, finding.tensor = checker.context.steps, names.tensor(parameter)
        finding.label = f"in {name}, {tensors.label(stats)}"
        return Diagnosis(finding)
    return checker.diagnoser.diagnose(anomaly)


def in_weights(
    checker: ThreadChecker,
    optimizer: Optimizer,
    progress: OptimizerProgress,
    trial: Diagnosis | None,
    norms: Sequence[float] = (),
) -> Diagnosis | None:
    """Diagnose the first weight that a step has made bad.

    `trial` is a diagnosis made before the step, if any. Weights whose `norms` are known to be finite are not read.
    """
    for parameter, stats in _newly_bad(optimizer, progress, norms):
        if trial is not None:
            return trial
        if tensors.any_bad([parameter.grad]) and stop_after_ignored(checker):
            return None
        if (diagnosis := _explain_update(checker, optimizer, parameter, stats)) is not None:
            return diagnosis
        progress.known_bad[id(parameter)] = stats
    return None


def _explain_update(
    checker: ThreadChecker, optimizer: Optimizer, parameter: Tensor, stats: _native.Stats
) -> Diagnosis | None:
    from firstfault._integrations.torch.diagnose.update import evidence_of, rerun_update

    names, place = Names(), Place.here()
    name = names.parameter(parameter)
    finding = checker.diagnoser.isolated(lambda: rerun_update(optimizer, parameter, name, names)).result
    update = None if finding is None else (optimizer, parameter, place)
    evidence = evidence_of(optimizer, parameter, name)
    has_bad_rate = not math.isfinite(evidence["settings"].get("lr", 0))
    if finding is not None:
        place = Place(finding.stack).inside(place)
        finding = dataclasses.replace(finding, location=place.location, stack=place.stack, context=place.context)
    elif stats.nan or stats.inf == stats.count or stats.negative_inf < stats.inf or has_bad_rate:
        explanation = tensors.already_bad(parameter, "parameter", evidence.pop("tensor"), **evidence)
        finding = finding_of(explanation, kind_of(stats), "observed", place, phase="optimizer")
    else:
        return None  # the program wrote -inf there itself, as into a table of forbidden transitions
    finding.step, finding.tensor = checker.context.steps, names.tensor(parameter)
    finding.label = f"in {name}, {tensors.label(stats)}"
    return Diagnosis(finding, update=update)


def state_of(optimizer: Optimizer) -> Iterator[tuple[Tensor, str, Tensor]]:
    """Yield each tensor of an optimizer's state, with its parameter and its key."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            yield from ((parameter, key, value) for key, value in state.items() if isinstance(value, Tensor))


def in_state(checker: ThreadChecker, optimizer: Optimizer, step: int | None) -> Diagnosis | None:
    """Diagnose optimizer state that has overflowed. `step` is the one that did it, if that is known."""
    for parameter, key, value in state_of(optimizer):
        if value.shape != parameter.shape or (stats := tensors.stats_if_bad(value)) is None:
            continue
        if _native.check_state(f"optimizer.parameter.{key}", stats) is None or tensors.any_bad([parameter]):
            continue
        name = Names().parameter(parameter)
        gradient = tensors.stats_of(parameter.grad)
        largest = max(abs(gradient.min), abs(gradient.max)) if gradient.count else 0.0
        explanation = _native.explain_frozen(name, key, largest, tensors.dtype_name(value.real))
        place = Place.here() if step is not None else checker.diagnoser.optimizers[optimizer].place
        finding = finding_of(explanation, "silent", "observed", place, phase="optimizer", step=step)
        finding.tensor, finding.label = f"{name}.{key}", f"in {key}, {tensors.label(stats)}"
        if step is None:
            finding.notes.append(f"it grew slowly, and was found at step {checker.context.steps}")
            return Diagnosis(finding)
        return with_sample(checker, Diagnosis(finding), [parameter], gradient.norm)
    return None


def with_sample(checker: ThreadChecker, diagnosis: Diagnosis, parameters: list[Tensor], norm: float) -> Diagnosis:
    """Add the sample that made these parameters' gradients, whose true norm is `norm`, too large to square."""
    from firstfault._integrations.torch.diagnose import samples

    for plan in checker.plans(Sign.GRADIENT, checker.gradients.passes()):
        if plan.batches and checker.session.rule_for(diagnosis.finding) is None:
            if checker.diagnoser.peers is not None:
                checker.diagnoser.peers.adapt(plan)
            search = functools.partial(samples.with_overflowing_sample, diagnosis.finding, plan, parameters, norm)
            diagnosis.finding = checker.diagnoser.isolated(search).result or diagnosis.finding
    return diagnosis


def is_invalid(name: str, tensor: Tensor) -> Message | None:
    """Return why a stored tensor is invalid, if it is. A large one leaves its device only if it is not finite."""
    stats = tensors.stats_of(tensor) if tensor.numel() < 1 << 16 or tensor.is_cpu else tensors.stats_if_bad(tensor)
    return None if stats is None else _native.check_state(name, stats)


def stored_in(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers that are in a model's `state_dict`, with their names."""
    for prefix, module in model.named_modules():
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if key not in module._non_persistent_buffers_set and not is_lazy(tensor):
                yield f"{prefix}.{key}".lstrip("."), tensor
