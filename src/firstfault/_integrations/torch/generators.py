"""Lists the random generators whose state the tape keeps for a replay, and turns its copies back into states."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from firstfault._diagnosis.randomness import HostGenerators, HostState, Region
from firstfault._numeric.device import cuda

# A CPU generator has its seed and its position, the words of a Mersenne Twister, and its cached normal samples.
_BEFORE_WORDS, _WORDS, _AFTER_WORDS = 20, 624 * 4, 28
_SIZE = _BEFORE_WORDS + _WORDS + _AFTER_WORDS


class Generators:
    """Knows Python's, NumPy's and PyTorch's default generators. The tape copies `regions`, and asks the `others`."""

    def __init__(self) -> None:
        self._host = HostGenerators()
        self._offset = _offset_of_state()
        self.others: list[torch.Generator | _OfDevice] = [] if self._offset else [torch.default_generator]
        self._has_cuda = False

    @property
    def regions(self) -> list[Region]:
        """Return the addresses and sizes of the states that can be copied as memory."""
        own = [(_address(torch.default_generator) + self._offset, _SIZE)] if self._offset else []
        return [*own, *self._host.regions]

    def refresh(self) -> bool:
        """Add the generators that have come into being since the last look. Return whether `regions` changed."""
        if not self._has_cuda and (count := cuda.device_count()):
            self._has_cuda = True
            self.others += map(_OfDevice, range(count))
        return self._host.refresh()

    def decode(self, others: list[Tensor | None], regions: bytes) -> tuple[list[Tensor | None], HostState]:
        """Return the states of PyTorch's generators, the CPU's first, and those of Python and NumPy."""
        if not self._offset:
            return others, self._host.decode(regions)
        return [_state_from(regions[:_SIZE], self._offset), *others], self._host.decode(regions[_SIZE:])


class _OfDevice:
    """Stands for one GPU's default generator."""

    def __init__(self, index: int) -> None:
        self._index = index

    def get_state(self) -> Tensor | None:
        """Return its state, or None if the program has not used this GPU."""
        if not cuda.is_in_use(self._index):
            return None
        with cuda.generator_of(self._index) as generator:
            return generator.get_state()


def default_states() -> list[Tensor | None]:
    """Return the states of PyTorch's default generators: the CPU's, and then each GPU's."""
    return [
        torch.default_generator.get_state(),
        *(_OfDevice(index).get_state() for index in range(cuda.device_count())),
    ]


def load_states(states: Sequence[Tensor | None]) -> None:
    """Set the default generators to such states. The first GPU stands in for one that this machine lacks."""
    if states and states[0] is not None:
        torch.default_generator.set_state(states[0])
    for index, state in enumerate(states[1:] if (count := cuda.device_count()) else ()):
        if state is not None:
            with cuda.generator_of(index if index < count else 0) as generator:
                # Its `set_state` would make cuDNN seed its RNN dropout again, and so change the program's later steps.
                (own := generator.clone_state()).set_state(state)
                generator.graphsafe_set_state(own)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Give the default generators back their present states when the block ends."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        for index in filter(cuda.is_in_use, range(cuda.device_count())):
            with cuda.generator_of(index) as generator:  # a CUDA graph refers to the very object that holds the state
                undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                generator.graphsafe_set_state(generator.clone_state())
        yield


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
