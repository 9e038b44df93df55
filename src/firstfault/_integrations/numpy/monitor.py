"""The one object per session that hears NumPy's warnings, has their values followed, and tells of a fault."""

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
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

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
from firstfault._integrations.numpy.budget import LONGEST_PURSUIT, Budget
from firstfault._integrations.numpy.checks import endings
from firstfault._integrations.numpy.checks.endings import Endings, Infection
from firstfault._integrations.numpy.diagnose import causes
from firstfault._integrations.numpy.diagnose.rerun import RoundStart
from firstfault._integrations.numpy.execution import Execution
from firstfault._integrations.numpy.follower import Follower
from firstfault._integrations.numpy.marks import Marks, Origin, earliest
from firstfault._integrations.numpy.saving import Savers
from firstfault._native import LineEvent, Stats
from firstfault._runtime import integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_FOR_EVER = 1e6  # seconds
_NAMES_NAN = re.compile(r"(?<![a-z])(is_?)?(nans?|infs?|(non-?|in)?finite|infinity|converge)(?![a-z])", re.IGNORECASE)


@dataclass
class _Pursuit:
    follower: Follower
    site: int
    limit: float
    spent: float = 0.0


class Adapter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._handler = FaultHandler(session)
        self._savers = Savers(self._before_saving)
        self._begin()

    def _begin(self) -> None:
        self.marks = Marks()
        self._endings, self._budget = Endings(self.marks), Budget()
        self._local = threading.local()
        self._pid = os.getpid()
        self._resting = False
        self._has_noted_save = False

    def heard(self, message: str, site: int, frame: FrameType) -> float:
        """Gives the seconds for which this site is not to be heard again."""
        if isolation.is_diagnosing():
            return 0.0
        if self._pid != os.getpid():
            self._begin()
        try:
            return _FOR_EVER if self._resting else self._budget.pause(site) or self._pursue(message, site, frame)
        except Exception as error:
            self._broke(error)
            return _FOR_EVER

    def adopt(self, value: object, site: int, told: Callable[[], Finding]) -> None:
        frames = statement_frames(sys._getframe())
        if self._resting or self._budget.pause(site) or not frames or (statement := statement_in(frames[0])) is None:
            return
        began = time.perf_counter()
        at = source.frame_at(frames[0].f_code, frames[0].f_lasti)
        birth = Origin("", _native.Stack.capture(source.loop_variables), notes.current, None, statement, at, "", told)
        for each, stats in _native.bad_values_in(value):
            self.marks.put(each, birth)
            self.marks.remember(stats, birth)
        if (pursuit := self._follow(sys._getframe(), site, birth.serial)) is not None:
            pursuit.follower.receives(value, frames[0])
        self._budget.charge(site, time.perf_counter() - began, idle=True)

    def on_event(self, event: LineEvent, frame: FrameType, value: Any) -> FrameType | None:
        pursuit: _Pursuit | None = getattr(self._local, "pursuit", None)
        if pursuit is None or self._resting or self._pid != os.getpid():
            _native.stop_following()
            return None
        began = time.perf_counter()
        try:
            skipped = None if event is LineEvent.tired else pursuit.follower.on_event(event, frame, value)
            pursuit.spent += LONGEST_PURSUIT if event is LineEvent.tired else time.perf_counter() - began
            if pursuit.spent >= pursuit.limit or not pursuit.follower.has_work():
                self._let_be()
        except Exception as error:
            self._broke(error)
            return None
        return skipped

    def left(self, frame: FrameType) -> None:
        if self._is_alone() and self.marks:
            self._endings.left(frame)

    def kept(self) -> None:
        if self._is_alone():
            self._savers.wrap()

    def origin_of(self, values: object, stack: list[Frame], all_of_them: bool) -> Finding | None:
        bad = _native.bad_values_in(values)
        births = [self.marks.of(value) for value, _ in bad]
        if all_of_them and None in births:
            return None
        frames = statement_frames(sys._getframe())
        birth = earliest(births)
        # What a statement converts on its way to the model has no mark yet.
        if birth is None and bad:
            birth = self._cause_in(frames[:1], bad[0][1])
        infection = Infection(birth, "") if birth else endings.leading_to(stack, frames, self.marks)
        return None if infection is None else infection.finding()

    def origin_of_copies(self, arrays: object) -> Finding | None:
        birth = earliest(self.marks.of_twin(stats) for _, stats in _native.bad_values_in(arrays))
        return None if birth is None else dataclasses.replace(causes.finding_of(birth), confidence="inferred")

    def examine(self, error: BaseException) -> None:
        """Blame a marked value for a failed check of the program's, or for a library's error that speaks of NaN."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        frames = [frame for frame in reversed(frames) if source.is_users(frame.f_code.co_filename)]
        frames = [frame for frame in frames if statement_in(frame)]  # not Cython's
        statement = statement_in(frames[0]) if frames else None
        if self._resting or statement is None or self._session.has_fault:
            return
        if isinstance(statement.node, ast.Raise | ast.Assert):
            tested = _tested_before(statement, frames[0])
            if not tested:
                return
        elif isinstance(error, LookupError | NameError | AttributeError) or not _NAMES_NAN.search(str(error)):
            return  # the text of these holds the program's own names
        else:
            tested = []
        birth = self.marks.within(tested) or self._cause_in(frames, Stats(1, nan=1))
        infection = Infection(birth, "") if birth else self._endings.verdict()
        if infection is not None and any(learning_in(each.script).trains for each in map(statement_in, frames) if each):
            line = str(error).strip().partition("\n")[0][:200]
            self._convict(infection.finding(), f"it made the program raise {type(error).__name__}: {line}", fatal=True)

    def finish(self) -> None:
        try:
            self._let_be()
            if self._resting or self._pid != os.getpid() or not self._is_alone() or self._session.has_fault:
                return
            if (infection := self._endings.verdict()) is not None:
                if self._handler.is_lenient and (infection.attempt or is_under_search(Place.here())):
                    self._note(infection, "This training was one of several.")
                else:
                    self._convict(infection.finding(), f"it is still in {infection.model} at the end", ending=True)
            elif not self._session.is_block and (finding := endings.unheard()) is not None:
                self._convict(finding, "", ending=True)
        finally:
            self._resting = True
            self._savers.unwrap()
            self._endings = Endings(self.marks)  # which lets go of the program's frames

    def _pursue(self, message: str, site: int, frame: FrameType) -> float:
        frames = statement_frames(frame)
        if not frames or (statement := statement_in(frames[0])) is None:
            return _FOR_EVER
        began = time.perf_counter()
        inner, library = frame, ""
        while not source.is_users(inner.f_code.co_filename) and inner.f_back is not None:
            inner, library = inner.f_back, inner.f_code.co_name
        stack, at = _native.Stack.capture(source.loop_variables), source.frame_at(inner.f_code, inner.f_lasti)
        steps = integration.steps()
        birth = Origin(message, stack, notes.current, steps, statement, at, library)
        if message.startswith("overflow") and self._is_alone():
            birth.round_start = RoundStart.find(frames)
        birth.looped = any(each and each.repeats for each in map(statement_in, frames))
        if (pursuit := self._follow(frame, site, birth.serial)) is None:
            return LONGEST_PURSUIT
        pursuit.follower.warned(birth, frames[0])
        self._budget.charge(site, time.perf_counter() - began, idle=True)
        return 0.0

    def _follow(self, frame: FrameType, site: int, since: int) -> _Pursuit | None:
        if (pursuit := getattr(self._local, "pursuit", None)) is None:
            self._endings.review()
            pursuit = _Pursuit(Follower(self, since), site, self._budget.pursuit())
        elif not self._budget.knows(site):  # a new site is owed a whole pursuit of its own
            pursuit.limit = pursuit.spent + self._budget.pursuit()
        self._local.pursuit = pursuit if pursuit.follower.join(frame) else None
        return self._local.pursuit  # type: ignore[no-any-return]

    def _let_be(self) -> None:
        pursuit, self._local.pursuit = getattr(self._local, "pursuit", None), None
        _native.stop_following()
        if pursuit is None:
            return
        follower, began = pursuit.follower, time.perf_counter()
        if self.marks.any_alive(follower.since):
            if self._is_alone():
                self._endings.lose(follower.frames)
            if threading.current_thread() is not threading.main_thread():
                _native.call_in_main_thread(lambda: self._take_over(pursuit.site, follower.since))
        self._budget.charge(pursuit.site, pursuit.spent + time.perf_counter() - began, idle=not follower.kept)

    def _take_over(self, site: int, since: int) -> None:
        """A client's thread has ended with a marked value, which is now on its way to the server's."""
        if not self._resting and statement_frames(frame := sys._getframe(2)):
            self._follow(frame, site, since)

    def _cause_in(self, frames: list[FrameType], stats: Stats) -> Origin | None:
        pursuit: _Pursuit | None = getattr(self._local, "pursuit", None)
        for frame in frames:
            execution = pursuit.follower.execution_in(frame) if pursuit else None
            if execution is None and (statement := statement_in(frame)) is not None:
                execution = Execution(statement, frame, self.marks)
            if execution is not None and (birth := execution.cause(stats, sure=True)) is not None:
                return birth
        return None

    def _before_saving(self, saved: object) -> None:
        try:
            if self._resting or self._pid != os.getpid() or not self._is_alone() or isolation.is_diagnosing():
                return
            if (infection := self._endings.in_saved(saved, statement_frames(sys._getframe()))) is None:
                return
            if self._handler.is_lenient and (reason := _reason_to_go_on(infection)):
                if not self._has_noted_save:
                    self._has_noted_save = True
                    self._note(infection, f"{infection.model} is saved with it. The program {reason}, so it goes on.")
                return
            finding = infection.finding()
        except Fault:  # under --fail-on, in a `watch` block
            raise
        except Exception as error:
            return self._broke(error)
        self._convict(finding, f"the program was about to save {infection.model}, which holds it")

    def _is_alone(self) -> bool:
        """A framework that has seen a model judges what reaches it."""
        return not self._session.frameworks

    def _convict(self, finding: Finding, note: str, *, fatal: bool = False, ending: bool = False) -> None:
        finding.notes[:0] = [note] if note else []
        rounds.identify(finding)
        self._resting = True  # also if it is accepted: all that follows is its echo
        self._handler.handle(Incident(finding, final=True, fatal=fatal, ending=ending))

    def _note(self, infection: Infection, why: str) -> None:
        rounds.identify(finding := infection.finding())
        self._handler.note(finding, why)

    def _broke(self, error: Exception) -> None:
        _native.stop_following()
        self._local.pursuit = None
        if not isinstance(error, RecursionError):
            self._resting = True
            self._session.failed("numpy", error)


def _reason_to_go_on(infection: Infection) -> str:
    """Return why the program may yet deal with a bad model that it is saving, or "" if nothing shows that."""
    if infection.attempt is not None:
        return "trains several models"
    if infection.can_roll_back:
        return "can go back to earlier weights"
    return signs_at(Place.here(), copied=True).reason


def _tested_before(statement: Statement, frame: FrameType) -> list[Any]:
    """Return the values that the condition of a `raise` or `assert` reads, if it met a bad value or looks for one."""
    script, flows = statement.script, learning_in(statement.script).flows
    tests = [each.test for each in script.around(statement.node)[-2:] if isinstance(each, ast.If | ast.Assert)]
    values = [variable(frame, name) for test in tests for name in syntax.names_read(test)]
    read = set().union(*map(flows.reads, tests))
    earlier = [node for effect in flows.effects if effect.writes & read for node in effect.nodes]
    calls = (node for node in (*earlier, *(n for test in tests for n in ast.walk(test))) if isinstance(node, ast.Call))
    is_bad_number = any(isinstance(value, float) and not math.isfinite(value) for value in values)
    return values if is_bad_number or not TESTS.isdisjoint(map(script.library_name, calls)) else []
