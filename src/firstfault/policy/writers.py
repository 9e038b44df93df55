"""Lets the program's other threads and child processes finish the files that they are writing, before a stop."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import stat
import sys
import threading
import time

from firstfault.terminal import say

# Waiting ends when the open files grow by less than this in one period, as a log does.
PERIOD_SECONDS, LEAST_BYTES = 10.0, 8192
LONGEST_SECONDS = 600.0
_POLL_SECONDS, _QUIET_POLLS = 0.05, 6  # a checkpoint of several files has none open between two of them
_IDLE_IN = ("threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "futures/thread.py")


def wait(own_folder: str, *, last_chance: bool = False) -> None:
    """Return once no file is being written in the background. Files under `own_folder` do not count.

    `last_chance` is for the end of the process, where a busy thread also gets a moment in which to open its file.
    """
    began = period_began = time.monotonic()
    sizes: dict[str, int] = {}
    grown = quiet = 0
    while quiet < _QUIET_POLLS and time.monotonic() - began < LONGEST_SECONDS:
        children = [child.pid for child in multiprocessing.active_children() if child.pid]
        pids = [os.getpid()] if _has_busy_thread() else []
        inherited = _open_files(os.getpid(), own_folder) if children else {}
        files = {path: size for pid in pids for path, size in _open_files(pid, own_folder).items()}
        files |= {k: size for pid in children for k, size in _open_files(pid, own_folder).items() if k not in inherited}
        if not files and not (pids and (sizes or last_chance)):
            return
        if files and not sizes:
            say(f"waiting for the program to finish writing {', '.join(sorted(files)[:3])}")
        quiet = 0 if files else quiet + 1
        grown += sum(abs(size - sizes.get(path, size)) for path, size in files.items())
        sizes |= files
        if time.monotonic() - period_began > PERIOD_SECONDS:
            if grown < LEAST_BYTES:
                return
            period_began, grown = time.monotonic(), 0
        time.sleep(_POLL_SECONDS)


def _has_busy_thread() -> bool:
    """Return whether another thread is doing something other than waiting for work."""
    others = (frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident())
    return any(not frame.f_code.co_filename.endswith(_IDLE_IN) for frame in others)


def _open_files(pid: int, own_folder: str) -> dict[str, int]:
    """Return the size of each file that a process has open for writing and has changed lately. Logs append."""
    files = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/fdinfo/{descriptor}") as info:
                flags = int(info.read().partition("flags:")[2].split()[0], 8)
                path, status = os.readlink(link := f"/proc/{pid}/fd/{descriptor}"), os.stat(link)
                is_written = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND and int(descriptor) > 2
                is_file = stat.S_ISREG(status.st_mode) and status.st_nlink and not path.startswith(own_folder + os.sep)
                if is_written and is_file and time.time() - status.st_mtime < PERIOD_SECONDS:
                    files[path] = status.st_size
    return files
