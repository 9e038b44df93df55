"""Receives NumPy's warnings, has their values followed, and reports a fault if one stays in the model."""

from __future__ import annotations

import ast
import dataclasses
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import isolation, notes, source
from firstfault._base.errors import Fault
from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds, syntax
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.statements import TESTS, Statement, statement_frames, statement_in, variable
from firstfault._diagnosis.policy.handler import FaultHandler, Incident
from firstfault._diagnosis.policy.signs import is_under_search, signs_at
from firstfault._integrations.numpy import FOR_EVER
from firstfault._integrations.numpy.checks import endings
from firstfault._integrations.numpy.checks.endings import BadModel, ModelChecker
from firstfault._integrations.numpy.diagnose import causes
from firstfault._integrations.numpy.diagnose.rerun import RoundStart
from firstfault._integrations.numpy.execution import Execution
from firstfault._integrations.numpy.follower import LONGEST_FOLLOWING, Budget, Follower
from firstfault._integrations.numpy.marks import Marks, Origin, earliest
from firstfault._native import LineEvent, Stats
from firstfault._runtime import integration
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, Undo, patch
from firstfault._runtime.session import Session

_NAMES_NAN = re.compile(r"(?<![a-z])(is_?)?(nans?|infs?|(non-?|in)?finite|infinity|converge)(?![a-z])", re.IGNORECASE)
_SAVERS = {"numpy": ("save", "savez", "savez_compressed", "savetxt"), "pickle": ("dump",)}


class _ThreadState(threading.local):
    """Holds this thread's follower, while it has one."""

    follower: Follower | None = None


