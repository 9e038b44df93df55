"""The run folder and its attempts. docs/formats.md gives the layout."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import itertools
import json
import os
import re
import time

from firstfault import __version__
from firstfault.errors import UsageError
from firstfault.terminal import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from firstfault.report import Report
    from firstfault.settings import Settings

SCHEMA = 1
DEFAULT_PARENT = "firstfault-runs"
LATEST = "latest"
PRIVATE = 0o700
IN_MEMORY = "firstfault-private-"  # how the name of a private run's folder in memory begins
_PREFIX = "attempt-"
_INFO_TYPES: dict[str, type | tuple[type, ...]] = {
    "command": list,
    "directory": str,
    "policy": str,
    "started": str,
    "exit": (dict, type(None)),
}


class Attempt:
    """One start of the program, as its owner sees it: the launcher, or a `watch` block."""

    refresh_seconds = float("inf")  # how often the report is published although no fault has come

    def __init__(self, out: str | None, command: list[str], policy: str, *, private: bool = False) -> None:
        try:
            self.run_folder = _open_run_folder(out) if out is not None else link_latest(new_default_folder())
            self.folder = _claim(os.path.join(self.run_folder, f"{_PREFIX}{n}") for n in itertools.count(self._next()))
            # Held until this process ends, however it ends: this is how a reader tells running from killed.
            self._lock = os.open(os.path.join(self.folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.info: dict[str, Any] = {
                "schema": SCHEMA,
                "version": __version__,
                "command": command,
                "directory": "" if private else os.getcwd(),
                "private": private,
                "policy": policy,
                "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
                "exit": None,
            }
            write_atomically(os.path.join(self.folder, "run.json"), json.dumps(self.info))
        except OSError as error:
            where = DEFAULT_PARENT if out is None else out
            raise UsageError(f"cannot record the run in {where}: {error.strerror}") from None
        self.public_folder = self.run_folder  # the one that the user is told of
        self._complained = False
        self._began = time.monotonic()

    def finish(self, ending: dict[str, Any]) -> None:
        self.note_exit(ending)
        self.save_info()
        os.close(self._lock)

    def note_exit(self, ending: dict[str, Any]) -> None:
        self.info["exit"] = ending
        if not self.info["private"]:  # there the shared report has it, rounded
            self.info["seconds"] = round(time.monotonic() - self._began, 3)

    def save_info(self) -> None:
        self._write(os.path.join(self.folder, "run.json"), json.dumps(self.info))

    def publish(self, report: str) -> None:
        self.put("report.json", report)

    def put(self, name: str, text: str) -> None:
        """In the attempt's folder and, while it is the newest, in the run's."""
        self._write(os.path.join(self.folder, name), text)
        if _newest(self.run_folder) == self.folder:
            self._write(os.path.join(self.run_folder, name), text)

    def public(self, report: Report) -> Report:
        """As much of the report as may be kept."""
        return report

    def shown(self, report: Report) -> Report:
        """As much of the report as stderr may be given."""
        return report

    def close(self) -> None:
        """Call when all has been published and shown."""

    def _next(self) -> int:
        return max(_numbers(self.run_folder), default=0) + 1

    def _write(self, path: str, text: str) -> None:
        try:
            restore(self.folder)
            write_atomically(path, text)
        except OSError as error:
            if not self._complained:
                say(f"cannot write {path}: {error.strerror}", safe=True)
            self._complained = True


def begin(out: str | None, command: list[str], settings: Settings) -> Attempt:
    if not settings.private:
        return Attempt(out, command, settings.policy)
    from firstfault.sharing.private import PrivateAttempt

    return PrivateAttempt(out, command, settings)


def restore(attempt: str) -> None:
    """Programs do clear their output folder. A private run's is gone only when nobody is left to remove it again."""
    if not os.path.basename(os.path.dirname(attempt)).startswith(IN_MEMORY):
        os.makedirs(attempt, PRIVATE, exist_ok=True)


