"""Holds all that this package asks of CUDA itself. For a tensor on the CPU, each call is left out."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

Values = collections.defaultdict[str, list[float]]

_LEAST_BLOCK = 512
_NOT_ARRIVED = -1.7e308  # no norm is negative, and no loss or extreme is exactly this


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. What is queued becomes part of it, and waiting is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """Return an event that the device reaches once it has done all that has been queued."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def upload(numbers: list[int], device: torch.device) -> Tensor:
    """Send numbers to a device through pinned memory, as any other copy would wait for it."""
    table = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def device_count() -> int:
    """Count the GPUs, or return 0 if the program has not started CUDA."""
    return len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0


def is_in_use(index: int) -> bool:
    """Return whether this process has a context on a GPU. A call on any other would make one, and take its memory."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


@contextlib.contextmanager
def generator_of(index: int) -> Iterator[torch.Generator]:
    """Give a GPU's default generator, with that GPU as the current one: the generator's methods call it."""
    with torch.cuda.device(index):
        yield torch.cuda.default_generators[index]


def keep_for_ever(held: object) -> None:
    """Keep an object from being freed, even as Python exits.

    To free pinned memory records a CUDA event. In a forked child, or after a kernel has failed, that aborts.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


# The blocks that no download is using, by size and whether they are pinned, each with the event of its last copy.
_idle = collections.defaultdict[tuple[int, bool], collections.deque[tuple[Tensor, torch.cuda.Event | None]]](
    collections.deque
)


def _block(size: int, is_pinned: bool) -> Tensor:
    """Return host memory of this size that no copy is writing to. It is used again and again, and never freed."""
    with contextlib.suppress(IndexError):
        block, event = _idle[size, is_pinned].popleft()
        if event is None or event.query():
            return block
        _idle[size, is_pinned].append((block, event))
    with torch.inference_mode(False):
        keep_for_ever(block := torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned))
    return block


class Download:
    """Copies a tensor to pinned memory on the host, without waiting for it. The copy lasts as long as this object."""

    def __init__(self, tensor: Tensor, fill: float | None = None) -> None:
        size = 1 << max(tensor.nbytes - 1, _LEAST_BLOCK - 1).bit_length()
        self._arrival: torch.cuda.Event | None = None
        self._block, self._idle = _block(size, tensor.is_cuda), _idle[size, tensor.is_cuda]
        self.host = self._block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        if fill is not None:
            self.host.fill_(fill)
        self.host.copy_(tensor, non_blocking=True)
        self._arrival = record_event(tensor.device)

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._idle.append((self._block, self._arrival))

    @property
    def has_arrived(self) -> bool:
        """Return whether the copy is known to be complete."""
        return self._arrival is not None and self._arrival.query()

    def wait(self) -> Tensor:
        """Return the copy, waiting only for the work that was queued before it."""
        if self._arrival is not None:
            self._arrival.synchronize()
            self._arrival = None
        return self.host


class Reading:
    """Carries named rows of float64 values to the host. A row that was not given is read as empty."""

    def __init__(self, **rows: Tensor | None) -> None:
        given = {name: row for name, row in rows.items() if row is not None}
        self._lengths = {name: len(row) for name, row in given.items()}
        self._download: Download | None = None
        self._values = None if given else Values(list)
        if parts := list(given.values()):
            joined = torch.cat([row.to(parts[0].device) for row in parts]) if parts[1:] else parts[0]
            self._download = Download(joined, _NOT_ARRIVED)

    @property
    def has_arrived(self) -> bool:
        """Return whether `wait` would return at once."""
        return self._download is None or self._download.has_arrived

    def wait(self) -> Values:
        """Return the rows, waiting only for the work that was queued before them."""
        if self._download is not None:
            self._values = self._rows(self._download.wait().tolist())
            self._download = None
        assert self._values is not None
        return self._values

    def peek(self) -> Values | None:
        """Return the rows if they have arrived. It does not call CUDA, so it works after a kernel has failed."""
        if self._download is None:
            return self._values
        numbers = self._download.host.tolist()
        return None if _NOT_ARRIVED in numbers else self._rows(numbers)

    def _rows(self, numbers: list[float]) -> Values:
        rest = iter(numbers)
        return Values(list, {name: list(itertools.islice(rest, length)) for name, length in self._lengths.items()})
