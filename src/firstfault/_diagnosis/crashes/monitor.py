"""Connects the launcher to the crash watcher, which it loads only once some process has opened a crash log."""

from __future__ import annotations

import contextlib
import os

from firstfault._base import debug, linux, namespaces
from firstfault._base.crash_log import FOLDER
from firstfault._base.errors import own_failure
from firstfault._base.terminal import say
from firstfault._store.memory_history import MemoryRecorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._base.settings import Settings
    from firstfault._diagnosis.crashes.watcher import Watcher
    from firstfault._native import Supervisor


class CrashMonitor:
    """Makes the folder for crash logs, and keeps a failure of the watcher from ending the run."""

    def __init__(self, attempt: str, settings: Settings) -> None:
        self._attempt, self._settings = attempt, settings
        self._folder = os.path.join(attempt, FOLDER)
        self._watcher: Watcher | None = None
        self._closed = False
        started, _ = linux.vitals(os.getpid()) or (0, 0)
        namespaces.launchers = namespaces.own_id()  # this launcher may itself have been started by another
        self.identity = f"{os.getpid()} {started} {namespaces.launchers}"
        self._memory = MemoryRecorder(attempt)
        with contextlib.suppress(OSError):
            os.mkdir(self._folder, 0o700)

    def poll(self, program: Supervisor, status: int | None = None) -> None:
        """Look for crashes and hangs. Call it a few times a second, and with the status when the program has ended."""
        if self._closed:
            return
        try:
            if self._watcher is None and self._has_crash_logs():
                from firstfault._diagnosis.crashes.watcher import Watcher

                self._watcher = Watcher(self._attempt, self._settings, program, self._memory)
            if self._watcher is not None:
                self._watcher.poll() if status is None else self._watcher.finish(status)
            elif status is None:
                self._memory.record({})
        except Exception as error:
            from firstfault._base import unwatched

            what = own_failure("crashes and hangs", error)
            say(f"not watching {what}")
            unwatched.note(self._attempt, what, "own-failure")
            self.close()
            debug.log(f"failed: {what}", error)
            if debug.raises():
                raise

    def bytes_written(self) -> int:
        """Return what has been written by the watched processes that the supervisor cannot see."""
        return self._watcher.bytes_written_outside() if self._watcher else 0

    def close(self, *, has_ended: bool = False) -> None:
        """Stop watching, and remove the folder. Say so if the program `has_ended`."""
        if not self._closed:
            self._memory.close()
        self._closed = True
        if self._watcher is not None:
            self._watcher.close()
            if has_ended:
                self._watcher.remote.clear()
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)

    def _has_crash_logs(self) -> bool:
        """Return whether a process has opened one, here or in another namespace."""
        return os.path.isdir(self._folder) and bool(
            os.listdir(self._folder) or any(name.startswith(f"{FOLDER}-") for name in os.listdir(self._attempt))
        )
