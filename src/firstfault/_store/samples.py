"""Writes and reads the files that hold blamed samples. docs/formats.md describes them."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from firstfault._base import namespaces
from firstfault._base.errors import UsageError
from firstfault._store import runs

FORMAT = 1
MOST_BYTES = 16 << 20
_NAME = re.compile(r"sample-[0-9a-f-]+\.json")


def write(attempt: str, sample: Mapping[str, Any]) -> str:
    """Store a sample, and return its file's name, which no other process or attempt has."""
    name = f"sample-{namespaces.own_tag()}-{os.urandom(4).hex()}.json"
    runs.restore(attempt)
    runs.write_atomically(os.path.join(attempt, name), json.dumps(sample, allow_nan=False))
    return name


def count_own(attempt: str) -> int:
    """Return how many samples this process has stored."""
    return sum(name.startswith(f"sample-{namespaces.own_tag()}-") for name in runs.names_in(attempt))


def path_in(attempt: str, name: str) -> str | None:
    """Return the path of a sample's file, if the attempt has it. The name is from a stored report, so it is checked."""
    return path if _NAME.fullmatch(name) and os.path.exists(path := os.path.join(attempt, name)) else None


def read(path: str) -> dict[str, Any]:
    """Read a sample's file, or raise UsageError. `_report.samples` checks its types."""
    sample = runs.parse_object(runs.read_stored(path, MOST_BYTES), path)
    if sample.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{path} has format {sample['format']!s:.20}, and this firstfault reads {FORMAT}")
    return sample


def copy(name: str, run_folder: str, attempt: str) -> None:
    """Copy a sample's file from another run, if it is there."""
    with contextlib.suppress(OSError, UsageError):
        if path := path_in(runs.find_attempt(run_folder), name):
            runs.write_atomically(os.path.join(attempt, name), runs.read_stored(path, MOST_BYTES).decode())
