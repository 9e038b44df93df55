"""Works out which part of each of a model's tensors this rank holds, with no collective."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._integrations.torch import compat
from firstfault._integrations.torch.distributed import flat
from firstfault._integrations.torch.wrappers import plain_name, unwrap

FORMAT = 1


@dataclass
class Part:
    """The values that one rank holds of a tensor.

    With `strides` they are a run of the tensor's memory, as under FSDP1, and otherwise a block of the tensor.
    """

    values: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    is_first: bool = True  # no lower rank holds the same values
    cut: slice | None = None  # where they are in the optimizer's parameter, if that holds others too

    @classmethod
    def of(cls, tensor: Any) -> Part:
        """Return this rank's shard of a DTensor, or all of any other tensor."""
        if not hasattr(tensor, "device_mesh"):
            return cls(tensor.detach(), tuple(tensor.shape), (0,) * tensor.ndim)
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        is_first = not any(place.is_replicate() and index for place, index in places)
        return cls(local(tensor), tuple(tensor.shape), compat.shard_offsets(tensor), is_first=is_first)

    def within(self, whole: Tensor) -> Tensor:
        """Return the view of its place in the whole tensor, which must have its `strides`."""
        view = whole if self.strides is None else whole.as_strided((whole.numel(),), (1,))
        return view[tuple(slice(start, end) for start, end in self._spans())]

    def may_overlap(self, other: Part) -> bool:
        """Return False if two parts of one tensor are sure to have no value in common."""
        if self.strides != other.strides:
            return True
        return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(self._spans(), other._spans(), strict=True))

    def of_state(self, state: Tensor) -> Tensor:
        """Return the same part of a tensor that an optimizer keeps for the parameter."""
        return local(state) if self.cut is None else state.detach()[self.cut]

    def encode(self, values: Tensor) -> dict[str, Any]:
        """Return a file's entry for these values in this part's place."""
        return {"values": values, "shape": self.shape, "offsets": self.offsets, "strides": self.strides}

    def _spans(self) -> list[tuple[int, int]]:
        return [(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True)]


def local(tensor: Tensor) -> Tensor:
    """Return the values of a tensor that are in this process."""
    return getattr(tensor, "_local_tensor", tensor).detach()


class Layout:
    """Lists a model's state, under the keys that it has without any wrapper."""

    def __init__(self, model: Module) -> None:
        self.model, self.wrappers = unwrap(model), flat.wrappers_of([model])
        if not all(map(flat.is_supported, self.wrappers)):
            raise ValueError("FSDP1 around tensor parallelism is not supported")
        self._placeholders = {wrapper: flat.placeholders_of(wrapper) for wrapper in flat.with_parameters(self.wrappers)}
        with self.without_fsdp1():
            self.state = self.model.state_dict(keep_vars=True)  # its keys still name the wrappers
        self.shards: dict[str, Part] = {}
        self.others: dict[str, Any] = {}  # what each rank has all of
        self.parameters: dict[int, dict[str, Part]] = {}  # what each tensor that an optimizer may have holds, by id
        members = {id(placeholder): (owner, part) for placeholder, owner, part in self._members()}
        seen: set[int] = set()
        for name, value in self.state.items():
            key, (owner, part) = plain_name(name), members.get(id(value), (value, None))
            if part is not None or hasattr(value, "device_mesh"):
                self.shards[key] = part or Part.of(value)
            else:
                self.others[key] = value
            if isinstance(value, Tensor) and id(value) not in seen:  # a tied weight goes by its first key
                seen.add(id(value))
                self.parameters.setdefault(id(owner), {})[key] = self.shards.get(key) or Part.of(value)

    def without_fsdp1(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model's state can be read and loaded, except for FSDP1's parameters."""
        return flat.taken_off(self.wrappers, self._placeholders)

    def _members(self) -> Iterator[tuple[Tensor, Tensor, Part]]:
        """Yield the placeholder of each of FSDP1's parameters, the optimizer's tensor for it, and its part."""
        for wrapper, placeholders in self._placeholders.items():
            row, is_first = wrapper._handle.flat_param, flat.is_first_replica(wrapper)
            shard = flat.shard_of(row)
            for index, member in enumerate(flat.members_of(row)):
                part = Part(shard[member.cut], member.shape, (member.start,), member.strides, is_first)
                if row._params is None:
                    part.cut = member.cut
                elif not wrapper._handle.uses_sharded_strategy:  # the parameter then has its own shape
                    part = Part(member.view(shard), member.shape, (0,) * len(member.shape), is_first=is_first)
                yield placeholders[index], row if row._params is None else row._params[index], part


def parameters_in(optimizer: Optimizer, layouts: dict[str, Layout]) -> Iterator[tuple[Tensor, dict[str, Part]]]:
    """Yield each of an optimizer's parameters with its parts, by "model.key". One of no model goes by "#number"."""
    others = 0
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        for name, layout in layouts.items():
            if (parts := layout.parameters.get(id(parameter))) is not None:
                yield parameter, {f"{name}.{key}": part for key, part in parts.items()}
                break
        else:
            yield parameter, {f"#{others}": Part.of(parameter)}
            others += 1
