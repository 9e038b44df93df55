"""Sharded parameters, and an FSDP2 model made whole for as long as a diagnosis takes."""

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
from torch.utils._pytree import tree_map_only

from firstfault._base import linux

_FSDP = "torch.distributed.fsdp"
_COPIES_IN_A_REPLAY = 4  # the weights and their gradients, and half as much again for the test in float64
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_load_state_dict_pre_hooks", "_state_dict_pre_hooks")


def mesh_of(parameters: Iterable[Tensor]) -> Any:
    return next((each.device_mesh for each in parameters if hasattr(each, "device_mesh")), None)


@functools.cache
def ranks_in(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def copies_of(parameter: Any) -> int:
    """How many ranks hold each of its values."""
    if not hasattr(parameter, "device_mesh"):
        return torch.distributed.get_world_size()
    dimensions = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in dimensions if placement.is_replicate())


def sizes(models: list[Module]) -> list[int]:
    return [sum(each.numel() * each.element_size() for each in model.parameters()) for model in models]


def has_room(models: list[Module], ranks: int) -> bool:
    needed, device = _COPIES_IN_A_REPLAY * sum(sizes(models)), next(models[0].parameters()).device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return needed < torch.cuda.mem_get_info(device)[0] + cached
    return needed * int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < linux.available_bytes()


@contextlib.contextmanager
def gathered(models: list[Module]) -> Iterator[dict[int, Tensor]]:
    """A collective. Gives the whole parameter for the id of each sharded one."""
    policies: dict[Module, Any] = {}
    for module in (each for model in models for each in model.modules()):
        policy = module._get_fsdp_state()._mp_policy if _is_fsdp(module) else policies.get(module)  # type: ignore[operator]
        policies |= dict.fromkeys([module, *module.children()], policy)
    whole: dict[int, Tensor] = {}
    with torch.no_grad():
        for module, policy in policies.items():
            for each in module.parameters(recurse=False):
                if hasattr(each, "full_tensor") and id(each) not in whole:
                    values = _cast(getattr(policy, "param_dtype", None), each.full_tensor())
                    whole[id(each)] = Parameter(values, each.requires_grad)
    with contextlib.ExitStack() as undo:
        for module, policy in policies.items():
            undo.callback(_restore, module, type(module), dict(vars(module)))
            vars(module)["_parameters"] = {key: whole.get(id(each), each) for key, each in module._parameters.items()}
            if _is_fsdp(module):
                _make_plain(module, policy)
        yield whole


def _is_fsdp(module: Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _make_plain(module: Module, policy: Any) -> None:
    """Of all that FSDP does around a call, only the changes of type remain."""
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
            lambda _, *given: _cast(policy.param_dtype, given), prepend=True, with_kwargs=True
        )
    if policy.output_dtype:
        module.register_forward_hook(lambda _, __, output: _cast(policy.output_dtype, output))


def _is_of_fsdp(hook: object) -> bool:
    return (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith(_FSDP)


def _cast(dtype: torch.dtype | None, values: Any) -> Any:
    if dtype is None:
        return values
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)


def _restore(module: Module, kind: type[Module], attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    vars(module).clear()
    vars(module).update(attributes)
