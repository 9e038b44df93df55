"""Runs the program's code again without effect: in an isolated child, or else on a guarded thread."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import pickle
import queue
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from firstfault import _native
from firstfault._base import linux
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.isolation.output import silenced

Result = TypeVar("Result")

TIME_LIMIT = 900.0
# A child that uses no processor time for this long waits for a lock, or a peer, that did not survive the fork.
STALL_LIMIT = 20.0
_OUT_OF_TIME = "it ran out of time"
_HEADER = 8
_forking = threading.local()
_is_child = False
_writable: list[str] = []


class _OutOfTime(BaseException):
    pass


class ChildFailed(Exception):
    """The function given to `in_child` raised, or its process could not start, died or ran out of time."""


class NotRepeatable(Exception):
    """The function given to `guarded` was abandoned before a lasting effect, or ran out of time."""


class DiagnosisThread(threading.Thread):
    """A new thread has none of the program's modes, and an OpenMP pool that works after a fork."""

    def __init__(self, body: Callable[[], None]) -> None:
        super().__init__(target=body, name="firstfault", daemon=True)
        self.errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # for the waiting thread


@dataclass
class Outcome(Generic[Result]):
    result: Result | None = None  # the last that the work yielded
    failure: str | None = None  # why it did not get to its end


def can_fork() -> bool:
    return sys.platform == "linux"


def is_diagnosing() -> bool:
    return isinstance(threading.current_thread(), DiagnosisThread)


def is_forking() -> bool:
    """For a handler that runs after a fork: whether the new process is one of ours."""
    return getattr(_forking, "now", False)


@contextlib.contextmanager
def forking() -> Iterator[None]:
    _forking.now = True
    try:
        yield
    finally:
        _forking.now = False


@contextlib.contextmanager
def may_write(folder: os.PathLike[str]) -> Iterator[None]:
    """Let the work that starts in this block create `folder` and write in it."""
    _writable.append(path := os.path.realpath(folder))
    try:
        yield
    finally:
        _writable.remove(path)


def run(work: Callable[[], Iterator[Result]], *, fork: bool) -> Outcome[Result]:
    """`work` yields ever better results, so that one is left if it runs out of time or memory."""
    outcome: Outcome[Result] = Outcome()
    with pause_hang_timer():
        if fork and can_fork():
            with contextlib.suppress(_NoChild):
                _run_in_child(work, outcome)
                return outcome
        _run_on_thread(lambda: _guarded(work), lambda name, value: setattr(outcome, name, value))
    return outcome


def in_child(function: Callable[[], Result]) -> Result:
    """Call `function` in an isolated forked child, and return its result, which must be picklable.

    In a process that is such a child already, the function is simply called.
    """
    if _is_child:
        try:
            return function()
        except Exception as error:
            raise ChildFailed(f"{type(error).__name__}: {error}") from error
    outcome: Outcome[tuple[Result]] = Outcome()
    try:
        with pause_hang_timer():
            _run_in_child(lambda: iter([(function(),)]), outcome)
    except _NoChild:
        raise ChildFailed("no process could be started") from None
    if outcome.result is None:
        raise ChildFailed(outcome.failure)
    return outcome.result[0]


def guarded(function: Callable[[], Result]) -> Result:
    """Call `function` in this process on a guarded thread, and return its result or raise its exception."""
    if _is_child or is_diagnosing():
        return function()
    errors: list[Exception] = []

    def work() -> Iterator[tuple[Result] | None]:
        try:
            result = (function(),)
        except Exception as error:
            errors.append(error)
            result = None
        yield result

    outcome = run(work, fork=False)
    if outcome.failure:
        raise NotRepeatable(outcome.failure)
    if outcome.result is None:
        raise errors.pop()
    return outcome.result[0]


def _guarded(work: Callable[[], Iterator[Result]]) -> Iterator[Result]:
    """Yield the results of `work` until it tries something that would last."""
    if _is_child:
        yield from work()
        return
    from firstfault._base.isolation.guard import Abandoned, ThreadGuard

    guard = ThreadGuard(list(_writable))
    with guard.watching():
        try:
            for result in work():
                if guard.reason:  # it was reached after an error that the program never had
                    break
                yield result
        except (Abandoned, Exception):
            if not guard.reason:
                raise
    if guard.reason:
        raise NotRepeatable(guard.reason)


