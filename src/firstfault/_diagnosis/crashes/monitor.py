"""What the launcher knows of crashes. It loads the watcher only once some process has opened a box."""

from __future__ import annotations

import contextlib
import os

from firstfault._base import linux
from firstfault._base.crash_log import FOLDER
from firstfault._base.errors import own_failure
from firstfault._base.terminal import say
from firstfault._store import event_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._base.settings import Settings
    from firstfault._diagnosis.crashes.watcher import Watcher
    from firstfault._native import Supervisor


class CrashMonitor:
    def __init__(self, attempt: str, settings: Settings) -> None:
        self._attempt, self._settings = attempt, settings
        self._folder = os.path.join(attempt, FOLDER)
        self._watcher: Watcher | None = None
        self._closed = False
        started, _ = linux.vitals(os.getpid()) or (0, 0)
        self.identity = f"{os.getpid()} {started}"
        with contextlib.suppress(OSError):
            os.mkdir(self._folder, 0o700)

    def poll(self, program: Supervisor, status: int | None = None) -> None:
        """Call a few times a second, and with its status when the program has ended."""
        if self._closed:
            return
        try:
            if self._watcher is None and os.path.isdir(self._folder) and os.listdir(self._folder):
                from firstfault._diagnosis.crashes.watcher import Watcher

                self._watcher = Watcher(self._attempt, self._settings, program)
            if self._watcher is not None and status is None:
                self._watcher.poll()
            elif self._watcher is not None and status is not None:
                self._watcher.finish(status)
        except Exception as error:
            what = own_failure("crashes and hangs", error)
            say(f"not watching {what}")
            event_log.leave_word(self._attempt, what)
            self.close()

    def close(self) -> None:
        self._closed = True
        if self._watcher is not None:
            self._watcher.close()
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)
