"""Stores dense tensors in a safetensors file. Those that overlap share a block, and a view brings only its own part.

Large weights that the file of the last good weights has already are not written again: the capsule links to that file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor

from firstfault._base import debug
from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.arrays import block_name
from firstfault._diagnosis.capsule.blocks import DTYPES, Block, write_blocks
from firstfault._integrations.torch import tensors

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checkpoint import LastGood

_WIDEST = 16  # bytes in a value
_PIECE_BYTES = 4 << 20
# A link brings the whole file to wherever the capsule is copied. It must save this much, and this share of the file.
_LEAST_LINKED_BYTES, _LEAST_LINKED_SHARE = 4 << 20, 0.2


@dataclass
class _Range:
    """A range of one storage, and the tensors that lie in it."""

    start: int  # in bytes of the storage
    end: int
    members: dict[int, Tensor] = field(default_factory=dict)


class Layout:
    """Writes tensors to a file. Its `size` is known before any value is copied."""

    def __init__(self, dense: Sequence[Tensor], last_good: LastGood | None = None) -> None:
        self._dense, self._last_good = dense, last_good
        self._blocks: list[_Range] = []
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
        stored: dict[str, Block] = {}
        views = self._linked(path.with_name(store.WEIGHTS))

        def add(number: int, block: Block) -> str:
            stored[name := block_name(number, names, stored)] = block
            return name

        for number in (number for number in self._alone if number not in views):
            tensor = self._dense[number]
            dtype, pieces = tensors.dtype_name(tensor), _values(tensor)
            block = Block(dtype, tensor.shape, pieces) if dtype in DTYPES else Block("uint8", [tensor.nbytes], pieces)
            views[number] = _view(add(number, block), tensor, torch.empty(tensor.shape, device="meta").stride(), 0)
        for part in (part for part in self._blocks if views.keys().isdisjoint(part.members)):
            number, first = next(iter(part.members.items()))
            has_one_dtype = len({member.dtype for member in part.members.values()}) == 1
            start = part.start if has_one_dtype else part.start - part.start % _WIDEST
            dtype = tensors.dtype_name(first) if has_one_dtype and tensors.dtype_name(first) in DTYPES else "uint8"
            name = add(number, Block(dtype, [(part.end - start) // DTYPES[dtype][1]], _pieces(first, start, part.end)))
            for number, view in part.members.items():
                views[number] = _view(name, view, view.stride(), (_span(view)[0] - start) // view.element_size())
        write_blocks(path, stored)
        return [views[number] for number in range(len(views))]

    def _linked(self, link: Path) -> dict[int, dict[str, Any]]:
        """Return the views of the tensors that are in the last good weights, or remove the link if it does not pay."""
        if self._last_good is None or not link.exists():
            return {}
        views, size = {}, 0
        for number, tensor in enumerate(self._dense):
            if tensor.numel() and (key := self._last_good.key_of(tensor)):
                views[number] = _view(list(key), tensor, tensor.stride(), int(tensor.storage_offset()))
                size += tensor.nbytes
        if size >= max(_LEAST_LINKED_BYTES, _LEAST_LINKED_SHARE * link.stat().st_size):
            with debug.tolerate():  # an optimizer's state may hold the program's own classes
                _load(link)
                return views
        link.unlink()
        return {}


class Arrays:
    """Reads the files that a `Layout` wrote."""

    def __init__(self, path: Path, views: list[dict[str, Any]]) -> None:
        self._file: Any = safe_open(str(path), "pt")
        self._views = views
        self._blocks: dict[str, Tensor] = {}
        is_linked = any(isinstance(view["block"], list) for view in views)
        self._last_good = _load(path.with_name(store.WEIGHTS)) if is_linked else {}

    def get(self, number: int) -> Tensor:
        """Return the tensor at this position. It shares memory with those that it overlapped."""
        view = self._views[number]
        device, name = available(view["device"]), view["block"]
        if (key := str(name)) not in self._blocks:
            is_own = isinstance(name, str)
            block = self._file.get_tensor(name) if is_own else _bytes_of(self._last_good[name[0]][name[1]])
            self._blocks[key] = block.to(device, copy=True)
        tensor = torch.empty(0, dtype=getattr(torch, view["dtype"]), device=device)
        return tensor.set_(self._blocks[key].untyped_storage(), view["offset"], view["shape"], view["strides"])


def available(name: str) -> torch.device:
    """Return this device, or the nearest that this machine has."""
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return device
    backend = getattr(torch, device.type, None)
    if backend is None or not backend.is_available():
        return torch.device("cpu")
    return device if (device.index or 0) < backend.device_count() else torch.device(device.type, 0)


def _overlapping(members: dict[int, Tensor]) -> list[_Range]:
    blocks: list[_Range] = []
    for number in sorted(members, key=lambda number: _span(members[number])):
        start, end = _span(members[number])
        if not blocks or start >= blocks[-1].end:
            blocks.append(_Range(start, end))
        blocks[-1].end = max(blocks[-1].end, end)
        blocks[-1].members[number] = members[number]
    return blocks


def _span(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _values(tensor: Tensor) -> Iterator[Any]:
    if tensor.numel():
        tensor = tensor.contiguous()
        yield from _pieces(tensor, *_span(tensor))


def _pieces(tensor: Tensor, start: int, end: int) -> Iterator[Any]:
    """Yield a range of a tensor's storage. It is copied, as a storage that NumPy has seen can never be resized."""
    piece = torch.empty(min(end - start, _PIECE_BYTES), dtype=torch.uint8, device="cpu")
    for part in _bytes_of(tensor)[start:end].split(_PIECE_BYTES):
        yield piece[: len(part)].copy_(part).numpy()


def _load(last_good: Path) -> Any:
    return torch.load(str(last_good), "cpu", weights_only=True, mmap=True)


def _view(block: str | list[str], tensor: Tensor, strides: Sequence[int], offset: int) -> dict[str, Any]:
    return {
        "block": block,
        "dtype": tensors.dtype_name(tensor),
        "shape": list(tensor.shape),
        "strides": list(strides),
        "offset": offset,
        "device": str(tensor.device),
    }
