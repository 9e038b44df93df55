"""Finds the line of plain Python or NumPy code at which the bad value in a function's result first appeared."""

from __future__ import annotations

import contextlib
import dis
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._numeric.arrays import scan

_MOST_LINES = 100_000
_MOST_ITEMS = 64
_NUMPY_NAMES = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "power": "pow"}


@dataclass
class Origin:
    stack: list[Frame]
    complaint: str = ""  # NumPy's, about this line: "invalid value encountered in log"

    @property
    def op(self) -> str | None:
        return op_named(self.complaint) or None


def op_named(complaint: str) -> str:
    """NumPy 1.23 names no operation for scalars, but a type such as double_scalars."""
    name = complaint.rpartition(" ")[2]
    return _NUMPY_NAMES.get(name, name)


_STORED = Origin([])  # of a value that was bad before any line of the program had it


@dataclass
class _Activation:
    line: int = 0
    complaint: str = ""
    returned: Origin | None = None  # of a bad value that a call on this line returned
    bad: dict[str, tuple[object, Origin]] = field(default_factory=dict)


def is_bad(value: Any, depth: int = 3) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)[:_MOST_ITEMS]
        return depth > 0 and any(is_bad(item, depth - 1) for item in items)
    with contextlib.suppress(Exception):
        return hasattr(type(value), "__array__") and scan(value, threads=1).bad
    return False


class LineTracer:
    """The attributes of `owners` are followed like variables. `pick` takes from the result the part that matters."""

    def __init__(self, owners: Sequence[object] = (), pick: Callable[[Any], object] | None = None) -> None:
        self.birth: Origin | None = None
        self._owners, self._pick = owners, pick
        self._held = {name: (value, _STORED) for name, value in self._bad_attributes().items()}
        self._active: list[_Activation] = []
        self._lines_left = _MOST_LINES

    def run(self, action: Callable[[], object]) -> object:
        previous = sys.gettrace()
        with self._hearing_numpy():
            sys.settrace(self._enter)
            try:
                return action()
            finally:
                sys.settrace(previous)

    def write(self, message: str) -> None:
        if self._active and not self._active[-1].complaint:
            self._active[-1].complaint = re.sub(r"^Warning: |scalar |\s+$", "", message)

    @contextlib.contextmanager
    def _hearing_numpy(self) -> Iterator[None]:
        numpy = sys.modules.get("numpy")
        with numpy.errstate(call=self, divide="log", over="log", invalid="log") if numpy else contextlib.nullcontext():
            yield

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not source.is_users(frame.f_code.co_filename):
            return None
        self._active.append(_Activation())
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
                birth = self._birth(frame, now)
                if result_is_bad and self._pick is not None and len(self._active) == 1:
                    birth = self._birth_of(self._pick(argument), now) or birth
                self._held.update({name: (held[name], birth) for name in stored})
                now.bad.update({name: (bad[name], birth) for name in fresh})
                if result_is_bad:
                    self.birth = None if birth is _STORED else birth
                    for caller in self._active[-2:-1]:
                        caller.returned = caller.returned or birth
            now.bad = {name: now.bad[name] for name in bad}
            self._held = {name: self._held[name] for name in held}
            now.line, now.complaint, now.returned = frame.f_lineno, "", None
        if event == "return":
            self._active.pop()
        return self._step

    def _bad_attributes(self) -> dict[str, object]:
        return {f".{name}": value for owner in self._owners for name, value in vars(owner).items() if is_bad(value)}

    def _birth_of(self, value: object, now: _Activation) -> Origin | None:
        return next((birth for each, birth in (*now.bad.values(), *self._held.values()) if each is value), None)

    def _birth(self, frame: FrameType, now: _Activation) -> Origin:
        """Of a bad value that the line which has just run gave: that of a bad value which it read, or else its own."""
        caller = _users_caller(frame) if len(self._active) > 1 else None
        if not now.line:  # an argument
            if caller is None:
                return self.birth or _STORED
            outer = self._active.pop()
            try:
                return self._birth(caller, self._active[-1])
            finally:
                self._active.append(outer)
        inherited = _births_read(frame, now)
        inherited += [self._held[name][1] for name in _names_read(frame, now.line) if name in self._held]
        if caller is not None and ".0" in frame.f_code.co_varnames:  # a comprehension, whose iterator hides its items
            inherited += _births_read(caller, self._active[-2])
        if now.returned or (inherited and not now.complaint):
            return now.returned or inherited[0]
        stack = [Frame(frame.f_code.co_name, frame.f_code.co_filename, now.line or frame.f_lineno)]
        while (frame := frame.f_back) is not None and len(stack) < len(self._active):  # type: ignore[assignment]
            if source.is_users(frame.f_code.co_filename):
                stack.append(source.frame_at(frame.f_code, frame.f_lasti))
        return Origin(stack, now.complaint)


def _users_caller(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller is not None and not source.is_users(caller.f_code.co_filename):
        caller = caller.f_back
    return caller


def _births_read(frame: FrameType, now: _Activation) -> list[Origin]:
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
