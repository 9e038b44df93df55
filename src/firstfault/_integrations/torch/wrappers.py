"""Calls the model inside DDP, DataParallel or FSDP1 as the wrapper would, but alone and with no collective."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from firstfault._base.findings import Frame
from firstfault._integrations.torch import compat

FSDP1_CHILD = "_fsdp_wrapped_module"
_CHILDREN = ("_orig_mod", FSDP1_CHILD, "_converted_module")
_LEFT_OUT_OF_NAMES = (*_CHILDREN, "_checkpoint_wrapped_module")
_LIGHTNING_STRATEGIES = ("/lightning/pytorch/strategies/strategy.py", "/pytorch_lightning/strategies/strategy.py")


class Conversion(NamedTuple):
    """What a wrapper does to the tensors of a call. None leaves them as they are."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    output_device: torch.device | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with the inputs moved and cast, and move its outputs."""
        args, kwargs = compat.cast_inputs(self.dtype, *move_tensors(self.device, (args, kwargs)))
        return move_tensors(self.output_device, function(*args, **kwargs))


class Converted(Module):
    """Stands in for a wrapper that moves or casts tensors, in a capsule and while FSDP1 is taken off."""

    def __init__(self, module: Module, conversion: Conversion) -> None:
        super().__init__()
        self._converted_module, self.conversion = module, conversion

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["_modules"]["_converted_module"]
        return module if name in ("module", "_converted_module") else getattr(module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        return self.conversion.call(self._converted_module, *args, **kwargs)


def move_tensors(device: torch.device | None, values: Any) -> Any:
    """Move the tensors in a structure to a device. Stored capsules refer to this function."""
    return values if device is None else compat.move_inputs(values, device)


def unwrap(module: Module) -> Module:
    """Return the module inside any wrappers for parallelism or compilation."""
    *_, innermost = _layers(module)
    return innermost


def plain_name(name: str) -> str:
    """Return the name that a module or a tensor has in the model without its wrappers."""
    return ".".join(part for part in name.split(".") if part not in _LEFT_OUT_OF_NAMES)


def is_fsdp1(module: Module) -> bool:
    """Return whether a module is a FullyShardedDataParallel."""
    return FSDP1_CHILD in vars(module).get("_modules", ())


def is_flat(parameter: Tensor) -> bool:
    """Return whether this is one of FSDP1's flat parameters, or a part of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def is_shard(parameter: Tensor) -> bool:
    """Return whether other ranks may hold some of a parameter's values."""
    return is_flat(parameter) or hasattr(parameter, "device_mesh")


def needs_gathering(models: Iterable[Module]) -> bool:
    """Return whether FSDP1 still manages a part of these models, whose memory it may have freed."""
    parts = (part for model in models for part in model.modules())
    return any(is_fsdp1(part) and not isinstance(vars(part).get("forward"), Converted) for part in parts)


def conversion_of(module: Module) -> Conversion:
    """Return what the wrappers around a module do to the tensors of a call."""
    found = Conversion()
    for layer in _layers(module):
        found = Conversion(*(new or old for new, old in zip(_own_conversion(layer), found, strict=True)))  # type: ignore[arg-type]
    return found


def unwrapped_call(module: Module, stack: list[Frame]) -> Callable[..., Any]:
    """Return a function that does what a call of this module did, from this stack, without its wrappers."""
    model, conversion = unwrap(module), conversion_of(module)
    function = _lightning_step(model, stack) or model
    return lambda *args, **kwargs: conversion.call(function, *args, **kwargs)


def _layers(module: Module) -> Iterator[Module]:
    """Yield the module, and then each one that the last wraps."""
    while True:
        yield module
        if isinstance(module, DistributedDataParallel | DataParallel):
            module = module.module
        elif child := next((name for name in _CHILDREN if name in vars(module).get("_modules", ())), None):
            module = vars(module)["_modules"][child]
        else:
            return


def _own_conversion(module: Any) -> Conversion:
    if isinstance(module, Converted):
        return module.conversion
    if isinstance(module, DistributedDataParallel):
        device = torch.device(module.device_type, module.device_ids[0]) if module.device_ids else None
        return Conversion(device, getattr(module.mixed_precision, "param_dtype", None))
    if isinstance(module, DataParallel) and module.device_ids:
        device, index = module.src_device_obj, module.output_device
        output = torch.device("cpu") if index < 0 else torch.device(device.type, index)
        return Conversion(device, None, output if len(module.device_ids) > 1 else None)
    if is_fsdp1(module):
        policy, is_root = module.mixed_precision, bool(module._is_root)
        casts = policy.cast_forward_inputs or (is_root and policy.cast_root_forward_inputs)
        is_low = module.training or not module._use_full_prec_in_eval
        return Conversion(module.compute_device if is_root else None, policy.param_dtype if casts and is_low else None)
    return Conversion()


def _lightning_step(model: Module, stack: list[Frame]) -> Callable[..., Any] | None:
    """Return the method, such as `training_step`, that Lightning put in the place of `forward` for one call.

    It must not log, as only the Trainer's own call may. The replay's sandbox puts the model's attributes back.
    """
    if len(stack) < 2 or stack[0].function != "__call__" or not stack[0].file.endswith(_LIGHTNING_STRATEGIES):
        return None
    vars(model).update(dict.fromkeys(("log", "log_dict"), lambda *_, **__: None))
    step: Callable[..., Any] = getattr(model, stack[1].function)
    return step
