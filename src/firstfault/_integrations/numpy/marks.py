"""Marks the program's bad values with the warning that each came from. A mark never keeps an array alive."""

from __future__ import annotations

import ast
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import Context, Finding, Frame
from firstfault._diagnosis.handwritten.statements import Statement, is_array
from firstfault._native import Stack, Stats

if TYPE_CHECKING:
    from firstfault._integrations.numpy.diagnose.rerun import RoundStart

_MOST_MARKS, _MOST_COPIES = 4096, 256
_serials = itertools.count()


@dataclass(eq=False)
class Origin:
    """Holds one warning of NumPy's, such as "invalid value encountered in divide", and what came of it."""

    message: str
    stack: Stack
    noted: Context
    step: int | None
    statement: Statement
    frame: Frame  # of the user's statement
    library: str  # the outermost function of a library that the statement was in, such as "mean"
    explain: Callable[[], Finding] | None = None  # by the framework that made the value, in place of a warning
    serial: int = field(default_factory=lambda: next(_serials))
    node: ast.expr | None = None  # the operation that warned
    operands: list[dict[str, Any]] = field(default_factory=list)
    rule: Message | None = None  # what the rules say of the operation's real operands, if those could be read
    result: tuple[str, Stats] | None = None  # the first value that was seen to hold it
    path: list[str] = field(default_factory=list)  # the variables that it went through
    round_start: RoundStart | None = None  # for an overflow in a federation
    looped: bool = False  # it was made or handed on inside a loop
    is_tested: bool = False  # the program has looked for it since it was last seen in a model

    @property
    def is_nan(self) -> bool:
        """Return whether the warning is of a NaN, and not of an infinity."""
        return self.message.startswith("invalid")


def earliest(origins: Iterable[Origin | None]) -> Origin | None:
    """Return the oldest of these origins."""
    return min(filter(None, origins), key=lambda origin: origin.serial, default=None)


class Marks:
    """Maps arrays and numbers, by identity, to their origins."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[Callable[[], object], Origin]] = {}
        self._copies: dict[tuple[int, int, int], Origin] = {}
        self._lock = threading.RLock()  # for changes: clients may run on threads

    def __bool__(self) -> bool:
        return bool(self._marks)

    def put(self, value: Any, origin: Origin) -> None:
        """Mark a value, unless it is one of the shared constants."""
        numpy = sys.modules["numpy"]
        if any(value is constant for constant in (math.nan, math.inf, numpy.nan, numpy.inf)):
            return
        try:
            reference: Callable[[], object] = weakref.ref(value)
        except TypeError:
            reference = _Number(value)
        with self._lock:
            if len(self._marks) >= _MOST_MARKS:
                del self._marks[next(iter(self._marks))]
            self._marks[id(value)] = reference, origin

    def of(self, value: Any) -> Origin | None:
        """Return the origin of a value, or of the array that it is a view of."""
        for part in (value, value.base) if is_array(value) else (value,):
            if (mark := self._marks.get(id(part))) is not None and part is not None and mark[0]() is part:
                return mark[1]
        return None

    def remember(self, stats: Stats, origin: Origin) -> None:
        """Keep a value's counts, so that a copy can be recognised when the array itself has gone."""
        with self._lock:
            if len(self._copies) >= _MOST_COPIES:
                del self._copies[next(iter(self._copies))]
            self._copies[stats.count, stats.nan, stats.inf] = origin

    def of_copy(self, stats: Stats) -> Origin | None:
        """Return the origin of an array that had the same counts."""
        return self._copies.get((stats.count, stats.nan, stats.inf)) if stats.count > 1 else None

    def touch(self, holder: object) -> bool:
        """Return whether a container holds a marked value, which may since have been repaired. No array is read."""
        return any(map(self.of, _native.values_in(holder)))

    def within(self, holder: object) -> Origin | None:
        """Return the oldest origin of the bad values in a container."""
        return earliest(self.of(value) for value, _ in _native.bad_values_in(holder))

    def drop(self, value: object) -> None:
        """Unmark a value."""
        with self._lock:
            self._marks.pop(id(value), None)

    def any_alive(self, since: int) -> bool:
        """Return whether the program still holds a value from the origin with this serial number, or a later one."""
        with self._lock:
            while self._marks:
                key, (reference, origin) = next(reversed(self._marks.items()))
                if reference() is not None and not (isinstance(reference, _Number) and reference.is_forgotten()):
                    return origin.serial >= since or any(other.serial >= since for _, other in self._marks.values())
                self._marks.pop(key, None)
        return False

    def clear(self) -> None:
        """Unmark every value."""
        with self._lock:
            self._marks.clear()


class _Number:
    """Stands in for a weak reference to a number, which allows none."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value

    def is_forgotten(self) -> bool:
        return sys.getrefcount(self._value) <= 2
