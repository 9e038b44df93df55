"""Lets the program's other threads and child processes finish the files that they are writing, before a stop."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import sys
import threading
import time
import traceback
from pathlib import PurePath
from types import FrameType

from firstfault._base import linux
from firstfault._base.terminal import say

# Waiting ends when the open files grow by less than this in one period, as a log does.
PERIOD_SECONDS, LEAST_BYTES = 10.0, 8192
LONGEST_SECONDS = 600.0
_POLL_SECONDS, _QUIET_POLLS = 0.05, 4  # a checkpoint of several files has none open between two of them
_LONGEST_PATH = 4096
_IDLE_IN = ("threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "futures/thread.py")


def wait(own_folder: str, *, last_chance: bool = False) -> None:
    """Return once no file is being written in the background. Files under `own_folder` do not count.

    `last_chance` is for the end of the process, where a busy thread also gets a moment in which to open its file.
    """
    began = period_began = time.monotonic()
    sizes: dict[str, int] = {}
    in_progress: set[str] = set()
    grown = quiet = 0
    while quiet < _QUIET_POLLS and time.monotonic() - began < LONGEST_SECONDS:
        threads, own = _busy_threads(), _open_files(os.getpid(), own_folder)
        children = (_open_files(child.pid, own_folder) for child in multiprocessing.active_children() if child.pid)
        theirs = {path: size for files in children for path, size in files.items() if path not in own}
        if not theirs and not (threads and (own or sizes or last_chance)):
            return
        files = own | theirs
        # A file that no other thread holds, and that stands still, is the stopping thread's own.
        changes = {path: abs(size - sizes.get(path, size)) for path, size in files.items()}
        found = {*theirs, *_held_by(threads).intersection(own), *filter(changes.get, files)}
        if found and not in_progress:
            say(f"waiting for the program to finish writing {', '.join(sorted(found)[:3])}")
        in_progress |= found
        sizes |= files
        grown += sum(changes.values())
        quiet = quiet + 1 if in_progress.isdisjoint(files) else 0
        if time.monotonic() - period_began > PERIOD_SECONDS:
            if grown < LEAST_BYTES:
                return
            period_began, grown = time.monotonic(), 0
        time.sleep(_POLL_SECONDS)


def _busy_threads() -> list[FrameType]:
    """Return the innermost frame of each other thread that is doing something other than waiting for work."""
    others = (frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident())
    return [frame for frame in others if not frame.f_code.co_filename.endswith(_IDLE_IN)]


def _held_by(threads: list[FrameType]) -> set[str]:
    """Return the paths that the local variables of these threads name, or have open."""
    frames = (frame for top in threads for frame, _ in traceback.walk_stack(top) if frame.f_code.co_name != "<module>")
    paths = set()
    for value in (value for frame in frames for value in list(frame.f_locals.values())):
        with contextlib.suppress(OSError, ValueError):
            if issubclass(type(value), io.IOBase):
                paths.add(linux.path_of_descriptor(os.getpid(), value.fileno()))
            elif issubclass(type(value), str | PurePath) and len(str(value)) < _LONGEST_PATH:
                paths.add(os.path.realpath(value))
    return paths


def _open_files(pid: int, own_folder: str) -> dict[str, int]:
    """Return the size of each file that a process has open for writing and has changed lately. Logs append."""
    recent = (file for file in linux.files_being_written(pid) if time.time() - file[1].st_mtime < PERIOD_SECONDS)
    return {path: status.st_size for path, status in recent if not path.startswith(own_folder + os.sep)}
