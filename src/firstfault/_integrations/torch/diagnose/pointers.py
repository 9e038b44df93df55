"""Finds the kernel behind a bad value that no PyTorch kernel wrote, and the tensors that it may have read.

Triton kernels, C extensions and ctypes write through pointers. All that shows of one is that memory is allocated or
that addresses are asked for, and that the memory holds other values when it is next read.
"""

from __future__ import annotations

import collections
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from firstfault._base import PACKAGE_FOLDER, source
from firstfault._integrations.torch import compat, tensors
from firstfault._native import Stats

if TYPE_CHECKING:
    from firstfault._integrations.torch.diagnose.recorder import Op

EXPOSING = ("data_ptr", "numpy", "array", "dlpack")  # by the names of `traits.op_name`
_MOST_EXPOSED = 8
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Read:
    """A bad tensor that such a kernel may have read."""

    tensor: Tensor
    op: Op
    argument: str


@dataclass
class Writer:
    """The operation at which such a kernel got access to one storage."""

    op: Op
    function: str
    storage: StorageWeakRef  # keeps its address from being reused
    reads: list[Read] = field(default_factory=list)
    garbage: tuple[int, ...] | None = None  # how it looked when it was allocated, if that was not finite
    is_new: bool = True  # no PyTorch kernel has written it, and none has read what was written through a pointer


class PointerKernels:
    """Tracks the storages that such kernels may write, and the bad tensors that they may read."""

    def __init__(self) -> None:
        self.writers: dict[int, Writer] = {}  # by the address of the storage
        self.exposed: collections.deque[Read] = collections.deque(maxlen=_MOST_EXPOSED)

    def allocated(self, op: Op, tensor: Tensor, stats: Stats | None) -> list[Read]:
        """Note new memory. Return the bad tensors of the function that allocated it."""
        if not _is_plain(tensor) or (frame := next(_program_frames(), None)) is None:
            return []
        named = [(name, value) for name, value in frame.f_locals.items() if issubclass(type(value), Tensor)]
        reads = [Read(value, op, name) for name, value in named if _is_plain(value) and self._is_bad(value)]
        self.note(op, tensor, reads).garbage = None if stats is None else _signature_of(stats)
        return reads

    def exposing(self, op: Op, tensor: Tensor) -> list[Read]:
        """Note that the program has asked for a tensor's memory. Return it if the kernel may read a bad value there."""
        if not _is_plain(tensor):
            return []
        reads = [Read(tensor, op, "self")] if self._is_bad(tensor) else []
        self.exposed += reads
        earlier = self.writers.get(tensors.address(tensor))
        if earlier is None or not reads:
            self.note(op, tensor, earlier.reads if earlier else []).is_new = earlier is not None and earlier.is_new
        return reads

    def note(self, op: Op, tensor: Tensor, reads: list[Read]) -> Writer:
        """Record that a kernel may write this tensor from this operation on."""
        writer = Writer(op, _function_name(), StorageWeakRef(tensor.untyped_storage()), reads)
        self.writers[tensors.address(tensor)] = writer
        return writer

    def is_overwritten(self, tensor: Tensor, stats: Stats) -> bool:
        """Tell whether this whole allocation no longer looks as it did, although no PyTorch kernel has written it."""
        writer = self.writers.get(tensors.address(tensor))
        if writer is None or not writer.is_new or writer.garbage is None:
            return False
        return writer.garbage[0] == stats.count and writer.garbage != _signature_of(stats)

    def reads_of(self, writer: Writer, output: Tensor) -> list[Read]:
        """Return the bad tensors that the kernel may have read to make `output`."""
        exposed = [read for read in self.exposed if abs(read.op.key[0] - writer.op.key[0]) <= _MOST_EXPOSED]
        return [read for read in (*writer.reads, *exposed) if tensors.address(read.tensor) != tensors.address(output)]

    def _is_bad(self, tensor: Tensor) -> bool:
        if (stats := tensors.stats_if_bad(tensor)) is None:
            return False
        writer = self.writers.get(tensors.address(tensor))
        is_unfilled = writer is not None and writer.is_new and writer.garbage is not None
        return not is_unfilled or self.is_overwritten(tensor, stats)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and tensor.is_floating_point()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not (tensor.is_nested or tensor.is_meta or compat.is_functorch_wrapped(tensor))
    )


def _signature_of(stats: Stats) -> tuple[int, ...]:
    return stats.count, stats.nan, stats.inf, stats.first_bad or 0


def _program_frames() -> Iterator[FrameType]:
    """Yield the frames that are neither PyTorch's nor ours, from the innermost to the start of the replay."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        if path.startswith(PACKAGE_FOLDER) and frame.f_code.co_name == "invoke":
            return
        if not path.startswith((_TORCH, PACKAGE_FOLDER)):
            yield frame


def _function_name() -> str:
    """Return the name of the custom autograd function that is running, or else of the program's innermost function."""
    frames = list(_program_frames())
    for frame in frames:
        first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        if (custom := getattr(type(first), "_forward_cls", None)) is not None:
            return str(custom.__name__)
    own = [frame for frame in frames if source.is_users(frame.f_code.co_filename)] or frames
    return own[0].f_code.co_name if own else ""
