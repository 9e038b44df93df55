"""Holds all that this package asks of CUDA itself. For a tensor on the CPU, each call is left out."""

from __future__ import annotations

import collections
import itertools
import os

import torch
from torch import Tensor

Values = collections.defaultdict[str, list[float]]


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. What is queued becomes part of it, and waiting is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def spare_bytes(device: torch.device) -> int:
    """Return the memory that would still be free at the program's highest use so far."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def upload(numbers: list[int], device: torch.device) -> Tensor:
    """Send numbers to a device through pinned memory, as any other copy would wait for it."""
    table = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


class Reading:
    """Carries named rows of float64 values to the host."""

    def __init__(self, **rows: Tensor | None) -> None:
        given = {name: row for name, row in rows.items() if row is not None}
        device = next(iter(given.values())).device
        joined = torch.cat([row.to(device) for row in given.values()])
        self._lengths = {name: len(row) for name, row in given.items()}
        self._host = torch.empty(len(joined), dtype=joined.dtype, device="cpu", pin_memory=joined.is_cuda)
        self._host.copy_(joined, non_blocking=True)
        self._arrival = torch.cuda.current_stream(device).record_event() if joined.is_cuda else None

    def wait(self) -> Values:
        """Return the rows, waiting only for the work that was queued before them. A row that was not given is empty."""
        if self._arrival is not None:
            self._arrival.synchronize()
        values = iter(self._host.tolist())
        rows = {name: list(itertools.islice(values, length)) for name, length in self._lengths.items()}
        return collections.defaultdict(list, rows)
