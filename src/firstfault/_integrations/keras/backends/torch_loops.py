"""Watches Keras's optimizers and batch norms in a PyTorch loop of the program's own.

A PyTorch optimizer stands in for Keras's and takes its steps, so that the PyTorch integration sees them. The moving
statistics are not buffers there, so they are checked here.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import keras
import torch

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.keras import compat, integration
from firstfault._integrations.keras.checks import clips
from firstfault._integrations.keras.diagnoser import Diagnoser
from firstfault._integrations.keras.variables import slots_of
from firstfault._integrations.torch import integration as pytorch
from firstfault._integrations.torch import tensors
from firstfault._runtime.patch import Function, patch


class StandIn(torch.optim.Optimizer):
    """Runs a Keras optimizer's update as the step of a PyTorch optimizer."""

    stands_in = True
    apply: Callable[[], object] | None = None

    def step(self) -> None:  # type: ignore[override]
        apply, self.apply = self.apply, None
        if apply is not None:
            apply()


def install() -> None:
    """Patch the optimizers' `apply` and the batch norm's `call`."""
    stand_ins: weakref.WeakKeyDictionary[Any, StandIn] = weakref.WeakKeyDictionary()
    for owner in (compat.BaseOptimizer, keras.optimizers.LossScaleOptimizer):
        patch(owner, "apply", functools.partial(_applying, stand_ins))
    patch(keras.layers.BatchNormalization, "call", _noting)


