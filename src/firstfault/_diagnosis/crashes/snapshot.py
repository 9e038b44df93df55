"""Makes copies of a process that holds a dataset, which test a sample when the launcher asks.

The parent of a worker outlives it, and is copied only then. A process that loads its own samples is copied beforehand,
which alone serves after SIGKILL. That copy leaves when it costs too much memory, and the process is then copied late:
at its crash, hang or exit.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base import crash_log, isolation, linux
from firstfault._diagnosis.crashes import ipc

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.experiment import Subject

# A copy keeps the old contents of each page that the program changes. It may hold this much, and this share of the
# program's own memory.
FREE_BYTES = 15 << 20
MEMORY_SHARE = 0.025
# Copying may take this long at first, and then this share of the run's time.
FREE_SECONDS = 0.1
SHARE = 0.003
# A copy may spend this long, and this share of its life, on measuring its memory.
_FREE_WEIGHING_SECONDS, _WEIGHING_SHARE = 0.1, 0.02
_COPIED_BYTES_A_SECOND = 2e9  # how fast a thread makes the kernel copy pages
_LEAST_POLL_SECONDS, _POLL_SECONDS = 0.004, 0.1
_LATE_SECONDS = 5.0  # a late copy waits this long for a question, unless the program has died


class ForkedSnapshot:
    """Keeps one copy that knows the loaders of this process, for as long as that costs next to nothing."""

    def __init__(self, subjects: Callable[[], dict[str, Subject]]) -> None:
        self.due = math.inf  # when `renew` is next to be called
        self._subjects, self._owner = subjects, os.getpid()
        self._created = self._copied = time.monotonic()
        self._spent = self._cost = 0.0
        self._known: set[str] = set()
        self._copy: tuple[int, int] | None = None  # its id and start time
        self._allowance = 0

    def refresh(self, loader: str) -> None:
        """Make a new copy if this loader is new or the last copy is old, and time and memory allow."""
        _native.copy_on_request(self._be_late_copy)
        is_new, age = loader not in self._known, time.monotonic() - self._copied
        if is_new or age * SHARE >= 3 * self._cost:
            self._replace()

    def renew(self) -> None:
        """Make a new copy if the last has left, and time and memory allow."""
        now = time.monotonic()
        self.due = now + min(now - self._copied, _POLL_SECONDS)  # the first steps change the most
        if not self._has_copy():
            self._replace()

    def _has_copy(self) -> bool:
        return self._copy is not None and linux.is_alive(*self._copy)

    def _replace(self) -> None:
        if self._copy is not None and not self._has_copy():  # the program has had to copy that many pages
            self._copy, self._spent = None, self._spent + self._allowance / _COPIED_BYTES_A_SECOND
        if (now := time.monotonic()) < (affordable := self._created + (self._spent - FREE_SECONDS) / SHARE):
            self.due = affordable
            return
        held, size = self._subjects(), linux.anonymous_bytes()
        if linux.available_bytes() > size:  # even if every page were to change
            if self._copy is not None:
                with contextlib.suppress(OSError):
                    os.kill(self._copy[0], signal.SIGKILL)
            self._allowance = int(FREE_BYTES + MEMORY_SHARE * size)
            pid = _in_copy(
                functools.partial(_native.copy_aside, self._allowance // 2),
                lambda: self._stand_by(held),
                role="snapshot",
                parent=self._owner,
            )
            self._copy = (pid, vitals[0]) if (vitals := linux.vitals(pid)) else None
        self._known, self._copied = set(held), time.monotonic()
        self._cost, self.due = self._copied - now, self._copied + _LEAST_POLL_SECONDS
        self._spent += self._cost

    def _stand_by(self, subjects: dict[str, Subject]) -> None:
        memory, look_at = _UnsharedMemory(self._owner, self._allowance), 0.0
        while (room := memory.room()) > 0:
            if (now := time.monotonic()) >= look_at:
                look_at = now + _POLL_SECONDS
                if not crash_log.is_attended():
                    return
                self._answer_if_asked(subjects, late=False)
            time.sleep(min(max(room / _COPIED_BYTES_A_SECOND, _LEAST_POLL_SECONDS), _POLL_SECONDS))

    def _be_late_copy(self) -> None:
        def work() -> None:
            subjects, give_up = self._subjects(), time.monotonic() + _LATE_SECONDS
            while crash_log.is_attended() and (time.monotonic() < give_up or not linux.memory_usage(self._owner)):
                served = self._known if self._has_copy() else ()
                if self._answer_if_asked({name: subjects[name] for name in subjects if name not in served}, late=True):
                    return
                time.sleep(_POLL_SECONDS)

        _in_copy(_native.adopt_copy, work, role="snapshot", parent=self._owner, late=True)

    def _answer_if_asked(self, subjects: dict[str, Subject], *, late: bool) -> bool:
        if question := ipc.take(crash_log.folder, "question", self._owner, lambda asked: asked["loader"] in subjects):
            _answer(self._owner, question, subjects[question["loader"]], {"late": late})
        return question is not None


class _UnsharedMemory:
    """Tells a copy how much more memory it may come to hold alone.

    Measuring that walks every page. In between, the program's page faults and changes of size put a bound on it.
    """

    def __init__(self, owner: int, allowance: int) -> None:
        self._owner, self._allowance = owner, allowance
        self._began = self._weigh_at = time.monotonic()
        self._spent = 0.0
        self._bound = 0
        self._usage = linux.memory_usage(owner)

    def room(self) -> float:
        """Return the bytes that are left. There is no limit once the program is dead, as all then belongs to us."""
        before, usage = self._usage, linux.memory_usage(self._owner)
        if before is None or usage is None:
            return math.inf
        self._usage = usage
        self._bound += usage[0] - before[0] + abs(usage[1] - before[1])
        if (now := time.monotonic()) < self._weigh_at and self._bound < self._allowance:
            return self._allowance - self._bound
        if self._spent > _FREE_WEIGHING_SECONDS + (now - self._began) * _WEIGHING_SHARE:
            return 0
        started = time.process_time()
        self._bound = linux.unshared_bytes()
        cost = time.process_time() - started
        self._spent, self._weigh_at = self._spent + cost, now + cost / SHARE
        return math.inf if linux.memory_usage(self._owner) is None else self._allowance - self._bound


def answer_for(pid: int, subject: Callable[[], Subject], context: dict[str, Any]) -> None:
    """Answer the launcher's question about a worker, if there is one."""
    if not (question := ipc.take(crash_log.folder, "question", pid)):
        return

    def work() -> None:
        _answer(pid, question, subject(), {"context": context})

    if _in_copy(functools.partial(_native.copy_aside, sys.maxsize), work, role="tester", parent=os.getpid()) < 0:
        ipc.post(crash_log.folder, "answer", pid, {"context": context, "failure": "no process could be started"})


