"""Which of the program's values are bad because of which warning. A mark never keeps an array alive."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base.findings import Context, Finding, Frame
from firstfault._diagnosis.handwritten.statements import Statement, is_array
from firstfault._native import Stack, Stats

if TYPE_CHECKING:
    from firstfault._integrations.numpy.diagnose.rerun import RoundStart

_MOST_MARKS, _MOST_TWINS = 4096, 256
_serials = itertools.count()


@dataclass(eq=False)
class Origin:
    """One warning of NumPy's, such as "invalid value encountered in divide"."""

    message: str
    stack: Stack
    noted: Context
    step: int | None
    statement: Statement
    frame: Frame  # of the user's statement
    library: str  # the outermost function of a library that the statement was in, such as "mean"
    told: Callable[[], Finding] | None = None  # by the framework that made the value, in place of a warning
    serial: int = field(default_factory=lambda: next(_serials))
    operands: list[dict[str, Any]] = field(default_factory=list)
    result: tuple[str, Stats] | None = None  # the first value that was seen to hold it
    path: list[str] = field(default_factory=list)  # the variables that it went through
    round_start: RoundStart | None = None  # for an overflow in a federation
    looped: bool = False  # it was made or handed on inside a loop
    settled: bool = False  # the program has looked for it since it was last seen in a model

    @property
    def is_nan(self) -> bool:
        return self.message.startswith("invalid")


def earliest(births: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, births), key=lambda birth: birth.serial, default=None)


class Marks:
    def __init__(self) -> None:
        self._marks: dict[int, tuple[Callable[[], object], Origin]] = {}
        self._twins: dict[tuple[int, int, int], Origin] = {}
        self._lock = threading.RLock()  # for changes: clients may run on threads

    def __bool__(self) -> bool:
        return bool(self._marks)

    def put(self, value: Any, birth: Origin) -> None:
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
            self._marks[id(value)] = reference, birth

    def of(self, value: Any) -> Origin | None:
        for each in (value, value.base) if is_array(value) else (value,):
            if (mark := self._marks.get(id(each))) is not None and each is not None and mark[0]() is each:
                return mark[1]
        return None

    def remember(self, stats: Stats, birth: Origin) -> None:
        """So that a copy can be known by its counts, when the array itself has gone."""
        with self._lock:
            if len(self._twins) >= _MOST_TWINS:
                del self._twins[next(iter(self._twins))]
            self._twins[stats.count, stats.nan, stats.inf] = birth

    def of_twin(self, stats: Stats) -> Origin | None:
        return self._twins.get((stats.count, stats.nan, stats.inf)) if stats.count > 1 else None

    def touch(self, holder: object) -> bool:
        """Whether it holds a marked value, which may since have been repaired. No array is read."""
        return any(map(self.of, _native.values_in(holder)))

    def within(self, holder: object) -> Origin | None:
        return earliest(self.of(value) for value, _ in _native.bad_values_in(holder))

    def drop(self, value: object) -> None:
        with self._lock:
            self._marks.pop(id(value), None)

    def any_alive(self, since: int) -> bool:
        """Whether the program still holds a value from the birth with this serial number, or a later one."""
        with self._lock:
            while self._marks:
                key, (reference, birth) = next(reversed(self._marks.items()))
                if reference() is not None and not (isinstance(reference, _Number) and reference.is_forgotten()):
                    return birth.serial >= since or any(each.serial >= since for _, each in self._marks.values())
                self._marks.pop(key, None)
        return False

    def clear(self) -> None:
        with self._lock:
            self._marks.clear()


class _Number:
    """A number allows no weak reference."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __call__(self) -> object:
        return self._value

    def is_forgotten(self) -> bool:
        return sys.getrefcount(self._value) <= 2
