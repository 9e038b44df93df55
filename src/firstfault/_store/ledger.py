"""Reads and writes the ledger, in which one process logs its part in a federation. See docs/formats.md."""

import json
import os
import threading
import time
from typing import Any

from firstfault._base import namespaces
from firstfault._base.errors import UsageError
from firstfault._store import runs
from firstfault._store.serialize import plain

VERSION = 1
PREFIX, SUFFIX = "federation-", ".jsonl"
ROUTINE_BYTES = 16 << 20  # past this, what went well is no longer written
MOST_BYTES = 32 << 20


class Ledger:
    """Appends each event as one line in one write, so a death leaves at most a last line that is not whole."""

    def __init__(self, folder: os.PathLike[str] | str) -> None:
        self._path = os.path.join(folder, f"{PREFIX}{namespaces.own_tag()}-{os.urandom(4).hex()}{SUFFIX}")
        self._lock = threading.Lock()
        self._bytes = 0

    @property
    def has_room(self) -> bool:
        """Return whether routine events are still to be written."""
        return self._bytes < ROUTINE_BYTES

    def write(self, event: dict[str, Any]) -> None:
        """Append an event with the time, or raise OSError."""
        lines = [{**event, "time": time.time_ns()}]
        with self._lock:
            if self._bytes >= MOST_BYTES:
                return
            if not self._bytes:
                runs.restore(os.path.dirname(self._path))
                lines.insert(0, {"format": VERSION, "pid": os.getpid()})
            text = "".join(json.dumps(plain(line, 4000, 1 << 30, 6), separators=(",", ":")) + "\n" for line in lines)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
                self._bytes += file.write(text.encode())


def read(path: str) -> tuple[int | None, list[dict[str, Any]]]:
    """Return the writer's process id and its events, whose types are not checked. Raise UsageError if it cannot."""
    texts = runs.read_stored(path, 2 * MOST_BYTES).split(b"\n")[:-1]
    lines = [runs.parse_object(text, f"line {number} of {path}") for number, text in enumerate(texts, 1)]
    if lines and lines[0].get("format") != VERSION:
        raise UsageError(f"{path} has format {lines[0].get('format')}, and this firstfault reads {VERSION}")
    return (lines[0].get("pid"), lines[1:]) if lines else (None, [])
