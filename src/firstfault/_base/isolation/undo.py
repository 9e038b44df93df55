"""Puts back the Python objects that a replay has changed in the program's own process."""

import array
import collections
import contextlib
import functools
import gc
import operator
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

from firstfault._base import debug
from firstfault._base.isolation.lines import MISSING, attribute_of, own_attributes

MOST_ARRAY_BYTES = 16 << 20
_CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)


class UndoLog:
    """Keeps each value as it was when the replay first came to it."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, Callable[[], object]] = {}  # each holds its object, so that no id is reused
        self.new: dict[int, Any] = {}  # by id, the objects that the replay has made, which are left as they are
        self._only_read: set[int] = set()  # containers that no line has been seen to change
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}

    def undo(self) -> None:
        """Restore everything, and start afresh."""
        if threading.active_count() > 2:  # then a change in those may be another thread's, and must stay
            for key in self._only_read:
                self._steps.pop(key, None)
        self._only_read.clear()
        self.new.clear()
        while self._steps:
            with debug.tolerate():
                self._steps.popitem()[1]()

    def keep_generator(self, value: Any) -> None:
        """Keep the state of `value` if it is a random generator of Python's, NumPy's or PyTorch's."""
        kind = type(value)
        if id(value) in self._steps or issubclass(kind, random.SystemRandom):
            return
        if issubclass(kind, random.Random):
            self._steps[id(value)] = functools.partial(value.setstate, value.getstate())
        elif _is(kind, "torch", "Generator") or _is(kind, "numpy.random", "RandomState"):
            self._steps[id(value)] = functools.partial(value.set_state, value.get_state())
        elif _is(kind, "numpy.random", "Generator"):
            self.keep_generator(value.bit_generator)
        elif _is(kind, "numpy.random", "BitGenerator"):
            self._steps[id(value)] = functools.partial(setattr, value, "state", value.state)

    def keep_contents(self, value: Any) -> None:
        """Keep what `value` holds if it is a container or a small array."""
        kind = type(value)
        if id(value) in self._steps:
            return
        if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            self._steps[id(value)] = functools.partial(_refill, base, value, _contents(base, value))
        elif kind in (bytearray, array.array):
            self._steps[id(value)] = functools.partial(_overwrite, value, value[:])
        elif is_writable_array(value) and value.nbytes <= MOST_ARRAY_BYTES:
            self._steps[id(value)] = functools.partial(_overwrite, value, value.copy())
        else:
            return
        self._only_read.add(id(value))

    def note_change(self, value: Any) -> None:
        """Note that the replay itself may be about to change what `value` holds."""
        self._only_read.discard(id(value))

    def keep_global(self, namespace: dict[str, Any], name: str) -> None:
        """Keep one entry of a namespace, or its absence."""
        step = functools.partial(_reassign, namespace, name, namespace.get(name, MISSING))
        self._steps.setdefault((id(namespace), name), step)

    def keep_attribute(self, owner: Any, name: str) -> None:
        """Keep one attribute of an instance or a class, unless the replay made the owner."""
        if id(owner) in self.new:
            return
        if isinstance(own := own_attributes(owner), dict) and type(owner).__dictoffset__:
            self.keep_global(own, name)
        elif issubclass(type(owner), type):
            self._steps.setdefault((id(owner), name), functools.partial(_reset, owner, name, own.get(name, MISSING)))
        elif (value := attribute_of(owner, name)) is not MISSING:  # a slot
            self._steps.setdefault((id(owner), name), functools.partial(object.__setattr__, owner, name, value))

    def keep_cell(self, code: types.CodeType, name: str) -> None:
        """Keep a `nonlocal` variable. A frame does not give its cells, so they are found through its function."""
        if code not in self._functions:
            self._functions[code] = [owner for owner in gc.get_referrers(code) if type(owner) is types.FunctionType]
        for function in self._functions[code]:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            with contextlib.suppress(ValueError):  # it has no value yet
                self._steps.setdefault(id(cell), functools.partial(setattr, cell, "cell_contents", cell.cell_contents))


def is_writable_array(value: Any) -> bool:
    """Return whether the value is a NumPy array that can be written to."""
    return _is(type(value), "numpy", "ndarray") and bool(value.flags.writeable)


def _is(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _contents(base: Any, container: Any) -> list[Any]:
    """Return the items, with a dictionary's keys and values in turn. A subclass's own methods are not run."""
    if issubclass(base, dict):
        return [part for pair in list(base.items(container)) for part in pair]
    return list(base.__iter__(container))


def _refill(base: Any, container: Any, contents: list[Any]) -> None:
    now = _contents(base, container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, contents)


def _overwrite(target: Any, contents: Any) -> None:
    if isinstance(target, bytearray | array.array):
        target[:] = contents
    elif target.tobytes() != contents.tobytes():
        target[...] = contents


def _reassign(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _reset(owner: type, name: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(owner, name)
    else:
        type.__setattr__(owner, name, value)
