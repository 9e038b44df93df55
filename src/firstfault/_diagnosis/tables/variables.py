"""Lists the data and the indices that the program's variables hold, with the names and the frames that hold them."""

from __future__ import annotations

import collections
import functools
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from firstfault import _native
from firstfault._base import debug, source
from firstfault._diagnosis.handwritten.statements import attributes_of, locals_of, variable
from firstfault._diagnosis.tables import readers
from firstfault._diagnosis.tables.readers import Reader

_MOST_OBJECTS, _DEEPEST, _MOST_ITEMS, _MOST_OBJECT_ITEMS = 50_000, 6, 32, 2000
_NOT_DATA = ("firstfault", "torch.optim", "logging", "threading", "_pytest", "pluggy", "IPython", "matplotlib")


@dataclass(frozen=True)
class Variable:
    """A name in a frame. `callers` are the user's frames outside it, or None for a generator that is suspended."""

    name: str
    frame: FrameType
    callers: tuple[FrameType, ...] | None = ()
    is_global: bool = False  # of the frame's module, whose own frame has ended or is not on this stack

    @property
    def is_parameter(self) -> bool:
        """Whether its function was given it."""
        code = self.frame.f_code
        return not self.is_global and self.name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


@dataclass(eq=False)
class Data:
    """An array, a tensor, a pandas table or a list, with each way to it: a variable, and an expression."""

    value: Any
    length: int
    ways: list[tuple[Variable, str]] = field(default_factory=list)

    @functools.cached_property
    def readers(self) -> list[Reader]:
        """The readers of its numeric fields."""
        with debug.tolerate():  # it may be sparse, donated, or a placeholder in a graph
            return readers.readers_of(self.value)
        return []


@dataclass
class Variables:
    """Holds what the program's variables lead to, nearest first."""

    data: list[Data] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)  # any of which may be where the batch begins

    @classmethod
    def of_program(cls) -> Variables:
        """Walk from the variables of every thread, traceback and generator. None of the program's code is run."""
        found, integers, seen = dict[int, Data](), list[int](), set[tuple[int, int]]()
        waiting = collections.deque((root, root.name, value, 0) for root, value in _roots())
        while waiting and len(seen) < _MOST_OBJECTS:
            root, path, value, depth = waiting.popleft()
            if issubclass(type(value), int) or readers.is_a(value, "numpy", "integer"):
                integers += [int(value)] * (depth < 2)
            elif type(value) is slice:
                integers += [value.start] * (type(value.start) is int)
            elif (id(value), id(root)) not in seen and not _is_opaque(value):
                seen.add((id(value), id(root)))
                with debug.tolerate():  # another thread may be changing it
                    if length := _length_of(value):
                        found.setdefault(id(value), Data(value, length)).ways.append((root, path))
                    parts = _parts_of(value, path) if depth < _DEEPEST else ()
                    waiting.extend([(root, name, part, depth + 1) for name, part in parts])
        return cls(list(found.values()), list(dict.fromkeys(integers)))


def stacks() -> list[list[FrameType]]:
    """Return the stack of each thread, and of each exception that is being handled, outermost frame first."""
    stacks = [[frame for frame, _ in traceback.walk_stack(top)][::-1] for top in sys._current_frames().values()]
    handled: Any = sys._current_exceptions().values()  # exceptions from Python 3.12 on, and tuples before
    entries = [error[2] if type(error) is tuple else error.__traceback__ for error in handled if error is not None]
    if not any(_is_users(frame) for stack in stacks for frame in stack):  # an exception has ended the program
        entries.append(getattr(sys, "last_traceback", None))
    for entry in filter(None, entries):
        outside = [frame for frame, _ in traceback.walk_stack(entry.tb_frame)][:0:-1]
        stacks.append([*outside, *(frame for frame, _ in traceback.walk_tb(entry))])
    return stacks


