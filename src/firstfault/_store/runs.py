"""Finds and reads the attempts in a run folder. docs/formats.md gives the layout."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import stat

from firstfault._base.errors import UsageError
from firstfault._store import gitignore

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SCHEMA = 1
DEFAULT_PARENT = "firstfault-runs"
LATEST = "latest"
LATEST_RUN = os.path.join(DEFAULT_PARENT, LATEST)
PRIVATE = 0o700
IN_MEMORY = "firstfault-private-"  # how the name of a private run's folder in memory begins
PREFIX = "attempt-"
BLAMED = "blamed"  # the folder of an attempt's own copy of the quarantine files that its faults wrote
ENDING_BYTES = 1024  # claimed in the lock at the start, so that a run can say how it ended on a disk that is full
MOST_INFO_BYTES = 16 << 20
_INFO_FIELDS = ("command", "directory", "policy", "started", "exit")


def restore(attempt: str) -> None:
    """Make an attempt's folder again if the program has cleared it. Nobody would remove a private run's."""
    if not os.path.basename(os.path.dirname(attempt)).startswith(IN_MEMORY):
        os.makedirs(attempt, PRIVATE, exist_ok=True)
        gitignore.ignore_everything(attempt)


def find_attempt(path: str | os.PathLike[str]) -> str:
    """Return the folder of the newest attempt of a run, or the attempt that `path` names itself."""
    path = os.fspath(path)
    if not os.path.isdir(path):
        raise UsageError(f"{path} is not a folder" if os.path.exists(path) else f"there is no folder {path}")
    if not os.access(path, os.R_OK | os.X_OK):
        raise UsageError(f"cannot read {path}: Permission denied")
    if attempt := newest(path):
        return attempt
    if os.path.exists(os.path.join(path, "run.json")):
        return path
    if attempt := newest(os.path.join(path, LATEST)):
        return attempt
    raise UsageError(f"{path} holds no firstfault run")


def address(attempt: str) -> str:
    """Return the simplest folder that `find_attempt` takes to this attempt."""
    attempt = os.path.realpath(attempt)
    parent = os.path.dirname(attempt)
    return parent if newest(parent) == attempt else attempt


def read_info(attempt: str) -> dict[str, Any]:
    """Read an attempt's run.json, or raise UsageError. `_report.checking` checks the types of a stored one."""
    path = os.path.join(attempt, "run.json")
    info = parse_object(read_stored(path, MOST_INFO_BYTES), path)
    if info.get("schema", SCHEMA) != SCHEMA:
        raise UsageError(f"{path} has schema {info['schema']}, and this firstfault reads {SCHEMA}")
    if missing := [name for name in _INFO_FIELDS if name not in info]:
        raise UsageError(f"{path} is damaged: it has no `{missing[0]}`")
    if info["exit"] is None:  # a run that could no longer replace its run.json leaves its ending in its lock
        with contextlib.suppress(UsageError):
            info |= parse_object(read_stored(lock := os.path.join(attempt, "lock"), ENDING_BYTES), lock)
    return info


def parse_object(text: bytes, where: str) -> dict[str, Any]:
    """Parse a JSON object, or raise a UsageError that says where the damage is."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise UsageError(f"{where} is damaged: it is not a JSON object")


def original_of(file: str) -> str:
    """Return a file's path within the user's project, if it is in the copy that Flower unpacks and runs."""
    return re.sub(r"^.*/apps/[\w-]+\.[\w-]+\.[^/]+\.[0-9a-f]{8}/", "", file)


def has_owner(attempt: str) -> bool:
    """Return whether a living process holds the attempt's lock."""
    try:
        with open(os.open(os.path.join(attempt, "lock"), os.O_RDONLY | os.O_NONBLOCK), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def read_stored(path: str, most_bytes: int) -> bytes:
    """Read a file, or raise UsageError. What is too large or would never end, such as a pipe, is refused at once."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise UsageError(f"{path} is not a file")
            if status.st_size > most_bytes:
                raise UsageError(f"{path} is beyond the limit of {most_bytes:,} bytes")
            return file.read(status.st_size)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def write_atomically(path: str, text: str) -> None:
    """Replace a file, so that a reader sees either the old text or all of the new."""
    draft = f"{path}.{os.urandom(6).hex()}.part"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def names_in(folder: str) -> list[str]:
    """Return the names in a folder, or none if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def numbers(run_folder: str) -> list[int]:
    """Return the numbers of a run's attempts."""
    names = names_in(run_folder)
    return [int(name[len(PREFIX) :]) for name in names if name.startswith(PREFIX) and name[len(PREFIX) :].isdecimal()]


def newest(run_folder: str) -> str | None:
    """Return the folder of a run's newest attempt, if it has any."""
    found = numbers(run_folder)
    return os.path.join(run_folder, f"{PREFIX}{max(found)}") if found else None
