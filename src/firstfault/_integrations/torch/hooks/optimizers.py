"""Optimizers, GradScaler and PyTorch's gradient clips."""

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
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.checks.progress import Progress
from firstfault._integrations.torch.hooks import compiled
from firstfault._integrations.torch.hooks.wrapping import Function, replace, taped_whole, untaped
from firstfault._integrations.torch.names import Names
from firstfault._native import Stack, compiled_tape, find_instances, outermost_tape, surface_tape

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter
    from firstfault._integrations.torch.checks.checker import Sentinel

_MARK = "_firstfault"


def install(adapter: Adapter) -> None:
    replace(Optimizer, "_patch_step_function", functools.partial(_meeting, adapter))
    replace(Optimizer, "zero_grad", _zeroing)
    replace(Optimizer, "state_dict", untaped())
    replace(Optimizer, "load_state_dict", untaped(_loaded))
    replace(GradScaler, "step", _scaled_step)
    for name in ("unscale_", "update", "_check_inf_per_device"):
        replace(GradScaler, name, untaped())
    for name, wrap in (("clip_grad_norm_", _clipping), ("clip_grad_value_", untaped())):
        replace(torch.nn.utils.clip_grad, name, wrap)
        setattr(torch.nn.utils, name, getattr(torch.nn.utils.clip_grad, name))
    replace(torch.nn.utils, "get_total_norm", taped_whole)  # Accelerate clips with it
    if any(getattr(each.step, "hooked", False) for each in _subclasses(Optimizer)):
        for optimizer in find_instances(Optimizer):
            _adopt(adapter, optimizer)


def _subclasses(base: type[Optimizer]) -> list[type[Optimizer]]:
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]


def _meeting(adapter: Adapter, patch: Function) -> Function:
    def wrapper(self: Optimizer) -> None:
        patch(self)
        if not is_dynamo_compiling():
            try:
                _meet(adapter, self)
            except Exception as error:
                adapter.broke(error)

    return wrapper


def _meet(adapter: Adapter, optimizer: Optimizer) -> None:
    if not getattr(type(optimizer).step, _MARK, False):
        replace(type(optimizer), "step", functools.partial(_stepping, adapter))
    if adapter.context.enabled and type(optimizer).__hash__ is not None:
        adapter.context.has_optimizer = True
        progress = adapter.judge.optimizers.setdefault(optimizer, Progress())
        progress.built_at = progress.built_at or Stack.capture(source.loop_variables)


def _adopt(adapter: Adapter, optimizer: Optimizer) -> None:
    """One that was made before watching began. A scheduler has by now given it a `step` that would bypass ours."""
    if not getattr(type(optimizer).step, "hooked", False):
        return
    _meet(adapter, optimizer)
    if (own := vars(optimizer).get("step")) is not None:
        watched, owner = _stepping(adapter, lambda _, *args, **kwargs: own(*args, **kwargs)), weakref.ref(optimizer)
        vars(optimizer)["step"] = functools.wraps(own)(lambda *args, **kwargs: watched(owner(), *args, **kwargs))


def _stepping(adapter: Adapter, step: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not args:
            return step(*args, **kwargs)
        if (callback := compiler.callback()) is not None:
            return compiler.under(None, compiled.step, adapter, callback, step, args, kwargs)
        # Under torch.compiler.disable, or once it has given up, Dynamo is off inside a compiled function.
        if (tape := outermost_tape() or surface_tape() or compiled_tape()) is None:
            if compiler.is_rehearsing():
                return compiled.rehearse_step(args, kwargs)
            adapter.nested_step(args[0])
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
        tape.pause()
        try:
            if tape.alert:
                tape.hooks.safely(tape.hooks.gradients.zeroed, lambda: parameters_of(self))
            else:
                tape.gradients_zeroed()
            return zero_grad(self, *args, **kwargs)
        finally:
            tape.resume()

    return wrapper


def _loaded(sentinel: Sentinel, optimizer: Optimizer) -> None:
    state = list(damage.state_of(optimizer))
    if any(damage.is_invalid(f"optimizer.parameter.{key}", value) for _, key, value in state):
        names = Names()
        damage.in_loaded(sentinel, ((f"optimizer.{names.parameter(each)}.{key}", value) for each, key, value in state))


def _scaled_step(step: Function) -> Function:
    def wrapper(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None or not self.is_enabled():
            return step(self, optimizer, *args, **kwargs)
        sentinel = tape.hooks
        tape.scaled, tape.fused_scaling = True, getattr(optimizer, "_step_supports_amp_scaling", False)
        epoch = sentinel.context.epoch
        try:
            result = step(self, optimizer, *args, **kwargs)
        finally:
            tape.fused_scaling = False
        tape.pause()
        try:
            sentinel.safely(sentinel.scaling.stepped, self, optimizer, sentinel.context.epoch != epoch)
        finally:
            tape.resume()
        return result

    return wrapper


def _clipping(clip: Function) -> Function:
    def wrapper(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return clip(parameters, *args, **kwargs)
        tape.pause()
        try:
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            if not listed:  # PyTorch warns of an exhausted generator
                return clip(parameters if isinstance(parameters, types.GeneratorType) else listed, *args, **kwargs)
            return tape.hooks.clips.clip(clip, listed, args, kwargs)
        finally:
            tape.resume()

    return wrapper
