"""Runs a diagnosis where it cannot hurt the program: in a forked child, or at least on a thread of its own."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import pickle
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from firstfault import linux
from firstfault.crashes.flight import Excused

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


class Bench(threading.Thread):
    """A new thread has none of the program's modes, and an OpenMP pool that works after a fork."""


@dataclass
class Outcome(Generic[Result]):
    result: Result | None = None  # the last that the work yielded
    failure: str | None = None  # why it did not get to its end


def can_fork() -> bool:
    return sys.platform == "linux"


def is_diagnosing() -> bool:
    return isinstance(threading.current_thread(), Bench)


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
    with Excused():
        if fork and can_fork():
            with contextlib.suppress(_NoChild):
                _run_in_child(work, outcome)
                return outcome
        _run_on_thread(work, lambda name, value: setattr(outcome, name, value))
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
        with Excused():
            _run_in_child(lambda: iter([(function(),)]), outcome)
    except _NoChild:
        raise ChildFailed("no process could be started") from None
    if outcome.result is None:
        raise ChildFailed(outcome.failure)
    return outcome.result[0]


def _run_on_thread(work: Callable[[], Iterator[Result]], tell: Callable[[str, object], None]) -> None:
    def body() -> None:
        try:
            for result in work():
                tell("result", result)
            tell("failure", None)
        except _OutOfTime:
            tell("failure", _OUT_OF_TIME)
        except BaseException as error:
            tell("failure", f"{type(error).__name__}: {error}")

    with _silenced():
        thread = Bench(target=body, name="firstfault", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            body()
            return
        thread.join(TIME_LIMIT)
        if thread.is_alive():  # an exception lets it put back what it has changed
            tell("failure", _OUT_OF_TIME)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_OutOfTime))
            thread.join(STALL_LIMIT)


class _NoChild(Exception):
    pass


def _run_in_child(work: Callable[[], Iterator[Result]], outcome: Outcome[Result]) -> None:
    try:
        reader, writer = os.pipe()
    except OSError:
        raise _NoChild from None
    gc.collect(1)  # else the child would finalise the program's garbage, which may own threads, sockets or files
    try:
        with forking(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which STALL_LIMIT answers
            child = os.fork()
    except (OSError, RuntimeError):
        os.close(reader)
        os.close(writer)
        raise _NoChild from None
    if child == 0:
        try:
            _be_child(work, writer)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        _listen(reader, child, outcome)
    finally:
        os.close(reader)
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _be_child(work: Callable[[], Iterator[Result]], writer: int) -> None:
    global _is_child
    _is_child = True
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)  # a full collection would copy the program's whole heap
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    # The program's handlers save checkpoints and requeue jobs, which must happen once.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    linux.volunteer_for_oom()
    with open(writer, "wb") as pipe:

        def tell(name: str, value: object) -> None:
            message = pickle.dumps((name, value))
            pipe.write(len(message).to_bytes(_HEADER, "little") + message)
            pipe.flush()

        _run_on_thread(work, tell)


def _listen(reader: int, child: int, outcome: Outcome[Result]) -> None:
    outcome.failure = "the process that ran it died, perhaps for lack of memory"
    started = busy_at = time.monotonic()
    ticks = None
    received = b""
    poller = select.poll()
    poller.register(reader)
    while True:
        if poller.poll(1000):
            if not (chunk := os.read(reader, 1 << 16)):
                return
            received += chunk
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER], "little")):
            name, value = pickle.loads(received[_HEADER:end])
            received = received[end:]
            setattr(outcome, name, value)
            if name == "failure":
                return
        now = time.monotonic()
        if ticks != (ticks := linux.processor_ticks(child)) or ticks is None:
            busy_at = now
        if now - started > TIME_LIMIT or now - busy_at > STALL_LIMIT:
            outcome.failure = _OUT_OF_TIME
            return


class _Mute:
    """A stream that drops what the diagnosis writes, and passes on what the program's other threads do."""

    def __init__(self, stream: object) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if is_diagnosing() else int(self.__getattr__("write")(text) or 0)

    def __getattr__(self, name: str) -> Callable[..., int]:
        return getattr(self._stream, name)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _Mute(stream) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
