"""Exposes the state of Python's and NumPy's global generators as regions of memory that the tape can copy at once."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_WORDS = 624
_PYTHON = struct.Struct(f"=i{_WORDS}I")
_NUMPY = struct.Struct(f"={_WORDS}Ii")
_GAUSS = struct.Struct("@id")
Region = tuple[int, int]


@dataclass
class HostState:
    """The states of both generators. None stands for one that is not known."""

    python: Any = None
    numpy: Any = None

    @classmethod
    def now(cls) -> HostState:
        """Read the present states."""
        numpy = sys.modules.get("numpy.random")
        return cls(random.getstate(), numpy and numpy.get_state(legacy=False))

    def restore(self) -> None:
        """Set the generators to these states."""
        if self.python:
            random.setstate(self.python)
        if self.numpy and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)


class HostGenerators:
    """Finds those regions. A layout is used only after it has been checked against a generator in a known state."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self._parts: list[tuple[str, int, Callable[[bytes], Any]]] = []
        self._owners: list[object] = []
        self._numpy_seen = False
        probe = random.Random(1)
        if _python_state(_read(_python_regions(probe))) == probe.getstate():
            self._add("python", _python_regions(random.random.__self__), _python_state)  # type: ignore[attr-defined]

    def refresh(self) -> bool:
        """Add NumPy's generator, once the program has imported it. Return whether `regions` changed."""
        numpy = None if self._numpy_seen else sys.modules.get("numpy.random")
        if numpy is None or not hasattr(numpy, "mtrand"):
            return False
        self._numpy_seen = True
        probe, shared = numpy.RandomState(1), numpy.mtrand._rand
        probe.standard_normal()
        expected = probe.get_state()
        body = ctypes.string_at(id(probe), type(probe).__basicsize__)
        gauss = body.find(struct.pack("d", expected[4])) - 8
        if gauss < 0 or type(shared._bit_generator) is not numpy.MT19937:
            return False

        def regions(generator: Any) -> list[Region]:
            return [(generator._bit_generator.ctypes.state_address, _NUMPY.size), (id(generator) + gauss, _GAUSS.size)]

        if _numpy_state(_read(regions(probe))) != ("MT19937", tuple(expected[1].tolist()), *expected[2:]):
            return False
        self._owners += [shared, shared._bit_generator]
        self._add("numpy", regions(shared), _numpy_state)
        return True

    def decode(self, copy: bytes) -> HostState:
        """Turn a copy of the regions back into states."""
        state = HostState()
        for name, size, parse in self._parts:
            if len(copy) >= size:
                setattr(state, name, parse(copy[:size]))
            copy = copy[size:]
        return state

    def _add(self, name: str, regions: list[Region], parse: Callable[[bytes], Any]) -> None:
        self.regions += regions
        self._parts.append((name, sum(size for _, size in regions), parse))


def _read(regions: list[Region]) -> bytes:
    return b"".join(ctypes.string_at(address, size) for address, size in regions)


def _python_regions(generator: object) -> list[Region]:
    fits = sys.implementation.name == "cpython" and type(generator).__basicsize__ >= object.__basicsize__ + _PYTHON.size
    return [(id(generator) + object.__basicsize__, _PYTHON.size)] if fits else []


def _python_state(copy: bytes) -> Any:
    if not copy:
        return None
    index, *words = _PYTHON.unpack(copy)
    return (random.Random.VERSION, (*words, index), None)


def _numpy_state(copy: bytes) -> Any:
    *words, position = _NUMPY.unpack(copy[: _NUMPY.size])
    return ("MT19937", tuple(words), position, *_GAUSS.unpack(copy[_NUMPY.size :]))
