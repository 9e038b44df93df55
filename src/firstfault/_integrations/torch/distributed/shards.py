"""Reads sharded parameters, and makes a sharded model whole for as long as a diagnosis takes."""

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
from firstfault._integrations.torch.distributed import flat
from firstfault._integrations.torch.wrappers import move_tensors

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


class WholeModels:
    """Gathers sharded models, and puts their whole parameters in place of the shards inside a `with` block."""

    def __init__(self, called: list[Module], ranks: set[int]) -> None:
        """Choose, of the modules that have been called, the sharded ones of which these ranks hold all."""
        meshes = ((model, mesh_of(model.parameters())) for model in called)
        models = [model for model, mesh in meshes if mesh is not None and ranks.issuperset(ranks_in(mesh))]
        self.replaced: dict[int, list[Tensor]] = {}  # the whole parameters, by the id of the shard that has their parts
        self._policies: dict[Module, Any] = {}  # of FSDP2, for each module
        for module in (part for model in models for part in model.modules()):
            policy = _state_of(module)._mp_policy if _is_fsdp(module) else self._policies.get(module)
            self._policies |= dict.fromkeys([module, *module.children()], policy)
        self._wrappers = [wrapper for wrapper in flat.wrappers_of(called) if ranks.issuperset(flat.ranks_of(wrapper))]
        self._members: dict[Any, list[Parameter]] = {}
        self._undo = contextlib.ExitStack()

    def sizes(self) -> list[int]:
        """Return the bytes of each thing that is to be gathered."""
        sizes = [parameter.numel() * parameter.element_size() for parameter, _ in self._distributed()]
        return sizes + [flat.size_of(wrapper) for wrapper in flat.with_parameters(self._wrappers)]

    def can_gather(self, ranks: int) -> bool:
        """Return whether this rank has the memory to replay the whole models."""
        devices = [_device_of(parameter) for parameter, _ in self._distributed()]
        devices += [wrapper.compute_device for wrapper in self._wrappers]
        if not devices or not all(map(flat.is_supported, self._wrappers)):
            return False
        needed, device = _COPIES_IN_A_REPLAY * sum(self.sizes()), devices[0]
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return needed < torch.cuda.mem_get_info(device)[0] + cached
        return needed * int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < linux.available_bytes()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Gather the models, which all their ranks must do at once, and make them ordinary ones for the block."""
        with torch.no_grad():
            for parameter, policy in self._distributed():
                values = parameter.to(_device_of(parameter)).full_tensor()
                values = cast_floats(getattr(policy, "param_dtype", None), values)
                self.replaced[id(parameter)] = [Parameter(values, parameter.requires_grad)]
            for wrapper in flat.with_parameters(self._wrappers):
                self._members[wrapper] = members = flat.gather(wrapper)
                row = wrapper._handle.flat_param
                self.replaced[id(row)] = list(members)
                self.replaced |= {id(part): [whole] for part, whole in zip(row._params or (), members, strict=False)}
        with self._undo:
            self._put_in_place()
            yield

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the models their shards back for a block within `gathered`."""
        self._undo.close()
        try:
            yield
        finally:
            self._put_in_place()

    def _distributed(self) -> list[tuple[Any, Any]]:
        """Return each DTensor among the parameters, with its mixed precision."""
        found = ((p, policy) for module, policy in self._policies.items() for p in module.parameters(recurse=False))
        return list({id(p): (p, policy) for p, policy in found if _is_dtensor(p)}.values())

    def _put_in_place(self) -> None:
        for module, policy in self._policies.items():
            self._undo.callback(_restore, module, type(module), dict(vars(module)))
            own = module._parameters.items()
            vars(module)["_parameters"] = {key: self.replaced[id(p)][0] if _is_dtensor(p) else p for key, p in own}
            if _is_fsdp(module):
                _make_plain(module, policy)
        self._undo.enter_context(flat.taken_off(self._wrappers, self._members))


def _is_dtensor(parameter: Tensor | None) -> bool:
    return hasattr(parameter, "full_tensor")


def _device_of(parameter: Any) -> torch.device:
    """Return the device on which a DTensor is gathered. FSDP2 may keep its shards on the CPU."""
    kind = parameter.device_mesh.device_type
    return parameter.device if parameter.device.type == kind else torch.device(kind)


def _state_of(module: Any) -> Any:
    return module._get_fsdp_state()


def _is_fsdp(module: Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _make_plain(module: Module, policy: Any) -> None:
    """Take off all that FSDP does around a call, except its changes of device and type."""
    attributes, state = vars(module), _state_of(module)
    device, dtype = (
        state._device if state._is_root else None,
        policy.param_dtype if policy.cast_forward_inputs else None,
    )
    for name in _HOOKS:
        kept = {key: hook for key, hook in attributes[name].items() if not _is_of_fsdp(hook)}
        attributes[name] = type(attributes[name])(kept)
    for name in [name for name in attributes if name.startswith("__composable_api")]:
        del attributes[name]
    attributes["_forward_pre_hooks_with_kwargs"] = attributes["_forward_pre_hooks_with_kwargs"].copy()
    module.__class__ = type(module).__bases__[-1]
    if device or dtype:
        module.register_forward_pre_hook(
            lambda _, *given: cast_floats(dtype, move_tensors(device, given)), prepend=True, with_kwargs=True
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
