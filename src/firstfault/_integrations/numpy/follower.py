"""Follows marked values through one thread's statements, until none is left or the time for it is spent."""

from __future__ import annotations

import collections
import functools
import time
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base import source
from firstfault._diagnosis.handwritten import statements
from firstfault._diagnosis.handwritten.statements import Statement, locals_of, statement_frames, statement_in, variable
from firstfault._integrations.numpy.execution import Execution
from firstfault._native import LineEvent

if TYPE_CHECKING:
    from firstfault._integrations.numpy.monitor import WarningMonitor

_MOST_EVENTS = 2_000_000  # lines and calls, with those that are passed over natively
LONGEST_FOLLOWING = 0.25  # seconds of our own work, from a warning until its values are let go
_FOR_A_SITE, _FOR_ALL = 0.5, 2.0  # before only a share of the run's time is allowed
_SHARE = 0.02
# A warning that leaves nothing behind, such as the overflow in a sigmoid, is the least likely to matter next time.
_WEIGHT_OF_IDLE = 20


class Budget:
    """Limits the time for following each site, which is an instruction that warns, so a noisy program stays fast."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent: collections.defaultdict[int, float] = collections.defaultdict(float)
        self._total = 0.0

    def knows(self, site: int) -> bool:
        """Return whether this site's warnings have been followed before."""
        return site in self._spent

    def pause(self, site: int) -> float:
        """Return the seconds for which this site is to be ignored. A new one never is."""
        if not self.knows(site):
            return 0.0
        earned = _SHARE * (time.monotonic() - self._began)
        debt = max(self._spent[site] - _FOR_A_SITE - earned, self._total - _FOR_ALL - earned)
        return max(debt, 0.0) / _SHARE

    def allowance(self) -> float:
        """Return the seconds that following one warning may take."""
        spare = _FOR_ALL + _SHARE * (time.monotonic() - self._began) - self._total
        return LONGEST_FOLLOWING if spare > 0 else LONGEST_FOLLOWING / 10

    def charge(self, site: int, seconds: float, *, idle: bool) -> None:
        """Count time spent on a site. `idle` says that no bad value outlived its statement."""
        self._spent[site] += min(seconds * _WEIGHT_OF_IDLE, _FOR_A_SITE / 10) if idle else seconds
        self._total += seconds


@dataclass
class _Activation:
    """Holds a followed frame, and the statement that it is running."""

    frame: FrameType
    statement: Statement | None = None
    execution: Execution | None = None


class Follower:
    """Keeps an `Execution` for each running statement of one thread that touches a marked value."""

    def __init__(self, monitor: WarningMonitor, site: int, since: int, limit: float) -> None:
        self._monitor, self._marks = monitor, monitor.marks
        self.site, self.since = site, since  # of the first warning that it follows, and its serial number
        self.spent, self.limit = 0.0, limit  # in seconds of our own work
        self.active: dict[FrameType, _Activation] = {}  # the frames that are being followed
        self.kept = False  # some bad value has outlived its statement

    def join(self, frame: FrameType) -> bool:
        """Begin, or take in the frames of a call that was being passed over. False if a debugger is tracing."""
        for own in statement_frames(frame):
            self.active.setdefault(own, _Activation(own, statement_in(own)))
        return _native.follow_lines(self._monitor.on_event, self._library_call(frame), _MOST_EVENTS)

    def open(self, frame: FrameType, *, warned: bool = False) -> Execution | None:
        """Return the execution of a followed frame's statement, which begins now if it has not yet."""
        if (active := self.active[frame]).execution is None and active.statement is not None:
            active.execution = Execution(active.statement, frame, self._marks, warned=warned)
        return active.execution

    def has_work(self) -> bool:
        """Return whether a statement is unfinished, or a marked value is still alive."""
        pending = any(active.execution for active in self.active.values())
        return bool(self.active) and (pending or self._marks.any_alive(self.since))

    def on_event(self, event: LineEvent, frame: FrameType, value: Any) -> FrameType | None:
        """Handle a call, a line or a return. Return a frame to pass over until it returns."""
        if event is LineEvent.call:
            return self._call(frame)
        if event is LineEvent.leave:
            return self._leave(frame, value)
        active = self.active.get(frame)
        if active is not None and (statement := statement_in(frame)) is not active.statement:
            self._finish(active)
            active.statement = statement
            if statement is not None and self._marks and self._touches(statement, frame):
                self.open(frame)
        return None

    def _call(self, frame: FrameType) -> FrameType | None:
        code = frame.f_code
        if not source.is_users(code.co_filename):
            return frame
        if code.co_name in statements.EXPRESSIONS:
            return None
        given = [variable(frame, name) for name in locals_of(code)]
        if (caller := self._caller(frame)) is not None and caller.execution is not None:
            caller.execution.passes(given)
        if not self._marks.touch([given, _globals_used(code, frame.f_globals)]):
            return frame
        self.active[frame] = _Activation(frame)
        return None

    def _leave(self, frame: FrameType, value: Any) -> FrameType | None:
        code = frame.f_code
        if (active := self.active.pop(frame, None)) is not None:
            self._finish(active, value)
            self._monitor.on_return(frame)
        is_function = source.is_users(code.co_filename) and code.co_name not in statements.EXPRESSIONS
        if is_function and value is not None and (caller := self._caller(frame)) is not None:
            execution = self.open(caller.frame) if self._marks.touch(value) else caller.execution
            if execution is not None:
                execution.receives(value)
        return self._library_call(frame.f_back)

    def _touches(self, statement: Statement, frame: FrameType) -> bool:
        if any(getattr(step, "attr", "") == "resize" for path in statement.paths for step in path.steps):
            for path in statement.paths:  # NumPy refuses to resize an array that has a weak reference
                self._marks.drop(statement.value_of(path, frame, whole=True))
        paths = (path for path in statement.paths if path.read or path.steps)
        return self._marks.touch([statement.value_of(path, frame, whole=True) for path in paths])

    def _finish(self, active: _Activation, result: object = None) -> None:
        execution, active.execution = active.execution, None
        if execution is not None:
            execution.finish(active.frame, result)
            if execution.kept and not self.kept:
                self.kept = True
                self._monitor.check_saves()

    def _caller(self, frame: FrameType) -> _Activation | None:
        return next((self.active[own] for own in source.users_frames(frame.f_back) if own in self.active), None)

    def _library_call(self, frame: FrameType | None) -> FrameType | None:
        """Return the outermost frame of a library between this one and the innermost that is followed."""
        found = None
        while frame is not None and frame not in self.active:
            found = found if source.is_users(frame.f_code.co_filename) else frame
            frame = frame.f_back
        return found


def _globals_used(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    """Return the globals that this function uses, and those of its module that it calls."""
    found, waiting = {}, list(_names_in(code))
    while waiting:
        if (name := waiting.pop()) not in found and name in scope:
            found[name] = value = scope[name]
            if type(value) is FunctionType and value.__globals__ is scope:
                waiting += _names_in(value.__code__)
    return list(found.values())


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names_in(part))
    return (*code.co_names, *inner)
