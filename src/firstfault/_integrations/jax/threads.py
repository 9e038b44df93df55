"""Holds each thread's training, and lends it to another thread that is about to save."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from firstfault import _native
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.jax.calls import Call

# A step may be waiting for the thread that saves, so that thread's own wait must end.
_LONGEST_WAIT, _LONGEST_DIAGNOSIS, _POLL = 10.0, 600.0, 0.0005  # seconds
_SHARE_OF_TIME = 0.01  # that waits may take, once one has been in vain
_MOST_RUNNING = 17  # of a queue's calls: the older ones have been waited for
# A callback is part of a step, and Orbax's threads write what was checked at its `save`.
_NO_SAVERS = ("jax._src.callback", "jax._src.compiler", "orbax.", "etils.")


class ThreadState(_native.JitQueue):
    """Holds one thread's training. Its base is the queue of the calls that Python has not been given."""

    pending: Call | None = None  # its results have not been read
    previous: Call | None = None  # under skip, the latest step
    suspect: tuple[Call, Symptom] | None = None  # a bad result that the program has not been seen to use
    stale: int = 0  # the healthy steps since then
    is_paused = False  # another integration watches the thread
    _diagnoses = 0  # under way
    _gave_up_at = -float("inf")

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()  # held for as long as it is lent

    @property
    def is_checked(self) -> bool:
        """Return whether a save has nothing to wait for, unless the thread is busy."""
        return not (self.pending or self.length or (self.suspect and not self.stale))

    def wait_for_return(self) -> None:
        """Wait for the thread that has borrowed this state. C++ calls it."""
        with self.lock:
            pass

    @contextlib.contextmanager
    def diagnosing(self) -> Iterator[None]:
        """Have another thread's save wait for the whole of a block, as a fault may come of it."""
        self._diagnoses += 1
        try:
            yield
        finally:
            self._diagnoses -= 1

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Keep its own thread from making another call. Yield whether its steps can be checked, with no wait."""
        if not self.lock.acquire(timeout=_LONGEST_DIAGNOSIS):
            yield False
            return
        try:
            self.is_lent = True
            yield self._wait_until_still()
        finally:
            self.is_lent = False
            self.lock.release()

    def _wait_until_still(self) -> bool:
        began = since = time.monotonic()
        patience = min(_LONGEST_WAIT, _SHARE_OF_TIME * (began - self._gave_up_at))
        while not self.is_paused:
            if not self.is_busy and self._is_ready():
                return True
            now = time.monotonic()
            if self._diagnoses and now - began < _LONGEST_DIAGNOSIS:
                since = now
            elif now - since > patience:
                self._gave_up_at = now
                break
            time.sleep(_POLL)
        return False

    def _is_ready(self) -> bool:
        calls = [self.pending, *map(Call, self.calls[-_MOST_RUNNING:])]
        return all(call.is_ready() for call in calls if call is not None)


def may_wait_for_others() -> bool:
    """Return whether the file that this thread is opening is one for which other threads' steps are checked."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return not any(module.startswith(_NO_SAVERS) for module in modules)
