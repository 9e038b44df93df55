"""Makes a run folder, and writes an attempt into it whatever happens to the disk meanwhile."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import json
import os
import time

from firstfault._base import VERSION
from firstfault._base.errors import NoRoom, UsageError
from firstfault._base.terminal import say
from firstfault._store import gitignore, memory_history, runs
from firstfault._store.runs import write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_NO_ROOM = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DELETED = {
    "folder-deleted": "crashes and hangs after the run's folder was deleted, and processes that had ended by then"
}
_UNWRITABLE = {"folder-unwritable": "crashes, hangs and new processes while the run's folder could not be written"}


class Attempt:
    """Writes the folder of one start of the program. Its owner is the launcher, or a `watch` block."""

    def __init__(self, out: str | None, command: list[str], policy: str, *, private: bool = False) -> None:
        try:
            self.run_folder = _open_run_folder(out) if out is not None else new_default_folder()
            self.info: dict[str, Any] = {
                "schema": runs.SCHEMA,
                "version": VERSION,
                "command": command,
                "directory": "" if private else os.getcwd(),
                "private": private,
                "policy": policy,
                "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
                "exit": None,
                "gaps": {},
            }
            self.folder = self._create()
            if not private:  # its report holds no data
                gitignore.ignore_report(self.run_folder)
        except OSError as error:
            where = runs.DEFAULT_PARENT if out is None else out
            sort = NoRoom if error.errno in _NO_ROOM else UsageError
            raise sort(f"cannot record the run in {where}: {error.strerror}") from None
        if out is None:
            link_latest(self.run_folder)
        self.public_folder = self.run_folder  # the one that the user is told of
        self._complained = False
        self._began = time.monotonic()

    def finish(self, ending: dict[str, Any]) -> None:
        """Store how the program ended, in the lock if run.json cannot be written, and release the lock."""
        self.note_exit(ending)
        if not self.save_info():
            self.info["gaps"] |= _UNWRITABLE
            ending = {name: self.info[name] for name in ("exit", "seconds", "gaps") if name in self.info}
            with contextlib.suppress(OSError):
                os.pwrite(self._lock, json.dumps(ending).encode(), 0)
        os.close(self._lock)

    def note_exit(self, ending: dict[str, Any]) -> None:
        """Add the ending and the duration to `info`, without writing it."""
        self.info["exit"] = ending
        if not self.info["private"]:  # there the shared report has it, rounded
            self.info["seconds"] = round(time.monotonic() - self._began, 3)

    def save_info(self) -> bool:
        """Write run.json, and return whether that worked."""
        self._restore()
        return self._write(os.path.join(self.folder, "run.json"), json.dumps(self.info))

    def put(self, name: str, text: str) -> None:
        """Write a file into the attempt's folder and, while it is the newest attempt, into the run's."""
        self._restore()
        self._write(os.path.join(self.folder, name), text)
        if runs.newest(self.run_folder) == self.folder:
            self._write(os.path.join(self.run_folder, name), text)

    def _create(self) -> str:
        """Make the folder under another name and rename it, so that an early kill hides no earlier attempt."""
        draft = os.path.join(self.run_folder, f".{os.urandom(6).hex()}.part")
        os.mkdir(draft, runs.PRIVATE)
        try:
            if not self.info["private"]:
                gitignore.ignore_everything(draft)
            write_atomically(os.path.join(draft, "run.json"), json.dumps(self.info))
            self._lock = _hold_lock(draft)
            first = max(runs.numbers(self.run_folder), default=0) + 1
            paths = (os.path.join(self.run_folder, f"{runs.PREFIX}{n}") for n in itertools.count(first))
            return _claim(paths, lambda path: os.rename(draft, path))
        except OSError:
            import shutil

            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _restore(self) -> None:
        """Make the folder again if it is gone. Call it only to write, as the program may be about to make it itself."""
        info = os.path.join(self.folder, "run.json")
        if os.path.exists(info):
            return
        self.info["gaps"] |= _DELETED
        with contextlib.suppress(OSError):
            runs.restore(self.folder)
            if not self.info["private"]:
                gitignore.ignore_report(self.run_folder)
            if self.info["exit"] is None:
                self._lock, lost = _hold_lock(self.folder), self._lock
                os.close(lost)
            write_atomically(info, json.dumps(self.info))

    def _write(self, path: str, text: str) -> bool:
        try:
            write_atomically(path, text)
        except OSError as error:
            if not self._complained:
                say(f"cannot write {path}: {error.strerror}", safe=True)
            self._complained = True
            return False
        return True


def is_going(attempt: str) -> bool:
    """Return whether the attempt's owner lives, or a process on another machine may still be writing to it."""
    if runs.has_owner(attempt):
        return True
    with contextlib.suppress(UsageError):
        return runs.read_info(attempt)["exit"] is None and memory_history.is_going_elsewhere(attempt)
    return False


def _hold_lock(attempt: str) -> int:
    """Lock the attempt until this process ends, however it ends. That is how a reader tells running from killed."""
    lock = os.open(os.path.join(attempt, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with contextlib.suppress(OSError):
        os.write(lock, b" " * runs.ENDING_BYTES)
    return lock


def _claim(candidates: Iterator[str], make: Callable[[str], None] = lambda path: os.mkdir(path, runs.PRIVATE)) -> str:
    """Make the first folder that does not exist. Of several processes that try at once, one gets each."""
    while True:
        path = next(candidates)
        try:
            make(path)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        else:
            return path


def _open_run_folder(out: str) -> str:
    if not out:
        raise UsageError("the name of the run folder is empty")
    if os.path.exists(out) and not os.path.isdir(out):
        raise UsageError(f"cannot record the run in {out}: it is not a folder")
    os.makedirs(out, runs.PRIVATE, exist_ok=True)
    if os.path.exists(os.path.join(out, "report.json")) and not runs.numbers(out):
        raise UsageError(f"cannot record the run in {out}: it holds a report.json that would be overwritten")
    return os.path.realpath(out)


def new_default_folder() -> str:
    """Make a run folder under firstfault-runs/, named after the time."""
    parent = os.path.abspath(runs.DEFAULT_PARENT)
    with contextlib.suppress(FileExistsError):
        os.mkdir(parent)
        gitignore.ignore_everything(parent)
    stem = os.path.join(parent, time.strftime("%Y%m%d-%H%M%S"))
    return _claim(f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))


def link_latest(folder: str) -> None:
    """Point the link `latest` at this run folder."""
    with contextlib.suppress(OSError):  # some file systems have no links
        os.symlink(os.path.basename(folder), f"{folder}.link")
        try:
            os.replace(f"{folder}.link", os.path.join(os.path.dirname(folder), runs.LATEST))
        except OSError:
            os.unlink(f"{folder}.link")