def _applying(stand_ins: Any, apply: Function) -> Function:
    def wrapper(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        tape = None if torch.compiler.is_dynamo_compiling() else _native.outermost_tape()
        if tape is None or (diagnoser := integration.diagnoser) is None or diagnoser.has_failed:
            return apply(self, grads, trainable_variables)
        step = pytorch.steps()
        result = watched(self, grads, trainable_variables, tape, diagnoser)
        with tape.paused, diagnoser.guard:
            _after_update(diagnoser, step)
        return result

    def watched(self: Any, grads: Any, given: Any, tape: Any, diagnoser: Diagnoser) -> Any:
        variables = list(getattr(self, "_trainable_variables", ()) if given is None else given)
        with tape.paused:
            stand_in, is_refused = diagnoser.guard.call(_stand_in, stand_ins, self, grads, variables), False
            with diagnoser.guard:
                if stand_in is not None and hasattr(self, "inner_optimizer"):
                    tape.scaled = True
                    if is_refused := _any_bad(grads):
                        tape.hooks.steps.close(counts=False)
                elif stand_in is not None and _drops_step(diagnoser, self, grads, variables):
                    return tape.hooks.steps.drop([variable._value for variable in variables])
            if is_refused:
                return apply(self, grads, variables)
        if stand_in is None:  # the tape sees a hand-written update
            return apply(self, grads, given and variables)

        def update() -> None:
            apply(self, grads, variables)
            for weight in () if stand_in.state else variables:  # the optimizer makes its state in its first step
                stand_in.state[weight._value] = {name: slot._value for name, slot in slots_of(weight, self.variables)}

        stand_in.apply = update
        try:
            return stand_in.step()
        finally:
            stand_in.apply = None

    return wrapper


def _noting(call: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_training = not torch.compiler.is_dynamo_compiling() and kwargs.get("training")
        if is_training and (diagnoser := integration.diagnoser) is not None:
            with diagnoser.guard:
                if integration.thread.training is None and self not in (norms := diagnoser.batch_norms).trained:
                    norms.skips = norms.skips if norms.trained else diagnoser.session.skips
                    kept = _statistics(self) if diagnoser.session.policy == "skip" else ()
                    norms.trained[self] = [variable._value.detach().clone() for variable in kept]
        return call(self, *args, **kwargs)

    return wrapper


def _stand_in(stand_ins: Any, optimizer: Any, grads: Any, variables: list[Any]) -> StandIn | None:
    """Return the stand-in for this update, or None unless the gradients are those in the weights' `.grad`."""
    weights = [getattr(variable, "_value", None) for variable in variables]
    if not isinstance(grads, list | tuple) or len(grads) != len(weights) or not weights:
        return None
    if not all(isinstance(own, torch.Tensor) and own.grad is grad for own, grad in zip(weights, grads, strict=True)):
        return None
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    found: StandIn | None = stand_ins.get(optimizer)
    if found is None or list(map(id, found.param_groups[0]["params"])) != list(map(id, weights)):
        settings = {name: value for name, value in vars(inner).items() if name[0] != "_" and type(value) is float}
        found = stand_ins[optimizer] = type(type(inner).__name__, (StandIn,), {})(weights, settings)
    found.param_groups[0]["lr"] = getattr(inner._learning_rate, "_value", math.nan)
    return found


def _drops_step(diagnoser: Diagnoser, optimizer: Any, grads: Any, variables: list[Any]) -> bool:
    """Check the clip and the statistics before an update, and return whether to drop it."""
    finding = None if diagnoser.handler.is_quiet else _overflowing_clip(optimizer, grads, variables)
    if finding is not None and diagnoser.handle_outside_fit(finding, droppable=True):
        return True
    if diagnoser.handler.is_quiet or isolation.is_diagnosing() or diagnoser.session.skips > diagnoser.batch_norms.skips:
        return False
    finding = _invalid_statistic(diagnoser, pytorch.steps())
    if finding is None or _any_bad(grads):  # a bad gradient is diagnosed first
        return False
    if not (is_dropped := diagnoser.handle_outside_fit(finding, droppable=True)):
        diagnoser.batch_norms.trained.clear()
    return is_dropped


def _after_update(diagnoser: Diagnoser, step: int | None) -> None:
    """Check the statistics, and put them back if the step was dropped. `step` counts the updates before it."""
    norms = diagnoser.batch_norms
    if not diagnoser.handler.is_quiet and not isolation.is_diagnosing():
        is_dropped = diagnoser.session.skips > norms.skips
        if not is_dropped and (finding := _invalid_statistic(diagnoser, step)) is not None:
            is_dropped = diagnoser.handle_outside_fit(finding, droppable=True)
        for layer, earlier in norms.trained.items() if is_dropped else ():
            for variable, values in zip(_statistics(layer), earlier, strict=False):
                variable._value.data.copy_(values)
    norms.trained.clear()


def _overflowing_clip(optimizer: Any, grads: Any, variables: list[Any]) -> Finding | None:
    """Return a finding if the optimizer's own clip is about to overflow."""
    is_stock = (optimizer.clipnorm or optimizer.global_clipnorm) and "_clip_gradients" not in vars(optimizer)
    if not is_stock or optimizer.loss_scale_factor:
        return None
    norms, first = tensors.survey(grads).norms, next(grad for grad in grads if grad is not None)
    largest = max(norms) if optimizer.clipnorm else math.hypot(*norms)
    if any(map(math.isnan, norms)) or largest <= torch.finfo(first.dtype).max ** 0.5:
        return None
    named = [(variable.path, norm) for variable, norm in zip(variables, norms, strict=True)]
    finding = clips.finding_of(named, tensors.dtype_name(first), bool(optimizer.clipnorm), Place.here())
    finding.step, finding.confidence = pytorch.steps(), "observed"
    return finding


def _invalid_statistic(diagnoser: Diagnoser, step: int | None) -> Finding | None:
    variables = [variable for layer in diagnoser.batch_norms.trained for variable in _statistics(layer)]
    if variables and any(map(math.isnan, tensors.survey(variable._value for variable in variables).norms)):
        for variable in variables:
            if invalid := _native.check_state(variable.path, tensors.stats_of(variable._value), "finite"):
                fields = {"phase": "state", "step": step, "tensor": variable.path}
                return finding_of(invalid, "silent", "observed", Place.here(), **fields)
    return None


def _statistics(layer: Any) -> list[Any]:
    return [layer.moving_mean, layer.moving_variance]


def _any_bad(values: Any) -> bool:
    return tensors.any_bad(tensor for tensor in values if tensor is not None)
