"""Reading what the watched processes left in an attempt's folder."""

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
    from typing import Any

SUFFIX = ".ffrec"
UNRECORDED = "a process that could not write its record"


class Log:
    """What one process recorded. Each event is a mapping with a `type` and a `time`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.steps = self.calls = self.ignored = 0
        self.path: str | None = None
        self.step_seconds = 0.0
        self.events: list[dict[str, Any]] = []
        self.dropped: dict[str, int] = {}


def paths(attempt: str) -> list[str]:
    return _files(attempt, "process-", SUFFIX)


def ledgers(attempt: str) -> list[str]:
    return _files(attempt, "federation-", ".jsonl")


def load(path: str) -> Log:
    try:
        contents = _native.read_event_log(os.fsencode(path))
        log = Log(contents.pid)
        log.events = [{**json.loads(payload), "time": time} for _, time, payload in contents.events]
    except _native.EventLogError as error:
        raise UsageError(f"cannot read the record {path}: {error}") from None
    except (ValueError, TypeError, RecursionError):
        raise UsageError(f"cannot read the record {path}: an event is not a JSON object") from None
    log.steps, log.calls, log.ignored = contents.steps, contents.calls, contents.ignored
    log.path, log.step_seconds = path, contents.step_seconds
    log.dropped = {f"{lane.name.lower()}s": contents.dropped(lane) for lane in LogSection}
    return log


def load_all(attempt: str) -> tuple[list[Log], list[str]]:
    """The records that can be read, and a message for each of the others."""
    logs, damage = [], []
    for path in paths(attempt):
        try:
            logs.append(load(path))
        except UsageError as error:
            damage.append(str(error))
    return logs, damage


def fault_news(attempt: str) -> int:
    """A number that changes whenever some process records a fault, a finding or a skip."""
    total = 0
    for path in paths(attempt):
        with contextlib.suppress(_native.EventLogError):
            total += sum(_native.section_bytes(os.fsencode(path), lane) for lane in (LogSection.FAULT, LogSection.SKIP))
    return total


def leave_word(attempt: str, what: str) -> None:
    """List something as unwatched, without a record."""
    path = os.path.join(attempt, f"unwatched-{os.getpid()}.txt")
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
        file.write(f"{what}\n".encode(errors="replace"))


def unrecorded(attempt: str) -> list[str]:
    """The word left by processes that could not keep a record."""
    lines = []
    for path in _files(attempt, "unwatched-", ".txt"):
        text = ""
        with contextlib.suppress(UsageError):
            text = runs.read_stored(path, 1 << 20)[:10_000].decode(errors="replace")
        lines += [line.rpartition("\t")[2] for line in text.splitlines()] or [UNRECORDED]
    return lines


def _files(attempt: str, prefix: str, suffix: str) -> list[str]:
    try:
        names = sorted(os.listdir(attempt))
    except OSError:
        return []
    return [os.path.join(attempt, name) for name in names if name.startswith(prefix) and name.endswith(suffix)]
