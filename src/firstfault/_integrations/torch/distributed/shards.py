"""Reads sharded parameters, and makes an FSDP2 model whole for as long as a diagnosis takes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from firstfault._base import linux
from firstfault._integrations.torch.compat import tree_map_only

_FSDP = "torch.distributed.fsdp"
_COPIES_IN_A_REPLAY = 4  # the weights and their gradients, and half as much again for the test in float64
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_load_state_dict_pre_hooks", "_state_dict_pre_hooks")


def mesh_of(parameters: Iterable[Tensor]) -> Any:
    """Return the device mesh of the first sharded parameter, or None."""
    return next((parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh")), None)


@functools.cache
def ranks_in(mesh: Any) -> tuple[int, ...]:
    """Return the ranks of a mesh, in order."""
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def copies_of(parameter: Any) -> int:
    """Count the ranks that hold each of a parameter's values."""
    if not hasattr(parameter, "device_mesh"):
        return torch.distributed.get_world_size()
    dimensions = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in dimensions if placement.is_replicate())


def sizes(models: list[Module]) -> list[int]:
    """Return the bytes of each model's whole parameters."""
    return [sum(p.numel() * p.element_size() for p in model.parameters()) for model in models]


def has_room(models: list[Module], ranks: int) -> bool:
    """Return whether this rank has the memory to replay the whole models."""
    needed, device = _COPIES_IN_A_REPLAY * sum(sizes(models)), next(models[0].parameters()).device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return needed < torch.cuda.mem_get_info(device)[0] + cached
    return needed * int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < linux.available_bytes()


@contextlib.contextmanager
def gathered(models: list[Module]) -> Iterator[dict[int, Tensor]]:
    """Gather the models on all ranks at once, and give the whole parameter for the id of each sharded one."""
    policies: dict[Module, Any] = {}
    for module in (part for model in models for part in model.modules()):
        policy = module._get_fsdp_state()._mp_policy if _is_fsdp(module) else policies.get(module)  # type: ignore[operator]
        policies |= dict.fromkeys([module, *module.children()], policy)
    whole: dict[int, Tensor] = {}
    with torch.no_grad():
        for module, policy in policies.items():
            for parameter in module.parameters(recurse=False):
                if hasattr(parameter, "full_tensor") and id(parameter) not in whole:
                    values = cast_floats(getattr(policy, "param_dtype", None), parameter.full_tensor())
                    whole[id(parameter)] = Parameter(values, parameter.requires_grad)
    with contextlib.ExitStack() as undo:
        for module, policy in policies.items():
            undo.callback(_restore, module, type(module), dict(vars(module)))
            vars(module)["_parameters"] = {key: whole.get(id(p), p) for key, p in module._parameters.items()}
            if _is_fsdp(module):
                _make_plain(module, policy)
        yield whole


def _is_fsdp(module: Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _make_plain(module: Module, policy: Any) -> None:
    """Take off all that FSDP does around a call, except its changes of type."""
    attributes = vars(module)
    for name in _HOOKS:
        kept = {key: hook for key, hook in attributes[name].items() if not _is_of_fsdp(hook)}
        attributes[name] = type(attributes[name])(kept)
    for name in [name for name in attributes if name.startswith("__composable_api")]:
        del attributes[name]
    attributes["_forward_pre_hooks_with_kwargs"] = attributes["_forward_pre_hooks_with_kwargs"].copy()
    module.__class__ = type(module).__bases__[-1]
    if policy.cast_forward_inputs and policy.param_dtype:
        module.register_forward_pre_hook(
            lambda _, *given: cast_floats(policy.param_dtype, given), prepend=True, with_kwargs=True
        )
    if policy.output_dtype:
        module.register_forward_hook(lambda _, __, output: cast_floats(policy.output_dtype, output))


def _is_of_fsdp(hook: object) -> bool:
    return (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith(_FSDP)


def cast_floats(dtype: torch.dtype | None, values: Any) -> Any:
    """Cast the floating-point tensors in a structure. Stored capsules refer to this function."""
    if dtype is None:
        return values
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)


def _restore(module: Module, kind: type[Module], attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    vars(module).clear()
    vars(module).update(attributes)
