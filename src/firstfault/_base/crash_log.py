"""Keeps this process's crash log. It is loaded before any framework, so it imports next to nothing."""

import atexit
import marshal
import os
import sys

from firstfault import _native
from firstfault._base import linux, namespaces

FOLDER = "live"  # in the attempt, while it runs. Each other namespace has its own, with its id after a dash
SUFFIX = ".box"
# The notes of a crash log. The bindings write BATCH too.
ABOUT, BATCH, CONTEXT, LINES, PAUSED, ENDED = range(6)

folder = ""  # empty while this process has no crash log
copying = False  # whether the next fork is a copy of ours
_monitor = (0, 0)  # the id and start time of the process that reads the crash log
_environment: dict[str, str] = {}
_namespace = ""
_about: dict[str, object] = {}


def start(environment: dict[str, str]) -> None:
    """Open the crash log and arm the signal handlers, under a launcher. Only the first call does anything."""
    if not _environment and namespaces.LAUNCHER in environment:
        _environment.update(environment)
        namespaces.launchers = environment[namespaces.LAUNCHER].split()[2]
        if _join_namespace():
            os.register_at_fork(after_in_child=_after_fork)
            atexit.register(_native.write_note, ENDED, b"1")
            _native.arm()


def folder_of(attempt: str, namespace: str | None) -> str:
    """Return the folder for the crash logs of a namespace."""
    return os.path.join(attempt, f"{FOLDER}-{namespace}" if namespace else FOLDER)


def _join_namespace() -> bool:
    """Open a crash log for this namespace's monitor: the launcher, or else a process that is started for the job."""
    global folder, _monitor, _namespace
    _namespace, attempt = namespaces.own_id(), _environment["FIRSTFAULT_RUN"]
    folder = folder_of(attempt, namespaces.current())
    if namespaces.current() is None:
        pid, started = map(int, _environment[namespaces.LAUNCHER].split()[:2])
        _monitor = pid, started
        return open_crash_log(role="process")
    from firstfault._base import monitor_process

    try:
        with monitor_process.locked(attempt):
            _monitor = monitor_process.find_or_start(folder, _environment)
            return open_crash_log(role="process")
    except OSError as error:
        return _give_up(error)


def _give_up(error: OSError) -> bool:
    global folder
    if not isinstance(error, FileNotFoundError):  # else the run is over, or its launcher will tell of the loss
        from firstfault._base import unwatched

        unwatched.note(os.path.dirname(folder), f"crashes and hangs of a process ({error.strerror})", "crashes")
    folder = ""
    return False


def open_crash_log(**about: object) -> bool:
    """Open a new crash log for this process, and return whether that worked."""
    try:
        name = f"{os.getpid()}-{os.urandom(4).hex()}{SUFFIX}"
        _native.open_crash_log(os.fsencode(os.path.join(folder, name)), _monitor[0])
    except OSError as error:
        return _give_up(error)
    _about.clear()
    _about.update(host=namespaces.own_host(), namespace=namespaces.current())
    started, _ = linux.vitals(os.getpid()) or (None, None)
    introduce(**{"started": started, "parent": os.getppid(), "rank": os.environ.get("RANK"), **about})
    return True


def introduce(**about: object) -> None:
    """Add to what the crash log tells the launcher about this process, such as its role or rank."""
    _about.update(about)
    _native.write_note(ABOUT, marshal.dumps(_about))


def is_attended() -> bool:
    """Return whether the monitor is still there to read the crash log."""
    return os.path.isdir(folder) and linux.is_alive(*_monitor)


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
        open_crash_log(role="process") if namespaces.own_id() == _namespace else _join_namespace()
