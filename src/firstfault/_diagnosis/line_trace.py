"""Finds the line of plain Python or NumPy code at which the bad value in a function's result first appeared."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from firstfault._base import debug, source
from firstfault._base.findings import Frame
from firstfault._numeric.arrays import scan

_MOST_LINES = 100_000
_MOST_ITEMS = 64
SPELLINGS = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "power": "pow"}


@dataclass
class Origin:
    """Holds the line at which a bad value first appeared."""

    stack: list[Frame]
    complaint: str = ""  # NumPy's, about this line: "invalid value encountered in log"

    @property
    def op(self) -> str | None:
        """Return the operation that NumPy warned of on this line."""
        return op_named(self.complaint) or None


def op_named(complaint: str) -> str:
    """Return our name for the operation that ends a warning of NumPy's, such as div for divide."""
    name = complaint.rpartition(" ")[2]
    return SPELLINGS.get(name, name)


_STORED = Origin([])  # of a value that was bad before any line of the program had it


@dataclass
class _Activation:
    """Holds what one running call of the program's has done on its latest line."""

    line: int = 0
    complaint: str = ""
    returned: Origin | None = None  # of a bad value that a call on this line returned
    bad: dict[str, tuple[object, Origin]] = field(default_factory=dict)


def is_bad(value: Any, depth: int = 3) -> bool:
    """Return whether a number, an array or a small container of them holds NaN or Inf."""
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)[:_MOST_ITEMS]
        return depth > 0 and any(is_bad(item, depth - 1) for item in items)
    with debug.tolerate():  # `__array__` is the program's code
        return hasattr(type(value), "__array__") and scan(value, threads=1).bad
    return False


class LineTracer:
    """Traces one call. The attributes of `owners` count as variables, and `pick` selects part of the result."""

    def __init__(self, owners: Sequence[object] = (), pick: Callable[[Any], object] | None = None) -> None:
        self.origin: Origin | None = None
        self._owners, self._pick = owners, pick
        self._held = {name: (value, _STORED) for name, value in self._bad_attributes().items()}
        self._active: list[_Activation] = []
        self._generators: dict[FrameType, _Activation] = {}  # which go on where they left off
        self._seen: dict[int, tuple[object, Origin]] = {}  # by id: a value may wait in a buffer, out of sight
        self._lines_left = _MOST_LINES

    @property
    def is_complete(self) -> bool:
        """Return whether every line was traced. If not, `origin` may be of an earlier value."""
        return self._lines_left > 0

    def run(self, action: Callable[[], object]) -> object:
        """Call the action under the trace, and return its result."""
        previous, numpy = sys.gettrace(), sys.modules.get("numpy")
        with numpy.errstate(call=self, divide="log", over="log", invalid="log") if numpy else contextlib.nullcontext():
            sys.settrace(self._enter)
            try:
                return action()
            finally:
                sys.settrace(previous)

    def write(self, message: str) -> None:
        """Receive a warning from NumPy's error log."""
        if self._active and not self._active[-1].complaint:
            self._active[-1].complaint = re.sub(r"^Warning: |scalar |\s+$", "", message)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not source.is_users(frame.f_code.co_filename):
            return None
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR and self.is_complete
        self._active.append(self._generators.setdefault(frame, _Activation()) if is_generator else _Activation())
        return self._step

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._lines_left -= 1
        now = self._active[-1]
        if self._lines_left > 0 and event in ("line", "return"):
            bad = {name: value for name, value in frame.f_locals.items() if is_bad(value)}
            result_is_bad = event == "return" and is_bad(argument)
            fresh = [name for name, value in bad.items() if name not in now.bad or now.bad[name][0] is not value]
            held = self._bad_attributes()
            stored = [name for name, value in held.items() if self._held.get(name, (None,))[0] is not value]
            if fresh or stored or result_is_bad:
                values = [*(bad[name] for name in fresh), *[argument][:result_is_bad]]
                origin = self._origin(frame, now, values)
                self._seen.update({id(value): (value, origin) for value in values if _is_own(value)})
                if result_is_bad and self._pick is not None and len(self._active) == 1:
                    origin = self._origin_of(self._pick(argument), now) or origin
                self._held.update({name: (held[name], origin) for name in stored})
                now.bad.update({name: (bad[name], origin) for name in fresh})
                if result_is_bad:
                    self.origin = None if origin is _STORED else origin
                    for caller in self._active[-2:-1]:
                        caller.returned = caller.returned or origin
            now.bad = {name: now.bad[name] for name in bad}
            self._held = {name: self._held[name] for name in held}
            now.line, now.complaint, now.returned = frame.f_lineno, "", None
        if event == "return":
            self._active.pop()
        return self._step

    def _bad_attributes(self) -> dict[str, object]:
        return {f".{name}": value for owner in self._owners for name, value in vars(owner).items() if is_bad(value)}

    def _origin_of(self, value: object, now: _Activation) -> Origin | None:
        return next((origin for held, origin in (*now.bad.values(), *self._held.values()) if held is value), None)

    def _origin(self, frame: FrameType, now: _Activation, values: Sequence[object] = ()) -> Origin:
        """Return the origin of the last line's bad result: that of a bad value which it read, or the line."""
        caller = next(source.users_frames(frame.f_back), None) if len(self._active) > 1 else None
        if not now.line:  # an argument
            if caller is None:
                return self.origin or _STORED
            outer = self._active.pop()
            try:
                return self._origin(caller, self._active[-1])
            finally:
                self._active.append(outer)
        inherited = _origins_read(frame, now)
        inherited += [self._held[name][1] for name in _names_read(frame, now.line) if name in self._held]
        if caller is not None and ".0" in frame.f_code.co_varnames:  # a comprehension, whose iterator hides its items
            inherited += _origins_read(caller, self._active[-2])
        inherited += [self._seen[id(part)][1] for part in _parts(values) if id(part) in self._seen and self._generators]
        if now.returned or (inherited and not now.complaint):
            return now.returned or inherited[0]
        stack = [Frame(frame.f_code.co_name, frame.f_code.co_filename, now.line or frame.f_lineno)]
        while (frame := frame.f_back) is not None and len(stack) < len(self._active):  # type: ignore[assignment]
            if source.is_users(frame.f_code.co_filename):
                stack.append(source.frame_at(frame.f_code, frame.f_lasti))
        return Origin(stack, now.complaint)


def _is_own(value: object) -> bool:
    """Return whether a value is an object of its own, and not a constant that every use of NaN or Inf may share."""
    numpy = sys.modules.get("numpy")
    return not any(value is shared for shared in (math.nan, math.inf, *((numpy.nan, numpy.inf) if numpy else ())))


def _parts(values: Iterable[object], depth: int = 3) -> Iterator[object]:
    for value in itertools.islice(values, _MOST_ITEMS):
        yield value
        if depth and isinstance(value, dict | list | tuple):
            yield from _parts(value.values() if isinstance(value, dict) else value, depth - 1)


def _origins_read(frame: FrameType, now: _Activation) -> list[Origin]:
    return [now.bad[name][1] for name in _names_read(frame, now.line) if name in now.bad]


def _names_read(frame: FrameType, line: int) -> Iterator[str]:
    spans = [(start, end) for start, end, number in frame.f_code.co_lines() if number == line]
    for instruction in dis.get_instructions(frame.f_code):
        reads = "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
        if not any(start <= instruction.offset < end for start, end in spans):
            continue
        if instruction.opname == "LOAD_ATTR":
            yield f".{instruction.argval}"
        elif reads:
            yield from instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