def _run_on_thread(work: Callable[[], Iterator[Result]], tell: Callable[[str, object], None]) -> None:
    def body() -> None:
        try:
            for result in work():
                tell("result", result)
            tell("failure", None)
        except _OutOfTime:
            tell("failure", _OUT_OF_TIME)
        except NotRepeatable as error:
            tell("failure", str(error))
        except BaseException as error:
            tell("failure", f"{type(error).__name__}: {error}")
        finally:
            thread.errands.put(None)

    thread = DiagnosisThread(body)
    with silenced(is_diagnosing):
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            body()
            return
        deadline = time.monotonic() + TIME_LIMIT
        try:
            while errand := thread.errands.get(timeout=max(deadline - time.monotonic(), 0)):
                errand()
        except BaseException as error:  # an exception lets it put back what it has changed
            tell("failure", _OUT_OF_TIME)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_OutOfTime))
            if not isinstance(error, queue.Empty):
                raise
        finally:
            thread.join(STALL_LIMIT)


class _NoChild(Exception):
    pass


def _run_in_child(work: Callable[[], Iterator[Result]], outcome: Outcome[Result]) -> None:
    """A child would inherit a guarded thread's filter, so the thread that waits for that one does the forking."""
    if not isinstance(thread := threading.current_thread(), DiagnosisThread):
        _fork_and_listen(work, outcome)
        return
    has_run: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def errand() -> None:
        forked = False
        try:
            with contextlib.suppress(Exception):
                _fork_and_listen(work, outcome)
                forked = True
        finally:
            has_run.put(forked)

    thread.errands.put(errand)
    if not has_run.get():
        raise _NoChild


def _fork_and_listen(work: Callable[[], Iterator[Result]], outcome: Outcome[Result]) -> None:
    from firstfault._base.isolation.child import scratch_folder

    scratch = scratch_folder()
    try:
        reader, writer = os.pipe()
    except OSError:
        raise _NoChild from None
    gc.collect(1)  # else the child would finalise the program's garbage, which may wait for a thread
    with forking():
        child, redirected = _native.fork_isolated(writer, os.fsencode(scratch), list(map(os.fsencode, _writable)))
    if child == 0:
        try:
            _be_child(work, writer, redirected)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        if child < 0:
            raise _NoChild
        _listen(reader, child, outcome)
    finally:
        os.close(reader)
        if child > 0:
            _end(child)
            shutil.rmtree(scratch, ignore_errors=True)


def _end(child: int) -> None:
    """Kill the child and whatever it started, unless the program has reaped it and its id is free again."""
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _be_child(work: Callable[[], Iterator[Result]], writer: int, redirected: bool) -> None:
    from firstfault._base.isolation import child

    global _is_child
    _is_child = True
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)  # a full collection would copy the program's whole heap
    # The program's handlers save checkpoints and requeue jobs, which must happen once.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    linux.volunteer_for_oom()
    if not redirected:
        child.refuse_writes(_writable)
    owner = threading.get_ident()

    def work_as_owner() -> Iterator[Result]:
        child.adopt_databases(owner)
        return work()

    with open(writer, "wb") as pipe:

        def tell(name: str, value: object) -> None:
            message = pickle.dumps((name, value))
            pipe.write(len(message).to_bytes(_HEADER, "little") + message)
            pipe.flush()

        _run_on_thread(work_as_owner, tell)


def _listen(reader: int, child: int, outcome: Outcome[Result]) -> None:
    outcome.failure = "the process that ran it died, perhaps for lack of memory"
    started = busy_at = time.monotonic()
    ticks = None
    received = bytearray()
    poller = select.poll()
    poller.register(reader)
    while True:
        if poller.poll(1000):
            if not (chunk := os.read(reader, 1 << 16)):
                return
            received += chunk
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER], "little")):
            name, value = pickle.loads(received[_HEADER:end])
            del received[:end]
            setattr(outcome, name, value)
            if name == "failure":
                return
        now = time.monotonic()
        if ticks != (ticks := linux.processor_ticks(child)) or ticks is None:
            busy_at = now
        if now - started > TIME_LIMIT or now - busy_at > STALL_LIMIT:
            outcome.failure = _OUT_OF_TIME
            return
