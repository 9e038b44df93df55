"""Runs work in a forked child whose writes are redirected, and listens for its results."""

import contextlib
import gc
import os
import queue
import re
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from firstfault import _native
from firstfault._base import debug, linux
from firstfault._base.child_process import ChildProcess, send
from firstfault._base.isolation.thread import OUT_OF_TIME, DiagnosisThread, Tell, run_on_thread

Work = Callable[[], Iterator[object]]

# A child that uses no processor time for this long waits for a lock, or a peer, that did not survive the fork.
STALL_LIMIT = 20.0
is_child = False
_forking = threading.local()


class NoChild(Exception):
    """Says that no process could be started."""


def is_forking() -> bool:
    """Return whether the new process is one of ours, in a handler that runs after a fork."""
    return getattr(_forking, "now", False)


@contextlib.contextmanager
def forking() -> Iterator[None]:
    """Mark the forks that this thread makes in the block as ours."""
    _forking.now = True
    try:
        yield
    finally:
        _forking.now = False


def run_in_child(work: Work, tell: Tell, writable: list[str], time_limit: float) -> None:
    """Tell each result of `work`, and its failure or None. Raises NoChild.

    A child would inherit a guarded thread's filter, so the thread that waits for that one does the forking.
    """
    if not isinstance(thread := threading.current_thread(), DiagnosisThread):
        _fork_and_listen(work, tell, writable, time_limit)
        return
    has_run: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def errand() -> None:
        forked = False
        try:
            with debug.tolerate():  # it unpickles the program's objects
                _fork_and_listen(work, tell, writable, time_limit)
                forked = True
        finally:
            has_run.put(forked)

    thread.errands.put(errand)
    if not has_run.get():
        raise NoChild


def _fork_and_listen(work: Work, tell: Tell, writable: list[str], time_limit: float) -> None:
    from firstfault._base.isolation.child import scratch_folder

    scratch = scratch_folder()
    try:
        reader, writer = os.pipe()
    except OSError:
        raise NoChild from None
    gc.collect(1)  # else the child would finalise the program's garbage, which may wait for a thread
    with forking(), _without_fork_warning():
        pid, redirected = _native.fork_isolated(writer, os.fsencode(scratch), list(map(os.fsencode, writable)))
    if pid == 0:
        try:
            _be_child(work, writer, redirected, writable, time_limit)
        finally:
            os._exit(0)
    os.close(writer)
    child = ChildProcess(pid)
    try:
        if pid < 0:
            raise NoChild
        _listen(reader, child, tell, time_limit)
    finally:
        os.close(reader)
        if pid > 0:
            child.end()
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _without_fork_warning() -> Iterator[None]:
    """Hide JAX's warning about a fork that the program did not make. `catch_warnings` would make others repeat."""
    filters: Any = warnings.filters
    filters.insert(0, ignored := ("ignore", re.compile(r"os\.fork\(\) was called"), RuntimeWarning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(ignored)


def _be_child(work: Work, writer: int, redirected: bool, writable: list[str], time_limit: float) -> None:
    from firstfault._base.isolation import child

    global is_child
    is_child = True
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)  # a full collection would copy the program's whole heap
    # The program's handlers save checkpoints and requeue jobs, which must happen once.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    linux.volunteer_for_oom()
    if not redirected:
        child.refuse_writes(writable)
    owner = threading.get_ident()

    def work_as_owner() -> Iterator[object]:
        child.adopt_databases(owner)
        return work()

    run_on_thread(work_as_owner, lambda name, value: send(writer, (name, value)), time_limit)


def _listen(reader: int, child: ChildProcess, tell: Tell, time_limit: float) -> None:
    busy_at, ticks, is_late = 0.0, None, False

    def gives_up() -> bool:
        nonlocal busy_at, ticks, is_late
        if ticks != (ticks := linux.processor_ticks(child.pid)) or ticks is None:
            busy_at = child.seconds
        is_late = child.seconds > time_limit or child.seconds - busy_at > STALL_LIMIT
        return is_late

    for name, value in child.listen(reader, gives_up, poll_ms=1000):
        tell(name, value)
        if name == "failure":
            return
    tell("failure", OUT_OF_TIME if is_late else "the process that ran it died, perhaps for lack of memory")
