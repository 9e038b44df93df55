"""Keeps this process's crash log. It is loaded before any framework, so it imports next to nothing."""

import atexit
import marshal
import os
import sys

from firstfault import _native
from firstfault._base import linux

FOLDER = "live"  # in the attempt, while it runs
SUFFIX = ".box"
# The notes of a crash log. The bindings write BATCH too.
ABOUT, BATCH, CONTEXT, LINES, PAUSED, ENDED = range(6)

folder = ""  # empty while this process has no crash log
copying = False  # whether the next fork is a copy of ours
_launcher = (0, 0)
_about: dict[str, object] = {}


def start(environment: dict[str, str]) -> None:
    """Open the crash log and arm the signal handlers, under a launcher. Only the first call does anything."""
    global folder, _launcher
    if _launcher == (0, 0) and "FIRSTFAULT_LAUNCHER" in environment:
        pid, started = map(int, environment["FIRSTFAULT_LAUNCHER"].split())
        _launcher = pid, started
        folder = os.path.join(environment["FIRSTFAULT_RUN"], FOLDER)
        if open_crash_log(role="process"):
            os.register_at_fork(after_in_child=_after_fork)
            atexit.register(_native.write_note, ENDED, b"1")
            _native.arm()


def open_crash_log(**about: object) -> bool:
    """Open a new crash log for this process, and return whether that worked."""
    global folder
    try:
        name = f"{os.getpid()}-{os.urandom(4).hex()}{SUFFIX}"
        _native.open_crash_log(os.fsencode(os.path.join(folder, name)), _launcher[0])
    except OSError as error:
        if not isinstance(error, FileNotFoundError):  # else the run is over, or its launcher will tell of the loss
            from firstfault._base import unwatched

            unwatched.note(os.path.dirname(folder), f"crashes and hangs of a process ({error.strerror})", "crashes")
        folder = ""
        return False
    _about.clear()
    started, _ = linux.vitals(os.getpid()) or (None, None)
    introduce(**{"started": started, "parent": os.getppid(), "rank": os.environ.get("RANK"), **about})
    return True


def introduce(**about: object) -> None:
    """Add to what the crash log tells the launcher about this process, such as its role or rank."""
    _about.update(about)
    _native.write_note(ABOUT, marshal.dumps(_about))


def is_attended() -> bool:
    """Return whether the launcher is still there to read the crash log."""
    return os.path.isdir(folder) and linux.is_alive(*_launcher)


class pause_hang_timer:
    """Marks a block of firstfault's own work, which is no hang however long it takes."""

    _depth = 0

    def __enter__(self) -> None:
        pause_hang_timer._depth += 1
        _native.write_note(PAUSED, b"1")

    def __exit__(self, *error: object) -> None:
        pause_hang_timer._depth -= 1
        _native.write_note(PAUSED, b"1" if pause_hang_timer._depth else b"")


def _after_fork() -> None:
    isolation = sys.modules.get("firstfault._base.isolation")
    if folder and not copying and not (isolation and isolation.is_forking()):
        open_crash_log(role="process")
