"""Queues the checks whose values are on their way to the host, and rewinds to the step of one that fails."""

from __future__ import annotations

import abc
import collections
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from firstfault._base.source import Place
from firstfault._integrations.torch.checks import assigned
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_LONGEST = 1024
# A program that gives one false suspicion tends to give more, and a return to the past costs more than waiting.
_EAGER_UPDATES = 64


class DeferredCheck(abc.ABC):
    """A check that is read when the next one with its key is made. By then the device has other work to do."""

    reading: Reading

    def __init__(self, checker: ThreadChecker, key: object) -> None:
        self.checker, self.key = checker, key
        self.moment = checker.tape.snapshot()
        # The tape refers to these weakly, and a function that trains may return before its last check is read.
        self._needed = [*checker.diagnoser.models.values(), *checker.tapes.datasets_in_use()]
        self.buffers = {checks: copies for checks in checker.diagnoser.buffers if (copies := checks.kept()) is not None}

    @abc.abstractmethod
    def accept(self, values: Values) -> bool:
        """Return whether the values are ordinary."""

    @abc.abstractmethod
    def examine(self, values: Values) -> None:
        """Make the full check. The tape, the weights and the place are those of this check's moment."""

    def undone(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that takes back the update that this check is about, if any."""
        return contextlib.nullcontext()


class Backlog:
    """Holds one thread's deferred checks, oldest first."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker = checker
        self.checks: collections.deque[DeferredCheck] = collections.deque()
        self.eager_updates = 0  # updates for which every check is to be made at once

    def add(self, check: DeferredCheck) -> None:
        """Queue a check, and read the last one with the same key."""
        self.checks.append(check)
        self.read(check.key, but=check)

    def read(self, key: object, but: DeferredCheck | None = None) -> None:
        """Read the check with this key, and so all before it."""
        due = next((check for check in self.checks if check.key == key and check is not but), None)
        while due in self.checks or len(self.checks) > _LONGEST:
            if not self._read_first():
                self.read_all()

    def read_all(self) -> None:
        """Read every check."""
        while self.checks:
            self._read_first()

    def _read_first(self) -> bool:
        check = self.checks.popleft()
        if self._checker.diagnoser.is_quiet or check.accept(values := check.reading.wait()):
            return True
        self.eager_updates = _EAGER_UPDATES
        with self._revisiting(check):
            check.examine(values)
        return False

    @contextlib.contextmanager
    def _revisiting(self, check: DeferredCheck) -> Iterator[None]:
        checker, tape, diagnoser = self._checker, self._checker.tape, self._checker.diagnoser
        later = self.checks
        with assigned(self, "checks", collections.deque()), contextlib.ExitStack() as past:
            for other in reversed(later):
                past.enter_context(other.undone())
            for checks in list(diagnoser.buffers):
                copies = next((other.buffers[checks] for other in (check, *later) if checks in other.buffers), None)
                past.enter_context(assigned(checks, "past", copies))
                past.callback(lambda checks: checks.restore() if checker.session.stopped else None, checks)
            checker.later_entries = tape.entries()
            past.callback(checker.later_entries.clear)
            unread = checker.gradients.take_unread()
            past.callback(checker.gradients.unread.extend, unread)
            tape.exchange(check.moment)
            past.callback(tape.exchange, check.moment)
            past.enter_context(Place.of(check.moment.stack.frames(), check.moment.notes).as_here())
            yield
