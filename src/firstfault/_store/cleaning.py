"""Finds and deletes attempts. `--out` may name a folder that holds the user's files too, so nothing else is touched."""

import contextlib
import filecmp
import glob
import os
import shutil
from typing import NamedTuple

from firstfault._base.errors import UsageError
from firstfault._store import gitignore, runs

_COPIES = ("report.json", "share.json", "share.html")  # of the newest attempt's, in the run's folder


class AttemptUsage(NamedTuple):
    """Gives the time of an attempt's last change, and its bytes on disk."""

    changed: float
    path: str
    size: int


def find(folder: str) -> list[AttemptUsage]:
    """Return the attempts of the run in this folder and of those just below it, newest first. No link is followed."""
    try:
        below = [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    paths = [os.path.join(run, f"{runs.PREFIX}{number}") for run in (folder, *below) for number in runs.numbers(run)]
    return sorted((_measured(path) for path in paths if _is_attempt(path)), reverse=True)


def delete(attempt: str) -> None:
    """Delete an attempt, and its run folder too if nothing else is left there."""
    run = os.path.dirname(attempt)
    was_newest = runs.newest(run) == attempt
    try:
        for kept in glob.glob(os.path.join(glob.escape(attempt), runs.BLAMED, "quarantine*.txt")):
            if os.path.isfile(path := os.path.join(run, os.path.basename(kept))) and filecmp.cmp(kept, path, False):
                os.unlink(path)  # one that has been edited is the user's
        # These go last, so that what an interruption leaves is still known as an attempt, and stays out of git.
        for entry in sorted(os.scandir(attempt), key=lambda e: (e.name == "run.json", e.name == gitignore.NAME)):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        os.rmdir(attempt)
        for name in _COPIES if was_newest else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(run, name))
    except OSError as error:
        raise UsageError(f"cannot delete {error.filename}: {error.strerror}") from None
    if not runs.numbers(run):
        gitignore.remove_own(run)
    with contextlib.suppress(OSError):  # it holds more
        os.rmdir(run)
        if os.readlink(latest := os.path.join(os.path.dirname(run), runs.LATEST)) == os.path.basename(run):
            os.unlink(latest)


def _is_attempt(path: str) -> bool:
    try:
        return not os.path.islink(path) and bool(runs.read_info(path))
    except UsageError:
        return False


def _measured(attempt: str) -> AttemptUsage:
    changed, size = 0.0, 0
    for folder, _, names in os.walk(attempt):
        for name in names:
            with contextlib.suppress(OSError):  # a run that is going replaces its files
                status = os.lstat(os.path.join(folder, name))
                changed, size = max(changed, status.st_mtime), size + 512 * status.st_blocks
    return AttemptUsage(changed, attempt, size)
