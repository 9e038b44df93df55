"""Finding and reading the attempts in a run folder. docs/formats.md gives the layout."""

from __future__ import annotations

import _thread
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
PRIVATE = 0o700
IN_MEMORY = "firstfault-private-"  # how the name of a private run's folder in memory begins
PREFIX = "attempt-"
ENDING_BYTES = 1024  # claimed in the lock at the start, so that a run can say how it ended on a disk that is full
MOST_INFO_BYTES = 16 << 20
_INFO_TYPES: dict[str, type | tuple[type, ...]] = {
    "command": list,
    "directory": str,
    "policy": str,
    "started": str,
    "exit": (dict, type(None)),
}


def restore(attempt: str) -> None:
    """Programs do clear their output folder. A private run's is gone only when nobody is left to remove it again."""
    if not os.path.basename(os.path.dirname(attempt)).startswith(IN_MEMORY):
        os.makedirs(attempt, PRIVATE, exist_ok=True)
        gitignore.ignore_everything(attempt)


def find_attempt(path: str | os.PathLike[str]) -> str:
    """The folder of the newest attempt of a run, or the attempt that `path` names itself."""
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
    """The simplest folder that `find_attempt` takes to this attempt."""
    attempt = os.path.realpath(attempt)
    parent = os.path.dirname(attempt)
    return parent if newest(parent) == attempt else attempt


def read_info(attempt: str) -> dict[str, Any]:
    path = os.path.join(attempt, "run.json")
    try:
        info = json.loads(read_stored(path, MOST_INFO_BYTES))
    except (ValueError, RecursionError):
        info = None
    if isinstance(info, dict) and info.get("schema", SCHEMA) != SCHEMA:
        raise UsageError(f"{path} has schema {info['schema']}, and this firstfault reads {SCHEMA}")
    if isinstance(info, dict) and info.get("exit", ...) is None:
        info |= _last_word(attempt)
    if not isinstance(info, dict) or not all(isinstance(info.get(key, ...), kind) for key, kind in _INFO_TYPES.items()):
        raise UsageError(f"{path} is damaged")
    if not isinstance(gaps := info.get("unwatched", []), list) or not all(isinstance(each, str) for each in gaps):
        raise UsageError(f"{path} is damaged")
    return info


def _last_word(attempt: str) -> dict[str, Any]:
    """What a run that could no longer replace its run.json has left in its lock."""
    with contextlib.suppress(UsageError, ValueError, RecursionError):
        word = json.loads(read_stored(os.path.join(attempt, "lock"), ENDING_BYTES))
        return word if isinstance(word, dict) else {}
    return {}


def original_of(file: str) -> str:
    """Flower runs a copy of the user's project, which it unpacks. This is the file's path within that project."""
    return re.sub(r"^.*/apps/[\w-]+\.[\w-]+\.[^/]+\.[0-9a-f]{8}/", "", file)


def has_owner(attempt: str) -> bool:
    try:
        with open(os.open(os.path.join(attempt, "lock"), os.O_RDONLY | os.O_NONBLOCK), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def read_stored(path: str, most_bytes: int) -> bytes:
    """Raises UsageError, and at once for what is too large or would never end, such as a pipe."""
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
    draft = f"{path}.{os.getpid()}-{_thread.get_ident()}.part"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def numbers(run_folder: str) -> list[int]:
    try:
        names = os.listdir(run_folder)
    except OSError:
        return []
    return [int(name[len(PREFIX) :]) for name in names if name.startswith(PREFIX) and name[len(PREFIX) :].isdecimal()]


def newest(run_folder: str) -> str | None:
    found = numbers(run_folder)
    return os.path.join(run_folder, f"{PREFIX}{max(found)}") if found else None
