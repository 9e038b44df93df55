"""Writes this process's event log."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any

from firstfault import _native
from firstfault._base import linux, namespaces, unwatched
from firstfault._base.terminal import say
from firstfault._native import LogSection
from firstfault._store import event_log, runs


class EventWriter:
    """Creates the event log on first use, and keeps a copy of its events in `log` in case the file is lost."""

    def __init__(self, folder: str, skip_bytes: int, with_history: bool) -> None:
        self._folder = folder
        self._skip_bytes = skip_bytes
        self._with_history = with_history
        self._path = os.path.join(folder, f"process-{namespaces.own_tag()}-{os.urandom(4).hex()}{event_log.SUFFIX}")
        self._lock = threading.RLock()
        self._writer: _native.EventLogWriter | None = None
        self._failed = False
        self.log = event_log.Log(os.getpid(), namespaces.current())

    def open(self) -> _native.EventLogWriter | None:
        """Return the native writer, which has the counters, or None if the file cannot be made."""
        with self._lock:
            if self._writer is None and not self._failed:
                self._create()
            return self._writer

    def write(self, section: LogSection, event: dict[str, Any]) -> None:
        """Append an event to a section of the log."""
        log = self.open()
        if log is None or log.append(section, json.dumps(event, separators=(",", ":"), allow_nan=False).encode()):
            self.log.events.append({**event, "time": time.time_ns()})

    @property
    def lost(self) -> bool:
        """Return whether no other process can read what was written here."""
        return self._failed or (self._writer is not None and not os.path.exists(self._path))

    def restore(self) -> None:
        """Write the file again if it has been deleted. The memory still has all of it."""
        with self._lock, contextlib.suppress(OSError):
            if self._writer is not None and self.lost:
                runs.restore(self._folder)
                self._writer.store_again(os.fsencode(self._path))

    def for_child(self) -> EventWriter:
        """Return a new writer for a child process. Call it after a fork, in the child."""
        if self._writer is not None:
            self._writer.detach()
        return EventWriter(self._folder, self._skip_bytes, self._with_history)

    def _create(self) -> None:
        try:
            with contextlib.suppress(OSError):
                runs.restore(self._folder)
            self._writer = _native.EventLogWriter(os.fsencode(self._path), self._skip_bytes, self._with_history)
        except OSError as error:
            self._failed = True
            say(f"cannot write an event log in {self._folder}: {error.strerror}. A fault will only be printed")
            unwatched.note(self._folder, f"{event_log.NO_EVENT_LOG} ({error.strerror})", "no-event-log")
            return
        where = {"host": namespaces.host(), "pid_namespace": linux.pid_namespace(), "namespace": self.log.namespace}
        self.write(LogSection.FACT, {"type": "process", **where})
