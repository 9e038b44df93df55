"""The program's processes, as their boxes show them from outside."""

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


class Process:
    def __init__(self, path: str) -> None:
        self.path = path
        self.box = _native.CrashLog(os.fsencode(path))
        self.pid = self.box.pid
        self.progress = 0
        self.moved = time.monotonic()  # when its progress last changed
        self.memory: list[tuple[float, int]] = []  # resident bytes, ever more thinly into the past
        self.peak = 0
        self.settled = False  # whether its end has been dealt with
        self._about: dict[str, Any] = {}

    def read(self, note: int) -> dict[str, Any]:
        try:
            return dict(marshal.loads(self.box.note(note)))
        except (EOFError, ValueError, TypeError):
            return {}

    @property
    def about(self) -> dict[str, Any]:
        """`role` (process, worker, standby or tester), `parent`, `started` and `rank`; a worker's `id` and `seed`.

        In a federation, a service `idles`, and a client is `serving` while it handles a message.
        """
        self._about = self.read(crash_log.ABOUT) or self._about
        return self._about

    @property
    def is_worker(self) -> bool:
        return self.about.get("role") == "worker"

    @property
    def is_ours(self) -> bool:
        return self.about.get("role") in ("standby", "tester")

    @property
    def turn(self) -> tuple[float, int]:
        """Orders a loader's workers by when the program would receive the batches that they have in flight."""
        number = record.name.rpartition(" ")[2] if (record := self.box.in_flight()) else ""
        return int(number) if number.isdecimal() else float("inf"), self.about.get("id", 0)

    def is_alive(self) -> bool:
        return linux.is_alive(self.pid, self.about.get("started"))

    def update(self) -> bool:
        """False if it has died."""
        now = time.monotonic()
        if self.progress != (progress := self.box.progress):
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
        if self.is_alive():
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def open_all(folder: str, names: list[str]) -> list[Process]:
    found = []
    for name in names:
        if name.endswith(SUFFIX):
            with contextlib.suppress(OSError):
                found.append(Process(os.path.join(folder, name)))
    return found


def kill_orphans(processes: list[Process]) -> list[Process]:
    """A worker that is stuck in native code never notices that its parent has gone."""
    workers = [each for each in processes if each.is_worker and not linux.vitals(each.about["parent"])]
    for worker in workers:
        worker.kill()
    return workers
