"""Writing this process's record."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any

from firstfault import _native
from firstfault._base.terminal import say
from firstfault._native import LogSection
from firstfault._store import event_log, runs


class Journal:
    """Creates the record on first use. What it could not record, it keeps, so that it can still be shown."""

    def __init__(self, folder: str, skip_bytes: int, with_history: bool) -> None:
        self._folder = folder
        self._skip_bytes = skip_bytes
        self._with_history = with_history
        self._path = os.path.join(folder, f"process-{os.getpid()}-{os.urandom(4).hex()}{event_log.SUFFIX}")
        self._lock = threading.RLock()
        self._record: _native.EventLogWriter | None = None
        self._failed = False
        self.log = event_log.Log(os.getpid())

    def record(self) -> _native.EventLogWriter | None:
        with self._lock:
            if self._record is None and not self._failed:
                self._create()
            return self._record

    def write(self, lane: LogSection, event: dict[str, Any]) -> None:
        record = self.record()
        if record is None or record.append(lane, json.dumps(event, separators=(",", ":"), allow_nan=False).encode()):
            self.log.events.append({**event, "time": time.time_ns()})

    @property
    def lost(self) -> bool:
        """Whether nobody else can read what was written here."""
        return self._failed or (self._record is not None and not os.path.exists(self._path))

    def mend(self) -> None:
        """If the file has been deleted, the memory still has all of it."""
        with self._lock, contextlib.suppress(OSError):
            if self._record is not None and self.lost:
                runs.restore(self._folder)
                self._record.store_again(os.fsencode(self._path))

    def for_child(self) -> Journal:
        """Call after a fork, in the child."""
        if self._record is not None:
            self._record.detach()
        return Journal(self._folder, self._skip_bytes, self._with_history)

    def _create(self) -> None:
        try:
            with contextlib.suppress(OSError):
                runs.restore(self._folder)
            self._record = _native.EventLogWriter(os.fsencode(self._path), self._skip_bytes, self._with_history)
        except OSError as error:
            self._failed = True
            say(f"cannot write a record in {self._folder}: {error.strerror}. A fault will only be printed")
            event_log.leave_word(self._folder, f"{event_log.UNRECORDED} ({error.strerror})")
