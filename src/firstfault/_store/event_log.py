"""Reads the event logs and notes that the watched processes left in an attempt's folder."""

from __future__ import annotations

import contextlib
import json
import os

from firstfault import _native
from firstfault._base.errors import UsageError
from firstfault._native import LogSection
from firstfault._store import runs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SUFFIX = ".ffrec"
NO_EVENT_LOG = "a process that could not write its event log"


class Log:
    """Holds what one process logged. Each event is a mapping with a `type` and a `time`."""

    def __init__(self, pid: int, namespace: str | None = None) -> None:
        self.pid, self.namespace = pid, namespace
        self.steps = self.calls = self.ignored = 0
        self.path: str | None = None
        self.step_seconds = 0.0
        self.events: list[dict[str, Any]] = []
        self.dropped: dict[str, int] = {}


def paths(attempt: str) -> list[str]:
    """Return the paths of an attempt's event logs."""
    return _files(attempt, "process-", SUFFIX)


def paths_in(attempt: str, namespace: str | None) -> list[str]:
    """Return the paths of the event logs that the processes of one namespace wrote."""
    return [path for path in paths(attempt) if namespace_of(path) == namespace]


def namespace_of(path: str) -> str | None:
    """Return the namespace of the process that wrote an event log, or None for the launcher's."""
    return "-".join(os.path.basename(path).split("-")[2:-1]) or None


def ledgers(attempt: str) -> list[str]:
    """Return the paths of an attempt's federation ledgers."""
    return _files(attempt, "federation-", ".jsonl")


def load(path: str) -> Log:
    """Read one event log, or raise UsageError."""
    try:
        contents = _native.read_event_log(os.fsencode(path))
        log = Log(contents.pid, namespace_of(path))
        log.events = [{**json.loads(payload), "time": time} for _, time, payload in contents.events]
    except _native.EventLogError as error:
        raise UsageError(f"cannot read the event log {path}: {error}") from None
    except (ValueError, TypeError, RecursionError):
        raise UsageError(f"cannot read the event log {path}: an event is not a JSON object") from None
    log.steps, log.calls, log.ignored = contents.steps, contents.calls, contents.ignored
    log.path, log.step_seconds = path, contents.step_seconds
    log.dropped = {f"{section.name.lower()}s": contents.dropped(section) for section in LogSection}
    return log


def load_all(attempt: str, check: Callable[[Log], None] | None = None) -> tuple[list[Log], list[str]]:
    """Return the event logs that can be read and that pass `check`, and an error for each of the others."""
    logs, damage = [], []
    for path in paths(attempt):
        try:
            log = load(path)
            if check is not None:
                check(log)
            logs.append(log)
        except UsageError as error:
            damage.append(str(error))
    return logs, damage


def fault_news(logs: list[str]) -> int:
    """Return a number that changes whenever one of these event logs gets a fault, a finding or a skip."""
    total = 0
    for path in logs:
        with contextlib.suppress(_native.EventLogError):
            total += sum(_native.section_bytes(os.fsencode(path), part) for part in (LogSection.FAULT, LogSection.SKIP))
    return total


def unwatched_notes(attempt: str) -> list[dict[str, Any]]:
    """Return what processes have listed through `_base.unwatched`, each with its `what`, `reason` and `framework`."""
    notes = []
    for path in _files(attempt, "unwatched-", ".txt"):
        text = ""
        with contextlib.suppress(UsageError):
            text = runs.read_stored(path, 1 << 20)[:10_000].decode(errors="replace")
        for line in text.splitlines() or [f"no-event-log\t\t{NO_EVENT_LOG}"]:  # a full disk leaves the file empty
            reason, framework, what = line.split("\t", 2) if line.count("\t") > 1 else (None, None, line)
            notes.append({"what": what, "reason": reason, "framework": framework or None})
    return notes


def _files(attempt: str, prefix: str, suffix: str) -> list[str]:
    names = sorted(runs.names_in(attempt))
    return [os.path.join(attempt, name) for name in names if name.startswith(prefix) and name.endswith(suffix)]
