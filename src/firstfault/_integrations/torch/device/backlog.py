"""Queues the checks whose values are on their way to the host, and rewinds to the step of one that fails."""

from __future__ import annotations

import abc
import collections
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch.checks import assigned
from firstfault._integrations.torch.device import failures
from firstfault._native import TapeSnapshot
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
        self.checker, self.key, self.step = checker, key, checker.context.steps
        self.moment = checker.tape.snapshot()
        # The tape refers to them weakly, and a function that trains may return before its last check is read.
        self._datasets = checker.tapes.datasets_in_use()
        self.buffers = {checks: copies for checks in checker.diagnoser.buffers if (copies := checks.kept()) is not None}

    @property
    def place(self) -> Place:
        """Return where the program was when the check was made."""
        return Place.of(self.moment.stack.frames(), self.moment.notes)

    @abc.abstractmethod
    def accept(self, values: Values) -> bool:
        """Return whether the values are ordinary."""

    @abc.abstractmethod
    def examine(self, values: Values) -> None:
        """Make the full check. The tape and the place are those of this check's moment."""

    def seen(self, values: Values) -> Finding | None:
        """Return the damage that the values show by themselves, without touching the device."""
        return None

    def follows_update(self) -> bool:
        """Return whether the weights were updated just before this check."""
        return False

    def observed(self, message: Message, has_nan: bool, **fields: Any) -> Finding:
        """Return a finding of this check's step and place, with no origin."""
        return finding_of(message, "nan" if has_nan else "inf", "observed", self.place, step=self.step, **fields)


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

    def read_arrived(self) -> None:
        """Read the checks that need no waiting."""
        while self.checks and self.checks[0].reading.has_arrived:
            self._read_first()

    def read_all(self) -> None:
        """Read every check."""
        while self.checks:
            self._read_first()

    def first_seen(self) -> Finding | None:
        """Return the first damage in the values that reached the host before the device failed."""
        arrived = ((check, check.reading.peek()) for check in self.checks)
        return next(filter(None, (check.seen(values) for check, values in arrived if values is not None)), None)

    def _read_first(self) -> bool:
        check = self.checks.popleft()
        try:
            if self._checker.diagnoser.is_quiet or check.accept(values := check.reading.wait()):
                return True
            self.eager_updates = _EAGER_UPDATES
            with self._revisiting(check):
                check.examine(values)
        except RuntimeError as error:
            if failures.is_kernel_failure(error):
                self.checks.appendleft(check)  # for `first_seen`
            raise
        return False

    @contextlib.contextmanager
    def _revisiting(self, check: DeferredCheck) -> Iterator[None]:
        checker, diagnoser, later = self._checker, self._checker.diagnoser, self.checks
        with assigned(self, "checks", collections.deque()), contextlib.ExitStack() as past:
            past.enter_context(assigned(diagnoser, "weights_moved", any(other.follows_update() for other in later)))
            for checks in list(diagnoser.buffers):
                copies = next((other.buffers[checks] for other in (check, *later) if checks in other.buffers), None)
                past.enter_context(assigned(checks, "past", copies))
                past.callback(lambda checks: checks.restore() if checker.session.stopped else None, checks)
            unread = checker.gradients.take_unread()
            past.callback(checker.gradients.unread.extend, unread)
            past.enter_context(rewound(checker, check.moment))
            past.enter_context(check.place.as_here())
            yield


@contextlib.contextmanager
def rewound(checker: ThreadChecker, moment: TapeSnapshot) -> Iterator[None]:
    """Put the tape back to a snapshot until the block ends."""
    with assigned(checker, "later_entries", checker.tape.entries()):
        checker.tape.exchange(moment)
        try:
            yield
        finally:
            checker.tape.exchange(moment)
