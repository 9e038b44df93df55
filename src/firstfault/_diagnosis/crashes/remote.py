"""Reaches, from the launcher, the monitors of other hosts and PID namespaces. They share only the run's folder.

Nothing here uses a remote process's pid, maps its files, or removes a file that another host may have mapped.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from firstfault._base import crash_log, namespaces
from firstfault._diagnosis.crashes import ipc, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from firstfault._diagnosis.crashes.ipc import Message

STATUS_BYTES = 256
SILENT_SECONDS = 60.0  # a monitor whose status is this old has died
PICK_UP_SECONDS = 5.0
REPLY_SECONDS = 450.0  # the reply may follow a test of a sample


def status_path(attempt: str, namespace: str) -> str:
    """Return the file in which a monitor gives its `progress`, `work`, `programs`, `paused`, `idles` and `written`.

    Its `beat` changes every few seconds.
    """
    return os.path.join(attempt, f"monitor-{namespace}.json")


def namespaces_in(attempt: str) -> list[str]:
    """Return the other namespaces that have a folder of crash logs."""
    names = [name.split("-") for name in processes.listing(attempt)]
    return ["-".join(words[1:]) for words in names if words[0] == crash_log.FOLDER and len(words) == 3]


class RemoteMonitors:
    """Follows the status of every remote monitor, sends them requests, and reads what they leave when they die."""

    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self.statuses: dict[str, dict[str, Any]] = {}
        self._requests = 0
        self._beats: dict[str, tuple[int, float]] = {}  # each monitor's latest, and when we first saw it

    def update(self) -> None:
        """Read each monitor's status. One that is being written keeps its last."""
        for namespace in namespaces_in(self._attempt):
            self.statuses.setdefault(namespace, {})
        for namespace, status in self.statuses.items():
            try:
                with open(status_path(self._attempt, namespace), "rb") as file:
                    status.update(json.loads(file.read(STATUS_BYTES)))
            except FileNotFoundError:
                is_gone = True
            except (OSError, ValueError):
                continue
            else:
                if namespace not in self._beats or self._beats[namespace][0] != status["beat"]:
                    self._beats[namespace] = status["beat"], time.monotonic()
                is_gone = time.monotonic() - self._beats[namespace][1] > SILENT_SECONDS
            if is_gone:
                status.update(programs=0, paused=False, idles=False)

    def total(self, name: str) -> int:
        """Return the sum of a number or a flag over all the statuses."""
        return sum(status.get(name, 0) for status in self.statuses.values())

    def folder(self, namespace: str) -> str:
        """Return the folder of a namespace's crash logs and messages."""
        return crash_log.folder_of(self._attempt, namespace)

    def messages(self, sort: str) -> list[tuple[str, int]]:
        """Return the folder and the subject of each waiting message. Listing first makes NFS look again."""
        folders = map(self.folder, self.statuses)
        return [(folder, pid) for folder in folders for pid in ipc.subjects(processes.listing(folder), sort)]

    def ask(self, request: Message, pause: Callable[[], bool], only: Iterable[str] = ()) -> dict[str, Message]:
        """Return the replies of the monitors that are there. `pause` waits, and says whether the program has ended."""
        self._requests = number = self._requests + 1
        asked = only or [namespace for namespace, status in self.statuses.items() if status.get("programs")]
        waiting = {namespace for namespace in asked if ipc.post(self.folder(namespace), "request", number, request)}
        replies, start, has_ended = {}, time.monotonic(), False
        while waiting and not has_ended and (waited := time.monotonic() - start) < REPLY_SECONDS:
            has_ended = pause()
            self.update()
            for namespace in list(waiting):
                is_there = self.statuses[namespace].get("programs")
                names = processes.listing(folder := self.folder(namespace))
                if number in ipc.subjects(names, "reply"):
                    replies[namespace] = ipc.take(folder, "reply", number) or {}
                elif is_there and (waited < PICK_UP_SECONDS or ipc.take(folder, "request", number) is None):
                    continue
                waiting.remove(namespace)
        return replies

    def dead(self) -> list[processes.Process]:
        """Return the processes whose end no monitor has dealt with. Call it once the program has ended."""
        found: list[processes.Process] = []
        for folder in map(self.folder, self.statuses):
            for name in processes.listing(folder):
                if name.endswith((crash_log.SUFFIX, processes.DEAD_SUFFIX)):
                    found += _read_dead(os.path.join(folder, name))
        return found

    def clear(self) -> None:
        """Remove what monitors leave when they are killed with their job, as far as that is safe."""
        for namespace in self.statuses:
            import shutil

            with contextlib.suppress(OSError):
                os.unlink(status_path(self._attempt, namespace))
            if namespaces.is_on_this_host(namespace):
                shutil.rmtree(self.folder(namespace), ignore_errors=True)


def _read_dead(path: str) -> list[processes.Process]:
    """Read a crash log, which a monitor that still lives may just have renamed."""
    for candidate in (path, path.removesuffix(crash_log.SUFFIX) + processes.DEAD_SUFFIX):
        with contextlib.suppress(OSError):
            return [processes.DeadElsewhere(candidate)]
    return []