def _roots() -> list[tuple[Variable, Any]]:
    frames: dict[FrameType, tuple[FrameType, ...] | None] = {}
    for stack in stacks():
        callers: tuple[FrameType, ...] = ()
        for frame in stack:
            # A library that the program has called may hold the data, as a trainer holds its replay buffer.
            if _is_users(frame) or (callers and not source.is_internal(frame.f_code.co_filename)):
                frames.setdefault(frame, callers)
            callers += (frame,) * _is_users(frame)
    for generator in _native.find_instances(GeneratorType):
        if source.is_users(generator.gi_code.co_filename) and generator.gi_frame is not None:
            frames.setdefault(generator.gi_frame, None)
    roots, modules = [], set()
    for frame in sorted(frames, key=lambda frame: (frame.f_code.co_name != "<module>", not _is_users(frame))):
        roots += [(Variable(name, frame, frames[frame]), variable(frame, name)) for name in locals_of(frame.f_code)]
        if _is_users(frame) and id(frame.f_globals) not in modules:
            modules.add(id(frame.f_globals))
            is_global = frame.f_code.co_name != "<module>"
            named = [(name, value) for name, value in list(frame.f_globals.items()) if not name.startswith("__")]
            roots += [(Variable(name, frame, frames[frame], is_global), value) for name, value in named]
    return roots


def _is_users(frame: FrameType) -> bool:
    return source.is_users(frame.f_code.co_filename)


def _is_opaque(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, type | ModuleType | str | bytes | float) or str(kind.__module__).startswith(_NOT_DATA):
        return True
    return value is None or readers.is_a(value, "torch.nn", "Parameter")


def _length_of(value: Any) -> int:
    if readers.is_array(value):
        return 0 if getattr(value, "grad_fn", None) is not None or not len(value.shape) else int(value.shape[0])
    return len(value) if readers.is_list(value) or readers.is_pandas(value) or readers.is_arrow(value) else 0


def _parts_of(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds, each with the expression that gives it."""
    if readers.is_array(value):
        link = "_base" if readers.is_a(value, "torch", "Tensor") else "base"
        base: Any = getattr(value, link, None)
        if readers.is_array(base) and base.shape[1:] == value.shape[1:]:
            yield f"{path}.{link}", base
    elif issubclass(type(value), dict):
        is_members = path.endswith(("._modules", "._buffers"))
        for key, part in list(dict.items(value))[: _MOST_OBJECT_ITEMS if len(value) <= _MOST_OBJECT_ITEMS else 1]:
            if type(key) in (str, int):
                yield f"{path.rpartition('.')[0]}.{key}" if is_members else f"{path}[{key!r}]", part
    elif readers.is_list(value):
        # A long list of small things is a dataset, and its items are samples.
        is_open = len(value) <= _MOST_ITEMS or (len(value) <= _MOST_OBJECT_ITEMS and not _is_small(value[0]))
        names = getattr(type(value), "_fields", None)
        for at, part in enumerate(list(value) if is_open else [value[0]]):
            if not issubclass(type(part), int | float):
                yield f"{path}.{names[at]}" if names else f"{path}[{at}]", part
    elif type(value) is FunctionType:
        cells = value.__closure__ if source.is_users(value.__code__.co_filename) else None
        yield from zip(value.__code__.co_freevars, (cell.cell_contents for cell in cells or ()), strict=False)
    elif not readers.is_pandas(value) and not readers.is_arrow(value):
        yield from ((f"{path}.{name}", part) for name, part in list(attributes_of(value).items()))


def _is_small(item: Any) -> bool:
    """Return whether an item looks like one sample, and not like a client or a shard with data of its own."""
    parts = item.values() if type(item) is dict else item if type(item) in (tuple, list) else [item]
    own = [inner for part in list(parts)[:_MOST_ITEMS] for inner in (part, *attributes_of(part).values())]
    return not any(readers.is_pandas(part) or (readers.is_array(part) and len(part.shape) > 1) for part in own)