class WarningMonitor:
    """Holds one session's marked values, and each thread's `Follower`."""

    _checker: ModelChecker
    _is_disabled: bool

    def __init__(self, session: Session) -> None:
        self._session, self._handler = session, FaultHandler(session)
        self._guard = guard("numpy", disable=self._disable, framework="numpy", session=session)
        self._undo: list[Undo] = []
        self._begin_process()

    def on_warning(self, message: str, site: int, frame: FrameType) -> float:
        """Begin to follow a warning's values. Return the seconds for which its line is to be ignored."""
        if isolation.is_diagnosing():
            return 0.0
        if self._pid != os.getpid():
            self._begin_process()
        try:
            return FOR_EVER if self._is_disabled else self._budget.pause(site) or self._warned(message, site, frame)
        except Exception as error:
            self._fail(error)
            return FOR_EVER

    def adopt(self, value: object, site: int, explain: Callable[[], Finding]) -> None:
        """Follow a bad value that has left another framework, which can `explain` its origin."""
        frames = statement_frames(sys._getframe())
        if self._is_disabled or self._budget.pause(site) or not frames or not (statement := statement_in(frames[0])):
            return
        began, stack = time.perf_counter(), _native.Stack.capture(source.loop_variables)
        at = source.frame_at(frames[0].f_code, frames[0].f_lasti)
        origin = Origin("", stack, notes.current, None, statement, at, "", explain)
        for part, stats in _native.bad_values_in(value):
            self.marks.put(part, origin)
            self.marks.remember(stats, origin)
        follower = self._follow(sys._getframe(), site, origin.serial)
        if follower is not None and (execution := follower.open(frames[0])) is not None:
            execution.receives(value)
        self._budget.charge(site, time.perf_counter() - began, idle=True)

    def on_event(self, event: LineEvent, frame: FrameType, value: Any) -> FrameType | None:
        """Hand a trace event to this thread's follower. Return a frame to pass over until it returns."""
        if (follower := self._thread.follower) is None or self._is_disabled or self._pid != os.getpid():
            _native.stop_following()
            return None
        began = time.perf_counter()
        try:
            skipped = None if event is LineEvent.tired else follower.on_event(event, frame, value)
            follower.spent += LONGEST_FOLLOWING if event is LineEvent.tired else time.perf_counter() - began
            if follower.spent >= follower.limit or not follower.has_work():
                self._stop_following()
        except Exception as error:
            self._fail(error)
            return None
        return skipped

    def on_return(self, frame: FrameType) -> None:
        """Check the model of a followed function that is returning."""
        if self._is_alone() and self.marks:
            self._checker.on_return(frame)

    def check_saves(self) -> None:
        """Check what NumPy or pickle saves from now on, as a bad value has outlived its statement."""
        for module in _SAVERS.keys() & sys.modules.keys() if self._is_alone() and not self._undo else ():
            for name in _SAVERS[module]:
                self._undo.append(patch(sys.modules[module], name, self._checking))
                getattr(sys.modules[module], name).__module__ = module  # where pickle will look for it

    def origin_of(self, values: object, stack: list[Frame], all_of_them: bool) -> Finding | None:
        """Answer `Integration.origin_of_given`."""
        bad = _native.bad_values_in(values)
        origins = [self.marks.of(value) for value, _ in bad]
        if all_of_them and None in origins:
            return None
        frames = statement_frames(sys._getframe())
        # What a statement converts on its way to the model has no mark yet.
        origin = earliest(origins) or (self._cause_in(frames[:1], bad[0][1]) if bad else None)
        found = BadModel(origin, "") if origin else endings.leading_to(stack, frames, self.marks)
        return None if found is None else found.finding()

    def origin_of_copies(self, arrays: object) -> Finding | None:
        """Answer `Integration.origin_of_sent`, from the counts of the arrays' bad values."""
        origin = earliest(self.marks.of_copy(stats) for _, stats in _native.bad_values_in(arrays))
        return None if origin is None else dataclasses.replace(causes.finding_of(origin), confidence="inferred")

    def examine(self, error: BaseException) -> None:
        """Blame a marked value for a failed check of the program's, or for a library's error that speaks of NaN."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        frames = [frame for frame in reversed(frames) if source.is_users(frame.f_code.co_filename)]
        frames = [frame for frame in frames if statement_in(frame)]  # not Cython's
        statement = statement_in(frames[0]) if frames else None
        if self._is_disabled or statement is None or self._session.has_fault:
            return
        tested = []
        if isinstance(statement.node, ast.Raise | ast.Assert):
            if not (tested := _tested_before(statement, frames[0])):
                return
        elif isinstance(error, LookupError | NameError | AttributeError) or not _NAMES_NAN.search(str(error)):
            return  # the text of these holds the program's own names
        origin = self.marks.within(tested) or self._cause_in(frames, Stats(1, nan=1))
        found = BadModel(origin, "") if origin else self._checker.first_left()
        if found is not None and any(learning_in(at.script).trains for at in map(statement_in, frames) if at):
            line = str(error).strip().partition("\n")[0][:200]
            self._report(found.finding(), f"it made the program raise {type(error).__name__}: {line}", fatal=True)

    def finish(self) -> None:
        """Report a model that still holds a bad value, and watch no more."""
        try:
            self._stop_following()
            if not self._is_checking() or self._session.has_fault:
                return
            if (found := self._checker.first_left()) is not None:
                if self._handler.is_lenient and (found.attempt or is_under_search(Place.here())):
                    self._note(found, "This training was one of several.")
                else:
                    self._report(found.finding(), f"it is still in {found.model} at the end", ending=True)
            elif not self._session.is_block and (finding := endings.unexplained_nan()) is not None:
                self._report(finding, "", ending=True)
        finally:
            self._is_disabled = True
            while self._undo:
                self._undo.pop()()
            self._checker = ModelChecker(self.marks)  # which lets go of the program's frames

    def _begin_process(self) -> None:
        self.marks, self._budget, self._thread, self._pid = Marks(), Budget(), _ThreadState(), os.getpid()
        self._checker = ModelChecker(self.marks)
        self._is_disabled = self._has_noted_save = False

    def _warned(self, message: str, site: int, frame: FrameType) -> float:
        frames = statement_frames(frame)
        if not frames or (statement := statement_in(frames[0])) is None:
            return FOR_EVER
        began, inner, library = time.perf_counter(), frame, ""
        while not source.is_users(inner.f_code.co_filename) and inner.f_back is not None:
            inner, library = inner.f_back, inner.f_code.co_name
        stack, at = _native.Stack.capture(source.loop_variables), source.frame_at(inner.f_code, inner.f_lasti)
        origin = Origin(message, stack, notes.current, integration.steps(), statement, at, library)
        if message.startswith("overflow") and self._is_alone():
            origin.round_start = RoundStart.find(frames)
        origin.looped = any(outer and outer.repeats for outer in map(statement_in, frames))
        if (follower := self._follow(frame, site, origin.serial)) is None:
            return LONGEST_FOLLOWING
        if (execution := follower.open(frames[0], warned=True)) is not None:
            execution.warn(origin, frames[0])
        self._budget.charge(site, time.perf_counter() - began, idle=True)
        return 0.0

    def _follow(self, frame: FrameType, site: int, since: int) -> Follower | None:
        if (follower := self._thread.follower) is None:
            self._checker.review()
            follower = Follower(self, site, since, self._budget.allowance())
        elif not self._budget.knows(site):  # a new site is owed a whole allowance of its own
            follower.limit = follower.spent + self._budget.allowance()
        self._thread.follower = follower if follower.join(frame) else None
        return self._thread.follower

    def _stop_following(self) -> None:
        follower, self._thread.follower = self._thread.follower, None
        _native.stop_following()
        if follower is None:
            return
        began, site, since = time.perf_counter(), follower.site, follower.since
        if self.marks.any_alive(since):
            if self._is_alone():
                self._checker.lose(list(follower.active))
            if threading.current_thread() is not threading.main_thread():
                _native.call_in_main_thread(lambda: self._take_over(site, since))
        self._budget.charge(site, follower.spent + time.perf_counter() - began, idle=not follower.kept)

    def _take_over(self, site: int, since: int) -> None:
        """Follow in the main thread, as a client's thread has ended with a marked value on its way to the server."""
        if not self._is_disabled and statement_frames(frame := sys._getframe(2)):
            self._follow(frame, site, since)

    def _cause_in(self, frames: list[FrameType], stats: Stats) -> Origin | None:
        followed = self._thread.follower.active if self._thread.follower else {}
        for frame in frames:
            execution = followed[frame].execution if frame in followed else None
            if execution is None and (statement := statement_in(frame)) is not None:
                execution = Execution(statement, frame, self.marks)
            if execution is not None and (origin := execution.cause(stats, sure=True)) is not None:
                return origin
        return None

    def _checking(self, save: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                self._before_saving((args, kwargs))
            except Fault:  # in a `watch` block
                raise
            except Exception as error:
                self._fail(error)
            return save(*args, **kwargs)

        return wrapper

    def _before_saving(self, saved: object) -> None:
        if not self._is_checking() or isolation.is_diagnosing():
            return
        if (found := self._checker.in_saved(saved, statement_frames(sys._getframe()))) is None:
            return
        if not (self._handler.is_lenient and (reason := _reason_to_go_on(found))):
            self._report(found.finding(), f"the program was about to save {found.model}, which holds it")
        elif not self._has_noted_save:
            self._has_noted_save = True
            self._note(found, f"{found.model} is saved with it. The program {reason}, so it goes on.")

    def _is_alone(self) -> bool:
        """Return whether no framework has seen a model. One that has checks what reaches it."""
        return not self._session.frameworks

    def _is_checking(self) -> bool:
        return not self._is_disabled and self._pid == os.getpid() and self._is_alone()

    def _report(self, finding: Finding, note: str, *, fatal: bool = False, ending: bool = False) -> None:
        finding.notes[:0] = [note] if note else []
        rounds.identify(finding)
        self._is_disabled = True  # also if the user accepts it: all that follows comes from it
        self._handler.handle(Incident(finding, final=True, fatal=fatal, ending=ending))

    def _note(self, found: BadModel, why: str) -> None:
        rounds.identify(finding := found.finding())
        self._handler.note(finding, why)

    def _disable(self) -> None:
        self._is_disabled = True

    def _fail(self, error: Exception) -> None:
        _native.stop_following()
        self._thread.follower = None
        if not isinstance(error, RecursionError):  # the program is near its limit, and the next warning may be fine
            self._guard.fail(error)


def _reason_to_go_on(found: BadModel) -> str:
    """Return why the program may yet deal with a bad model that it is saving, or "" if nothing shows that."""
    if found.attempt is not None:
        return "trains several models"
    return "can go back to earlier weights" if found.can_roll_back else signs_at(Place.here(), copied=True).reason


def _tested_before(statement: Statement, frame: FrameType) -> list[Any]:
    """Return the values that the condition of a `raise` or `assert` reads, if it met a bad value or looks for one."""
    script, flows = statement.script, learning_in(statement.script).flows
    tests = [node.test for node in script.around(statement.node)[-2:] if isinstance(node, ast.If | ast.Assert)]
    values = [variable(frame, name) for test in tests for name in syntax.names_read(test)]
    read = set().union(*map(flows.reads, tests))
    earlier = [node for effect in flows.effects if effect.writes & read for node in effect.nodes]
    calls = (node for node in (*earlier, *(n for test in tests for n in ast.walk(test))) if isinstance(node, ast.Call))
    is_bad_number = any(isinstance(value, float) and not math.isfinite(value) for value in values)
    return values if is_bad_number or not TESTS.isdisjoint(map(script.library_name, calls)) else []
