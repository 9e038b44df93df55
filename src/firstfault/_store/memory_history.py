"""Records memory use against its limit, from outside the program, in a file that survives a kill of the whole job.

The launcher keeps one history, and so does the monitor of each other namespace. docs/formats.md gives the lines.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from firstfault._base import linux, namespaces
from firstfault._base.errors import UsageError
from firstfault._store import runs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Sample = dict[str, Any]

VERSION = 1
PERIOD_SECONDS = 1.0
NOTABLE_SHARE = 0.01  # of the limit. When the processes change by this much, a sample is taken at once
MOST_SAMPLES, RECENT_SAMPLES, OLDER_SPANS = 2000, 300, 250
MOST_PROCESSES = 8
MOST_BYTES = 4 << 20
FRESH_SECONDS = 20.0


class MemoryRecorder:
    """Appends samples of the control group that holds the largest process, or of the machine if that has less room."""

    def __init__(self, attempt: str) -> None:
        self.samples: list[Sample] = []
        self._path = path_of(attempt, namespaces.current())
        self._header = {"format": VERSION, "host": namespaces.host(), "boot": linux.boot_id()}
        self._due = 0.0
        self._resident = self._followed = 0
        self._groups: list[str] = []
        self._counter: str | None = None  # the group whose kills are counted
        self._kills: dict[str, tuple[int, int]] = {}  # each such group's first and latest count
        self._follow(os.getpid())

    def record(self, processes: dict[int, tuple[int, int]]) -> None:
        """Take a sample if one is due. `processes` has the resident bytes and the steps of each pid."""
        now, resident = time.monotonic(), sum(size for size, _ in processes.values())
        has_moved = self.samples and abs(resident - self._resident) > NOTABLE_SHARE * self.samples[-1]["limit"]
        if now < self._due and not has_moved:
            return
        self._due, self._resident = now + (0 if has_moved else PERIOD_SECONDS), resident
        largest = sorted(processes, key=lambda pid: processes[pid][0], reverse=True)[:MOST_PROCESSES]
        if largest and largest[0] != self._followed:
            self._follow(largest[0])
        limited = [(*use, True) for group in self._groups if (use := linux.group_memory(group))]
        limited += [(*use, False)] if (use := linux.machine_memory()) else []
        if not limited:
            return
        used, limit, is_group = min(limited, key=lambda use: use[1] - use[0])
        sample: Sample = {"time": round(time.time(), 2), "used": used, "limit": limit, "is_group": is_group}
        sample |= {"oom_kills": self.oom_kills(), "processes": [[pid, *processes[pid]] for pid in largest]}
        self.samples.append(sample)
        if len(self.samples) == 1:  # an earlier monitor of this namespace may have left some
            with contextlib.suppress(UsageError):
                self.samples[:0] = read(self._path)[1]
            self._replace()
        elif len(self.samples) >= MOST_SAMPLES:
            self.samples = thinned(self.samples)
            self._replace()
        else:
            self._append(sample)

    def oom_kills(self) -> int | None:
        """Return how many processes the kernel has killed for lack of memory in this run, or None if unknown."""
        count = linux.oom_kills(self._counter) if self._counter else None
        if self._counter and count is not None:
            self._kills[self._counter] = self._kills[self._counter][0], count
        total = sum(latest - first for first, latest in self._kills.values())
        return total if total or count is not None else None

    def close(self) -> None:
        """Mark the history as ended, so that nobody takes its last sample for the moment of a kill."""
        self._append({"ended": True})

    def _follow(self, pid: int) -> None:
        if groups := linux.memory_groups(pid):
            self._followed, self._groups, self._counter = pid, groups, None
            for group in groups:
                if (count := linux.oom_kills(group)) is not None:
                    self._counter = group
                    self._kills.setdefault(group, (count, count))
                    return

    def _replace(self) -> None:
        with contextlib.suppress(OSError):
            runs.write_atomically(self._path, "".join(map(_line, (self._header, *self.samples))))

    def _append(self, entry: dict[str, Any]) -> None:
        """Close the file each time, so that NFS passes the line on. Never make it: the program may be deleting it."""
        with contextlib.suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(_line(entry))


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry, separators=(",", ":")) + "\n"


def thinned(samples: list[Sample]) -> list[Sample]:
    """Keep the first sample, the recent ones, and the lowest and highest of each equal span of time between them."""
    older, start = samples[1:-RECENT_SAMPLES], samples[0]["time"]
    width = (older[-1]["time"] - start) / OLDER_SPANS or 1
    spans: dict[int, list[int]] = {}
    for position, sample in enumerate(older):
        spans.setdefault(min(max(int((sample["time"] - start) / width), 0), OLDER_SPANS - 1), []).append(position)
    kept = {pick(span, key=lambda at: older[at]["used"]) for span in spans.values() for pick in (min, max)}
    return [samples[0], *(older[position] for position in sorted(kept)), *samples[-RECENT_SAMPLES:]]


def path_of(attempt: str, namespace: str | None) -> str:
    """Return the path of a namespace's history."""
    return os.path.join(attempt, f"memory-{namespace}.jsonl" if namespace else "memory.jsonl")


def recorded(attempt: str) -> list[str | None]:
    """Return the namespaces that have a history."""
    names = [name for name in sorted(runs.names_in(attempt)) if name.startswith("memory") and name.endswith(".jsonl")]
    return [name.removesuffix(".jsonl").partition("-")[2] or None for name in names]


def read(path: str) -> tuple[dict[str, Any], list[Sample]]:
    """Return a history's header, with `ended` if it was closed, and its samples. Raise UsageError if it is damaged."""
    *lines, _ = runs.read_stored(path, MOST_BYTES).split(b"\n")  # a kill may have cut the last line
    header, *samples = [runs.parse_object(line, path) for line in lines] or [{}]
    header["ended"] = bool(samples and samples[-1].get("ended"))
    return header, [sample for sample in samples if not sample.get("ended")]


def is_going_elsewhere(attempt: str) -> bool:
    """Return whether another machine has just added to a history. A file system need not show us its lock."""
    for path in (path_of(attempt, namespace) for namespace in recorded(attempt)):
        with contextlib.suppress(OSError, UsageError):
            header, _ = read(path)
            is_fresh = abs(time.time() - os.path.getmtime(path)) < FRESH_SECONDS
            if is_fresh and not header["ended"] and header.get("boot") != linux.boot_id():
                return True
    return False
