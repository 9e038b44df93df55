"""Lists the random generators whose state the tape keeps for a replay, and turns its copies back into states."""

from __future__ import annotations

import ctypes
import struct

import torch
from torch import Tensor

from firstfault._diagnosis.randomness import HostGenerators, HostState, Region

# A CPU generator has its seed and its position, the words of a Mersenne Twister, and its cached normal samples.
_BEFORE_WORDS, _WORDS, _AFTER_WORDS = 20, 624 * 4, 28
_SIZE = _BEFORE_WORDS + _WORDS + _AFTER_WORDS


class Generators:
    """Knows Python's, NumPy's and PyTorch's default generators. The tape copies `regions`, and asks the `others`."""

    def __init__(self) -> None:
        self._host = HostGenerators()
        self._offset = _offset_of_state()
        self.others: list[torch.Generator] = [] if self._offset else [torch.default_generator]
        self._has_cuda = False

    @property
    def regions(self) -> list[Region]:
        """Return the addresses and sizes of the states that can be copied as memory."""
        own = [(_address(torch.default_generator) + self._offset, _SIZE)] if self._offset else []
        return [*own, *self._host.regions]

    def refresh(self) -> bool:
        """Add the generators that have come into being since the last look. Return whether `regions` changed."""
        if not self._has_cuda and torch.cuda.is_initialized():
            self._has_cuda = True
            self.others.append(torch.cuda.default_generators[torch.cuda.current_device()])
        return self._host.refresh()

    def decode(self, others: list[Tensor | None], regions: bytes) -> tuple[list[Tensor | None], HostState]:
        """Return the states of PyTorch's generators, the CPU's first, and those of Python and NumPy."""
        if not self._offset:
            return others, self._host.decode(regions)
        return [_state_from(regions[:_SIZE], self._offset), *others], self._host.decode(regions[_SIZE:])


def _address(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined]


def _state_from(memory: bytes, offset: int) -> Tensor:
    generator = torch.Generator()
    ctypes.memmove(_address(generator) + offset, memory, _SIZE)
    return generator.get_state()


def _offset_of_state() -> int:
    """Return where a CPU generator keeps its state, or 0 unless that is laid out as expected."""
    seed = 0x5EED1234
    probe = torch.Generator().manual_seed(seed)
    words = struct.pack("=II", seed, (1812433253 * (seed ^ (seed >> 30)) + 1) % 2**32)
    memory = ctypes.string_at(_address(probe), 256)
    offset = memory.find(words) - _BEFORE_WORDS
    return offset if offset > 0 and memory.startswith(struct.pack("=Q", seed), offset) else 0