def _in_copy(copy: Callable[[], int], work: Callable[[], None], **about: object) -> int:
    """Do the work in the process that `copy` makes, and return its id, or -1 if there is none."""
    crash_log.copying = True
    with isolation.forking():
        if (pid := copy()) == 0:
            try:
                gc.disable()  # collecting would touch every object's page, and run the program's finalizers
                sys.settrace(None)
                sys.setprofile(None)
                linux.volunteer_for_oom()
                if crash_log.open_crash_log(**about):
                    signal.alarm(0)  # from here on the launcher can end it
                    work()
            finally:
                os._exit(0)
    crash_log.copying = False
    return pid


def _answer(pid: int, question: dict[str, Any], subject: Subject, answer: dict[str, Any]) -> None:
    try:
        if question["loader"] is not None:
            from firstfault._diagnosis.crashes.experiment import Experiment

            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, children cannot be waited for
            _use_one_blas_thread()
            Experiment(subject, question, answer).run()
    except Exception as error:
        answer["failure"] = f"{type(error).__name__}: {error}"
    ipc.post(crash_log.folder, "answer", pid, answer)


def _use_one_blas_thread() -> None:
    """Limit OpenBLAS to one thread. A copy has none of its other threads, and would wait for them for ever."""
    import ctypes

    for path in [library for library in linux.loaded_libraries() if "openblas" in library]:
        for name in (f"{start}openblas_set_num_threads{end}" for start in ("", "scipy_") for end in ("", "64_")):
            with contextlib.suppress(OSError, AttributeError):
                getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), name)(1)
