"""Patches optimizers, GradScaler and PyTorch's gradient clips."""

from __future__ import annotations

import functools
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from firstfault._base import source
from firstfault._integrations.torch import compiler
from firstfault._integrations.torch.checks import loading
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.checks.progress import OptimizerProgress
from firstfault._integrations.torch.hooks import compiled
from firstfault._integrations.torch.hooks.wrapping import around, replace, taped_whole, untaped
from firstfault._native import Stack, compiled_tape, find_instances, outermost_tape, surface_tape
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager

_MARK = "_firstfault"


def install(tapes: TapeManager) -> None:
    """Patch them, and the optimizers that exist already."""
    replace(Optimizer, "_patch_step_function", around(tapes.guard, after=functools.partial(_register, tapes)))
    replace(Optimizer, "zero_grad", _zeroing)
    replace(Optimizer, "state_dict", untaped())
    replace(Optimizer, "load_state_dict", untaped(loading.after_optimizer_load))
    replace(GradScaler, "step", _scaled_step)
    replace(GradScaler, "unscale_ update _check_inf_per_device", untaped())
    utils = torch.nn.utils
    replace(utils.clip_grad, "clip_grad_norm_", _clipping)
    replace(utils.clip_grad, "clip_grad_value_", untaped())
    patch(utils, "clip_grad_norm_", lambda _: utils.clip_grad.clip_grad_norm_)
    patch(utils, "clip_grad_value_", lambda _: utils.clip_grad.clip_grad_value_)
    replace(utils, "get_total_norm", taped_whole, optional=True)  # new in 2.6. Accelerate clips with it
    if any(getattr(kind.step, "hooked", False) for kind in _subclasses(Optimizer)):
        for optimizer in find_instances(Optimizer):
            _adopt(tapes, optimizer)


def _subclasses(base: type[Optimizer]) -> list[type[Optimizer]]:
    return [kind for child in base.__subclasses__() for kind in (child, *_subclasses(child))]


def _register(tapes: TapeManager, optimizer: Optimizer) -> None:
    if not getattr(type(optimizer).step, _MARK, False):
        replace(type(optimizer), "step", functools.partial(_stepping, tapes))
    if tapes.context.enabled and type(optimizer).__hash__ is not None:
        tapes.context.has_optimizer = True
        progress = tapes.diagnoser.optimizers.setdefault(optimizer, OptimizerProgress())
        progress.built_at = progress.built_at or Stack.capture(source.loop_variables)


def _adopt(tapes: TapeManager, optimizer: Optimizer) -> None:
    """Patch an optimizer that was made before watching began. A scheduler's `step` on it would bypass ours."""
    if not getattr(type(optimizer).step, "hooked", False):
        return
    _register(tapes, optimizer)
    if (own := vars(optimizer).get("step")) is not None:
        watched, owner = _stepping(tapes, lambda _, *args, **kwargs: own(*args, **kwargs)), weakref.ref(optimizer)
        vars(optimizer)["step"] = functools.wraps(own)(lambda *args, **kwargs: watched(owner(), *args, **kwargs))


def _stepping(tapes: TapeManager, step: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not args:
            return step(*args, **kwargs)
        if (callback := compiler.callback()) is not None:
            return compiler.under(None, compiled.step, tapes, callback, step, args, kwargs)
        # Under torch.compiler.disable, or once it has given up, Dynamo is off inside a compiled function.
        if (tape := outermost_tape() or surface_tape() or compiled_tape()) is None:
            if compiler.is_rehearsing():
                return compiled.rehearse_step(args, kwargs)
            tapes.nested_step(args[0])
            return step(*args, **kwargs)
        return tape.step(step, args, kwargs)

    setattr(wrapper, _MARK, True)
    return wrapper


def _zeroing(zero_grad: Function) -> Function:
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return zero_grad(self, *args, **kwargs)
        if compiler.callback() is not None and compiled_tape() is not None:
            return compiler.under(None, wrapper, self, *args, **kwargs)
        if compiler.callback() is not None or (tape := outermost_tape() or surface_tape() or compiled_tape()) is None:
            return zero_grad(self, *args, **kwargs)
        with tape.paused:
            if tape.alert:
                tape.hooks.guarded(tape.hooks.gradients.zeroed, lambda: parameters_of(self))
            else:
                tape.gradients_zeroed()
            return zero_grad(self, *args, **kwargs)

    return wrapper


def _scaled_step(step: Function) -> Function:
    def wrapper(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None or not self.is_enabled():
            return step(self, optimizer, *args, **kwargs)
        checker = tape.hooks
        tape.scaled, tape.fused_scaling = True, getattr(optimizer, "_step_supports_amp_scaling", False)
        epoch = checker.context.epoch
        try:
            result = step(self, optimizer, *args, **kwargs)
        finally:
            tape.fused_scaling = False
        if not (reached := checker.context.epoch != epoch) or checker.scaling.streaks:
            with tape.paused:
                checker.guarded(checker.scaling.stepped, self, optimizer, reached)
        return result

    return wrapper


def _clipping(clip: Function) -> Function:
    def wrapper(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return clip(parameters, *args, **kwargs)
        with tape.paused:
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            if not listed:  # PyTorch warns of an exhausted generator
                return clip(parameters if isinstance(parameters, types.GeneratorType) else listed, *args, **kwargs)
            return tape.clip(clip, listed, args, kwargs)

    return wrapper
