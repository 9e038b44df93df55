"""Reads FSDP1's flat parameters, and takes FSDP1 off a model for a while.

Each wrapper joins the parameters that it manages into one row, of which every rank holds an equal part.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.wrappers import FSDP1_CHILD, Converted, conversion_of, is_fsdp1
from firstfault._native import find_instances

_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@dataclass
class Member:
    """One of the program's parameters within a flat parameter."""

    name: str  # within the wrapped module
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    position: int  # of its first value in the whole row
    start: int  # how many of its values come before this rank's
    cut: slice  # its values in this rank's shard

    def view(self, row: Tensor) -> Tensor:
        """Return its values in the whole row, in its own shape."""
        return row[self.position :].as_strided(self.shape, self.strides)


def wrappers_of(models: Iterable[Module]) -> list[Any]:
    """Return the FSDP1 wrappers in or around these models, in an order that is the same on every rank."""
    around = {id(wrapper._modules[FSDP1_CHILD]): wrapper for wrapper in _every_wrapper()}
    inner = dict.fromkeys(id(part) for model in models for part in model.modules())
    return [around[key] for key in inner if key in around]


def _every_wrapper() -> list[Any]:
    return [module for module in find_instances(Module) if is_fsdp1(module)]


def with_parameters(wrappers: list[Any]) -> list[Any]:
    """Return the wrappers that have a flat parameter."""
    return [wrapper for wrapper in wrappers if wrapper._handle is not None]


def members_of(flat: Any) -> list[Member]:
    """Return the parameters that a flat parameter holds."""
    lengths = zip(flat._numels_with_padding, flat._is_padding_mask, strict=True)
    positions, position = [], 0
    for length, is_padding in lengths:
        positions += [] if is_padding else [position]
        position += length
    members = []
    for index, (name, shape, local) in enumerate(zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)):
        is_strided = hasattr(flat, "_strides") and not flat._contiguities[index]  # older versions have no strides
        strides = flat._strides[index] if is_strided else [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        first, count = local.offset_in_shard or 0, local.numel_in_shard or 0
        start, cut = local.intra_param_start_idx or 0, slice(first, first + count)
        members.append(Member(name, tuple(shape), tuple(strides), positions[index], start, cut))
    return members


def shard_of(flat: Any) -> Tensor:
    """Return this rank's part of a flat parameter, in full precision, also while FSDP1 has gathered it."""
    shard: Tensor = getattr(flat, "_local_shard", flat).detach()
    return shard


def worst_member(flat: Any) -> str | None:
    """Name the member that is not finite on this rank, or else the one with the largest gradient."""
    members, shard = members_of(flat), shard_of(flat)
    for values in (shard, flat.grad):
        if values is not None and values.shape == shard.shape:
            norms = tensors.norms_of([values[member.cut] for member in members])
            worst = max(range(len(norms)), key=lambda at: math.inf if math.isnan(norms[at]) else norms[at])
            if math.isnan(norms[worst]) or values is not shard:
                return members[worst].name
    return None


def ranks_of(wrapper: Any) -> tuple[int, ...]:
    """Return the ranks that train a wrapper's parameters together."""
    own, replicas = dist.get_process_group_ranks(wrapper.process_group), vars(wrapper).get("_inter_node_pg")
    if replicas is not None and len(own) * replicas.size() == dist.get_world_size():
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(own))


def ranks_with(parameter: Tensor) -> tuple[int, ...]:
    """Return the ranks that train a parameter together, or none if its wrapper is gone."""
    for wrapper in with_parameters(_every_wrapper()):
        flat = wrapper._handle.flat_param
        if any(parameter is own for own in (flat, *(flat._params or ()))):
            return ranks_of(wrapper)
    return ()


def is_first_replica(wrapper: Any) -> bool:
    """Return whether no lower rank holds the same shard."""
    if not wrapper._handle.uses_sharded_strategy:
        return bool(wrapper.rank == 0)
    return (replicas := vars(wrapper).get("_inter_node_pg")) is None or replicas.rank() == 0


def is_supported(wrapper: Any) -> bool:
    """Return False if tensor parallelism had already sharded the parameters that FSDP1 joined."""
    return wrapper._handle is None or all(part is None for part in wrapper._handle.flat_param._param_extensions)


def size_of(wrapper: Any) -> int:
    """Return the bytes of a wrapper's whole parameters."""
    flat = wrapper._handle.flat_param
    return int(sum(flat._numels) * shard_of(flat).element_size())


def gather(wrapper: Any) -> list[Parameter]:
    """Return a wrapper's whole parameters, in the type that it computes in. All its ranks must call this."""
    handle = wrapper._handle
    row = shard_of(handle.flat_param).to(wrapper.compute_device)
    if wrapper.training or not wrapper._use_full_prec_in_eval:
        row = row.to(wrapper.mixed_precision.param_dtype or row.dtype)
    if handle.uses_sharded_strategy:
        shard, row = row, row.new_empty(handle.world_size * len(row))
        dist.all_gather(list(row.chunk(handle.world_size)), shard, group=handle.process_group)
    members = members_of(handle.flat_param)
    originals = handle.flat_param._params or [handle.flat_param] * len(members)
    pairs = zip(members, originals, strict=True)
    return [Parameter(member.view(row).clone(), original.requires_grad) for member, original in pairs]


def forget_gathered(wrapper: Any) -> None:
    """Make FSDP1 gather the shards again. After a forward pass alone, the root keeps what it had gathered."""
    handle = wrapper._handle
    if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(True)


@contextlib.contextmanager
def taken_off(wrappers: list[Any], parameters: Mapping[Any, list[Parameter]]) -> Iterator[None]:
    """Make the wrappers only pass calls on, and give the modules these `parameters` for each wrapper's members."""
    with contextlib.ExitStack() as undo:

        def attributes_of(module: Module) -> dict[str, Any]:
            undo.callback(_restore, vars(module), dict(vars(module)))
            vars(module)["_parameters"] = dict(module._parameters)
            return vars(module)

        for wrapper in wrappers:
            own, inner = attributes_of(wrapper), wrapper._modules[FSDP1_CHILD]
            own["forward"] = Converted(inner, conversion_of(wrapper))
            own.update({name: type(own[name])() for name in _STATE_HOOKS})
            for module in (inner, wrapper.module):  # which differ if activation checkpointing stands between
                attributes_of(module)["_parameters"].pop("_flat_param", None)
        for wrapper, given in parameters.items():
            flat = wrapper._handle.flat_param
            homes = {(info.module, info.param_name): new for info, new in zip(flat._param_infos, given, strict=True)}
            for tied in flat._shared_param_infos:
                homes[tied.module, tied.param_name] = homes[tied.prim_module, tied.prim_param_name]
            for (module, name), parameter in homes.items():
                own = attributes_of(module)
                own.pop(name, None)
                own["_parameters"][name] = parameter
        yield


def taken_off_if_whole(models: list[Module]) -> contextlib.AbstractContextManager[None]:
    """Take FSDP1 off these models if this rank holds all their parameters, as it does when it is the only one."""
    wrappers = wrappers_of(models)
    owners = with_parameters(wrappers)
    if any(owner._handle.uses_sharded_strategy or not is_supported(owner) for owner in owners):
        return contextlib.nullcontext()
    return taken_off(wrappers, {owner: gather(owner) for owner in owners})


def _restore(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(earlier)


def placeholders_of(wrapper: Any) -> list[Parameter]:
    """Return a parameter that takes no memory for each member."""
    flat = wrapper._handle.flat_param
    return [Parameter(torch.empty(shape, dtype=shard_of(flat).dtype, device="meta")) for shape in flat._shapes]
