"""Limits the time for which a stream is read again. A stream may be endless, or wait for data that never comes."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from firstfault._base import isolation
from firstfault._base.isolation.child import adopt_databases

Result = TypeVar("Result")

SECONDS_TO_READ = 60.0
STALL_SECONDS = 5.0
_BUSY_SHARE = 0.01  # of a core
_POLL_SECONDS = 0.25


class Unreadable(Exception):
    """Says why a stream did not give its records again."""


class _Interrupted(BaseException):
    """Ends a read that has been given up. The stream's own `except Exception` must not catch it."""


class _Reader(isolation.DiagnosisThread):
    """Reads a stream, and counts the records that it has got."""

    records = 0


def counted(records: Iterable[Result]) -> Iterator[Result]:
    """Yield the records, and tell `within` that the stream is alive."""
    thread = threading.current_thread()
    for record in records:
        if isinstance(thread, _Reader):
            thread.records += 1
        yield record


def within(seconds: float, read: Callable[[], Result]) -> Result:
    """Call `read` on a thread, and return or raise what it does. Only for an isolated child.

    Raises Unreadable if it takes longer, or is idle and gets no record, as when it waits for a queue.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    owner = threading.get_ident()

    def body() -> None:
        try:
            adopt_databases(owner)
            results.append(read())
        except BaseException as error:
            errors.append(error)

    (reader := _Reader(body)).start()
    reason = _wait_for(reader, seconds)
    if reason:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(reader.ident or 0), ctypes.py_object(_Interrupted))
        reader.join(_POLL_SECONDS)
    adopt_databases(reader.ident or 0)
    if reason:
        raise Unreadable(reason)
    if errors:
        raise errors[0] if isinstance(errors[0], Exception) else Unreadable("it exited")
    return results[0]


def _wait_for(reader: _Reader, seconds: float) -> str:
    """Wait until the thread ends. Return why it is to be given up, if it is."""
    began = alive_at = time.monotonic()
    records, used = 0, time.process_time()
    while reader.is_alive():
        if (now := time.monotonic()) - began > seconds:
            return f"reading it as far as this batch takes more than {seconds:g} seconds"
        if reader.records != records or time.process_time() - used > _BUSY_SHARE * STALL_SECONDS:
            records, used, alive_at = reader.records, time.process_time(), now
        elif now - alive_at > STALL_SECONDS:
            return "it waits for data, as from a queue or a socket"
        reader.join(_POLL_SECONDS)
    return ""
