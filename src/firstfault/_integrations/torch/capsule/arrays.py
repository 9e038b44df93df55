"""Stores dense tensors in a safetensors file. Those that overlap share a block, and a view brings only its own part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from firstfault._diagnosis.capsule.arrays import PORTABLE, block_name
from firstfault._integrations.torch import tensors

_PORTABLE = (*PORTABLE, "bfloat16")
_WIDEST = 16  # bytes in a value


@dataclass
class _Block:
    """A range of one storage, and the tensors that lie in it."""

    start: int  # in bytes of the storage
    end: int
    members: dict[int, Tensor] = field(default_factory=dict)


class Layout:
    """Writes tensors to a file. Its `size` is known before any value is copied."""

    def __init__(self, dense: Sequence[Tensor]) -> None:
        self._dense = dense
        self._blocks: list[_Block] = []
        self._alone: list[int] = []
        storages: dict[int, list[int]] = {}
        for number, tensor in enumerate(dense):
            (storages.setdefault(tensors.address(tensor), []) if tensor.numel() else self._alone).append(number)
        for numbers in storages.values():
            for block in _overlapping({number: dense[number] for number in numbers}):
                first, *others = block.members.values()
                used = sum(member.nbytes for member in block.members.values())
                if (first.is_contiguous() and not others) or block.end - block.start > used * (2 if others else 1):
                    self._alone += block.members
                else:
                    self._blocks.append(block)
        self.size = sum(dense[number].nbytes for number in self._alone) + sum(b.end - b.start for b in self._blocks)

    def write(self, path: Path, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """Write the file, and return how to make each tensor from it. `names` are by position."""
        stored: dict[str, Tensor] = {}
        views: dict[int, dict[str, Any]] = {}

        def add(number: int, values: Tensor) -> str:
            stored[name := block_name(number, names, stored)] = values
            return name

        for number in self._alone:
            tensor = self._dense[number]
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            portable = tensors.dtype_name(tensor) in _PORTABLE
            name = add(number, values if portable else _bytes_of(values))
            views[number] = _view(name, tensor, values.stride(), 0)
        for block in self._blocks:
            number, first = next(iter(block.members.items()))
            has_one_dtype = len({member.dtype for member in block.members.values()}) == 1
            start = block.start if has_one_dtype else block.start - block.start % _WIDEST
            values = _bytes_of(first)[start : block.end].to("cpu", copy=True)
            typed = has_one_dtype and tensors.dtype_name(first) in _PORTABLE
            name = add(number, values.view(first.dtype) if typed else values)
            for number, view in block.members.items():
                views[number] = _view(name, view, view.stride(), (_span(view)[0] - start) // view.element_size())
        save_file(stored, str(path))
        return [views[number] for number in range(len(views))]


class Arrays:
    """Reads the file that a `Layout` wrote."""

    def __init__(self, path: Path, views: list[dict[str, Any]]) -> None:
        self._file: Any = safe_open(str(path), "pt")
        self._views = views
        self._blocks: dict[str, Tensor] = {}

    def get(self, number: int) -> Tensor:
        """Return the tensor at this position. It shares memory with those that it overlapped."""
        view = self._views[number]
        device = available(view["device"])
        if view["block"] not in self._blocks:
            self._blocks[view["block"]] = self._file.get_tensor(view["block"]).to(device, copy=True)
        storage = self._blocks[view["block"]].untyped_storage()
        tensor = torch.empty(0, dtype=getattr(torch, view["dtype"]), device=device)
        return tensor.set_(storage, view["offset"], view["shape"], view["strides"])


def available(name: str) -> torch.device:
    """Return this device, or the nearest that this machine has."""
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return device
    backend = getattr(torch, device.type, None)
    if backend is None or not backend.is_available():
        return torch.device("cpu")
    return device if (device.index or 0) < backend.device_count() else torch.device(device.type, 0)


def _overlapping(members: dict[int, Tensor]) -> list[_Block]:
    blocks: list[_Block] = []
    for number in sorted(members, key=lambda number: _span(members[number])):
        start, end = _span(members[number])
        if not blocks or start >= blocks[-1].end:
            blocks.append(_Block(start, end))
        blocks[-1].end = max(blocks[-1].end, end)
        blocks[-1].members[number] = members[number]
    return blocks


def _span(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _view(block: str, tensor: Tensor, strides: Sequence[int], offset: int) -> dict[str, Any]:
    return {
        "block": block,
        "dtype": tensors.dtype_name(tensor),
        "shape": list(tensor.shape),
        "strides": list(strides),
        "offset": offset,
        "device": str(tensor.device),
    }
