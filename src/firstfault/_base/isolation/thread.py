"""Runs work on a new thread under a time limit, either in an isolated child or guarded in the program itself."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from firstfault._base import source
from firstfault._base.isolation.output import silenced

Result = TypeVar("Result")
Tell = Callable[[str, object], None]  # sets a field of the outcome

OUT_OF_TIME = "it ran out of time"
_UNWIND_SECONDS = 20.0
# PyTorch frees a graph by recursion once Python has seen its nodes.
_STACK_BYTES = 512 << 20


class _OutOfTime(BaseException):
    """Ends work that has passed its time limit."""


class NotRepeatable(Exception):
    """Says that the function given to `guarded` was abandoned before a lasting effect, or ran out of time."""


class DiagnosisThread(threading.Thread):
    """Runs a diagnosis. A new thread has none of the program's modes, and an OpenMP pool that works after a fork."""

    def __init__(self, body: Callable[[], None]) -> None:
        super().__init__(target=body, name="firstfault", daemon=True)
        self.errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # for the waiting thread

    def start(self) -> None:
        """Start with a large stack, or with the usual one if there is no room for that."""
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return super().start()
        except RuntimeError:
            pass
        finally:
            threading.stack_size(usual)
        return super().start()


def is_diagnosing() -> bool:
    """Return whether the calling thread runs a diagnosis."""
    return isinstance(threading.current_thread(), DiagnosisThread)


def under_guard(work: Callable[[], Iterator[Result]], writable: list[str]) -> Iterator[Result]:
    """Yield the results of `work` until it tries something that would last."""
    from firstfault._base.isolation.guard import Abandoned, ThreadGuard

    guard = ThreadGuard(list(writable))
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


def run_on_thread(work: Callable[[], Iterator[Result]], tell: Tell, time_limit: float) -> None:
    """Tell each result of `work`, and then its failure or None. Meanwhile, run the errands of its thread."""

    def body() -> None:
        try:
            with source.as_called_from(frames):
                for result in work():
                    tell("result", result)
            tell("failure", None)
        except _OutOfTime:
            tell("failure", OUT_OF_TIME)
        except NotRepeatable as error:
            tell("failure", str(error))
        except BaseException as error:
            tell("failure", f"{type(error).__name__}: {error}")
        finally:
            thread.errands.put(None)

    frames, thread = source.program_frames(), DiagnosisThread(body)
    with silenced(is_diagnosing):
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            body()
            return
        deadline = time.monotonic() + time_limit
        try:
            while errand := thread.errands.get(timeout=max(deadline - time.monotonic(), 0)):
                errand()
        except BaseException as error:  # an exception lets it put back what it has changed
            tell("failure", OUT_OF_TIME)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_OutOfTime))
            if not isinstance(error, queue.Empty):
                raise
        finally:
            thread.join(_UNWIND_SECONDS)
