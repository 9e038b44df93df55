"""Makes copies of a process that holds a dataset, which test a sample when the launcher asks.

The parent of a worker outlives it, and is copied only then. A process that loads its own samples is copied beforehand.
"""

from __future__ import annotations

import contextlib
import gc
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

# A copy keeps the old contents of each page that the program changes. Past this much, it leaves.
MOST_UNSHARED_BYTES = 256 << 20
# Copying may take this long at first, and then this share of the run's time.
FREE_SECONDS = 0.2
SHARE = 0.003
_POLL_SECONDS = 0.1


class ForkedSnapshot:
    """Keeps one copy that knows the loaders of this process, for as long as that costs next to nothing."""

    def __init__(self) -> None:
        self._created = self._copied = time.monotonic()
        self._spent = self._cost = 0.0
        self._known: set[str] = set()

    def refresh(self, loader: str, subjects: Callable[[], dict[str, Subject]]) -> None:
        """Make a new copy if this loader is new or the last copy is old, and time and memory allow."""
        now = time.monotonic()
        if loader in self._known and (now - self._copied) * SHARE < 3 * self._cost:
            return
        if self._spent > FREE_SECONDS + (now - self._created) * SHARE:
            return
        held = subjects()
        if linux.available_bytes() > linux.anonymous_bytes():  # even if every page were to change
            owner = os.getpid()
            _in_copy("snapshot", lambda: _await_questions(owner, held))
        self._known, self._copied = set(held), time.monotonic()
        self._cost = self._copied - now
        self._spent += self._cost


def answer_for(pid: int, subject: Callable[[], Subject], context: dict[str, Any]) -> None:
    """Answer the launcher's question about a worker, if there is one."""
    question = ipc.take(crash_log.folder, "question", pid)
    if question and not _in_copy("tester", lambda: _answer(pid, question, subject(), {"context": context})):
        ipc.post(crash_log.folder, "answer", pid, {"context": context, "failure": "no process could be started"})


def _in_copy(role: str, work: Callable[[], None]) -> bool:
    owner = os.getpid()
    crash_log.copying = True
    with isolation.forking():
        copy = _native.copy_aside()
        if copy == 0:
            try:
                gc.disable()  # collecting would touch every object's page, and run the program's finalizers
                sys.settrace(None)
                sys.setprofile(None)
                linux.volunteer_for_oom()
                if crash_log.open_crash_log(role=role, parent=owner):
                    signal.alarm(0)  # from here on the launcher can end it
                    work()
            finally:
                os._exit(0)
    crash_log.copying = False
    return copy > 0


def _await_questions(owner: int, subjects: dict[str, Subject]) -> None:
    weigh_at = 0.0
    while crash_log.is_attended():
        if question := ipc.take(crash_log.folder, "question", owner, lambda asked: asked["loader"] in subjects):
            _answer(owner, question, subjects[question["loader"]], {})
        if (now := time.monotonic()) > weigh_at:
            if linux.unshared_bytes() > MOST_UNSHARED_BYTES:
                return
            weigh_at = now + (time.monotonic() - now) / SHARE
        time.sleep(_POLL_SECONDS)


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
