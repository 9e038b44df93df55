"""Checks whose values are on their way to the host, and the return to the past when one of them fails."""

from __future__ import annotations

import abc
import collections
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from firstfault._base.source import Place
from firstfault._integrations.torch.hooks import loaders
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_LONGEST = 1024
# A program that gives one false suspicion tends to give more, and a return to the past costs more than waiting.
_WARY_UPDATES = 64


class Check(abc.ABC):
    """It is read when the next check of its lane is made: by then the device has other work to go on with."""

    reading: Reading

    def __init__(self, sentinel: Sentinel, lane: object) -> None:
        self.sentinel, self.lane = sentinel, lane
        self.moment = sentinel.tape.moment()
        # The tape refers to these weakly, and a function that trains may return before its last check is read.
        self._needed = [*sentinel.judge.models.values(), *loaders.datasets_in_use()]
        self.buffers = {watch: copies for watch in sentinel.judge.buffers if (copies := watch.kept()) is not None}

    @abc.abstractmethod
    def accept(self, values: Values) -> bool:
        """Whether the values are ordinary."""

    @abc.abstractmethod
    def examine(self, values: Values) -> None:
        """Make the full check. The tape, the weights and the place are those of this check's moment."""

    def undone(self) -> contextlib.AbstractContextManager[None]:
        """Takes back the update that this check is about, if any."""
        return contextlib.nullcontext()


class Backlog:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel = sentinel
        self.checks: collections.deque[Check] = collections.deque()
        self.wary = 0  # updates for which every check is to be made at once

    def add(self, check: Check) -> None:
        self.checks.append(check)
        self.read(check.lane, but=check)

    def read(self, lane: object, but: Check | None = None) -> None:
        """That lane's check, and so all before it."""
        due = next((each for each in self.checks if each.lane == lane and each is not but), None)
        while due in self.checks or len(self.checks) > _LONGEST:
            if not self._read_first():
                self.read_all()

    def read_all(self) -> None:
        while self.checks:
            self._read_first()

    def _read_first(self) -> bool:
        check = self.checks.popleft()
        if self._sentinel.judge.resting or check.accept(values := check.reading.wait()):
            return True
        self.wary = _WARY_UPDATES
        with self._revisiting(check):
            check.examine(values)
        return False

    @contextlib.contextmanager
    def _revisiting(self, check: Check) -> Iterator[None]:
        sentinel, tape, judge = self._sentinel, self._sentinel.tape, self._sentinel.judge
        later, self.checks = self.checks, collections.deque()
        with contextlib.ExitStack() as past:
            past.callback(setattr, self, "checks", later)
            for each in reversed(later):
                past.enter_context(each.undone())
            for watch in list(judge.buffers):
                watch.past = next((each.buffers[watch] for each in (check, *later) if watch in each.buffers), None)
                past.callback(setattr, watch, "past", None)
                past.callback(lambda watch=watch: sentinel.session.stopped and watch.restore())  # type: ignore[misc]
            sentinel.later_entries = tape.entries()
            past.callback(sentinel.later_entries.clear)
            unread = sentinel.gradients.take_unread()
            past.callback(sentinel.gradients.unread.extend, unread)
            tape.exchange(check.moment)
            past.callback(tape.exchange, check.moment)
            past.enter_context(Place.of(check.moment.stack.frames(), check.moment.notes).as_here())
            yield
