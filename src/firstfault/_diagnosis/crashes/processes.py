"""Follows the program's processes from outside, through their crash logs."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import time

from firstfault import _native
from firstfault._base import crash_log, linux
from firstfault._base.crash_log import SUFFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_SAMPLES = 64
DEAD_SUFFIX = ".dead"  # of a crash log that a remote monitor has left for the launcher


class Process:
    """Reads one process's crash log, and tracks its progress and memory."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.log = _native.CrashLog(os.fsencode(path))
        self.pid = self.log.pid
        self.progress = 0
        self.moved = time.monotonic()  # when its progress last changed
        self.memory: list[tuple[float, int]] = []  # resident bytes, ever more thinly into the past
        self.peak = 0
        self.settled = False  # whether its end has been dealt with
        self.awaits_decision = False  # an aborted rank is held until the launcher has surveyed the others
        self._about: dict[str, Any] = {}

    def read(self, note: int) -> dict[str, Any]:
        """Return one of the log's notes as a dict, which is empty if the note is missing or damaged."""
        try:
            return dict(marshal.loads(self.log.note(note)))
        except (EOFError, ValueError, TypeError):
            return {}

    @property
    def about(self) -> dict[str, Any]:
        """Return `role` (process, worker, snapshot or tester), `parent`, `started`, `rank`, and a worker's `id` and
        `seed`.

        A process that is not in the launcher's namespace has its `host` and `namespace`.
        In a federation, a service `idles`, and a client is `serving` while it handles a message.
        """
        self._about = self.read(crash_log.ABOUT) or self._about
        return self._about

    @property
    def namespace(self) -> str | None:
        """Return the id of the process's namespace, or None for the launcher's."""
        return self.about.get("namespace")

    @property
    def is_program(self) -> bool:
        """Return whether this is the process that the launcher started."""
        return self.namespace is None and self.about.get("parent") == os.getpid()

    @property
    def is_worker(self) -> bool:
        """Return whether this is a DataLoader's worker."""
        return self.about.get("role") == "worker"

    @property
    def is_ours(self) -> bool:
        """Return whether this is a copy that firstfault made."""
        return self.about.get("role") in ("snapshot", "tester")

    @property
    def turn(self) -> tuple[float, int]:
        """Return a key that orders a loader's workers by when the program would receive the batches that they are
        loading.
        """
        number = sample.name.rpartition(" ")[2] if (sample := self.log.in_flight()) else ""
        return int(number) if number.isdecimal() else float("inf"), self.about.get("id", 0)

    def is_alive(self) -> bool:
        """Return whether this very process, and not a later one with its id, is running."""
        return linux.is_alive(self.pid, self.about.get("started"))

    def update(self) -> bool:
        """Read the process's progress and memory. Return False if it has died."""
        now = time.monotonic()
        if self.progress != (progress := self.log.progress):
            self.progress, self.moved = progress, now
        started, resident = linux.vitals(self.pid) or (None, 0)
        if started is None or started != self.about.get("started", started):
            return False
        if len(self.memory) == _MOST_SAMPLES:
            del self.memory[1 : _MOST_SAMPLES // 2 : 2]
        if resident:  # a dying process has none
            self.memory.append((now, resident))
            self.peak = max(self.peak, resident)
        return True

    def kill(self) -> None:
        """Send SIGKILL if the process is still alive."""
        if self.is_alive():
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)


class DeadElsewhere(Process):
    """Reads what a process of another namespace left. Its pid means nothing here, and its file is never mapped."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as original, open(os.memfd_create("crash-log"), "wb") as copy:
            copy.write(original.read())
            copy.flush()
            super().__init__(f"/dev/fd/{copy.fileno()}")
        self.path = path

    def is_alive(self) -> bool:
        return False


def listing(folder: str) -> list[str]:
    """Return the names in a folder, or none if it is gone."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def open_all(folder: str, names: list[str]) -> list[Process]:
    """Open the crash logs among these file names."""
    found = []
    for name in names:
        if name.endswith(SUFFIX):
            with contextlib.suppress(OSError):
                found.append(Process(os.path.join(folder, name)))
    return found


def kill_orphans(processes: list[Process]) -> list[Process]:
    """Kill and return the workers whose parent has gone, which one that is stuck in native code never notices."""
    workers = [process for process in processes if process.is_worker and not linux.vitals(process.about["parent"])]
    for worker in workers:
        worker.kill()
    return workers