def find_attempt(path: str | os.PathLike[str]) -> str:
    """The folder of the newest attempt of a run, or the attempt that `path` names itself."""
    path = os.fspath(path)
    if not os.path.isdir(path):
        raise UsageError(f"{path} is not a folder" if os.path.exists(path) else f"there is no folder {path}")
    if not os.access(path, os.R_OK | os.X_OK):
        raise UsageError(f"cannot read {path}: Permission denied")
    if attempt := _newest(path):
        return attempt
    if os.path.exists(os.path.join(path, "run.json")):
        return path
    if attempt := _newest(os.path.join(path, LATEST)):
        return attempt
    raise UsageError(f"{path} holds no firstfault run")


def address(attempt: str) -> str:
    """The simplest folder that `find_attempt` takes to this attempt."""
    attempt = os.path.realpath(attempt)
    parent = os.path.dirname(attempt)
    return parent if _newest(parent) == attempt else attempt


def read_info(attempt: str) -> dict[str, Any]:
    path = os.path.join(attempt, "run.json")
    try:
        with open(path, encoding="utf-8") as file:
            info = json.load(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        info = None
    if isinstance(info, dict) and info.get("schema", SCHEMA) != SCHEMA:
        raise UsageError(f"{path} has schema {info['schema']}, and this firstfault reads {SCHEMA}")
    if not isinstance(info, dict) or not all(isinstance(info.get(key, ...), kind) for key, kind in _INFO_TYPES.items()):
        raise UsageError(f"{path} is damaged")
    return info


def original_of(file: str) -> str:
    """Flower runs a copy of the user's project, which it unpacks. This is the file's path within that project."""
    return re.sub(r"^.*/apps/[\w-]+\.[\w-]+\.[^/]+\.[0-9a-f]{8}/", "", file)


def has_owner(attempt: str) -> bool:
    try:
        with open(os.path.join(attempt, "lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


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


def _numbers(run_folder: str) -> list[int]:
    try:
        names = os.listdir(run_folder)
    except OSError:
        return []
    return [
        int(name[len(_PREFIX) :]) for name in names if name.startswith(_PREFIX) and name[len(_PREFIX) :].isdecimal()
    ]


def _newest(run_folder: str) -> str | None:
    numbers = _numbers(run_folder)
    return os.path.join(run_folder, f"{_PREFIX}{max(numbers)}") if numbers else None


def _claim(candidates: Iterator[str]) -> str:
    """Make the first folder that does not exist. Of several processes that try at once, one gets each."""
    while True:
        path = next(candidates)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, PRIVATE)
            return path


def _open_run_folder(out: str) -> str:
    if not out:
        raise UsageError("the name of the run folder is empty")
    if os.path.exists(out) and not os.path.isdir(out):
        raise UsageError(f"cannot record the run in {out}: it is not a folder")
    os.makedirs(out, PRIVATE, exist_ok=True)
    if os.path.exists(os.path.join(out, "report.json")) and not _numbers(out):
        raise UsageError(f"cannot record the run in {out}: it holds a report.json that would be overwritten")
    return os.path.realpath(out)


def new_default_folder() -> str:
    parent = os.path.abspath(DEFAULT_PARENT)
    with contextlib.suppress(FileExistsError):
        os.mkdir(parent)
        write_atomically(os.path.join(parent, ".gitignore"), "*\n")
    stem = os.path.join(parent, time.strftime("%Y%m%d-%H%M%S"))
    return _claim(f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))


def link_latest(folder: str) -> str:
    with contextlib.suppress(OSError):  # some file systems have no links
        os.symlink(os.path.basename(folder), f"{folder}.link")
        try:
            os.replace(f"{folder}.link", os.path.join(os.path.dirname(folder), LATEST))
        except OSError:
            os.unlink(f"{folder}.link")
    return folder
