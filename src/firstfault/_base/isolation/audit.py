"""Refuses Python's own calls with an outside effect, where the kernel cannot check system calls for us."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_ON_PATHS = "mkdir remove rmdir rename link symlink truncate chmod chown utime setxattr removexattr"
_ON_PATH = frozenset({"open", "sqlite3.connect", *(f"os.{name}" for name in _ON_PATHS.split())})
_OUTWARD = ("socket.connect", "socket.bind", "socket.send", "subprocess.", "fcntl.flock", "fcntl.lockf")
_OUTWARD += ("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill")  # type: ignore[assignment]
_local = threading.local()
_everywhere: list[tuple[list[str], Callable[[str], None]]] = []


def refuse_writes(writable: list[str], refuse: Callable[[str], None], *, every_thread: bool = False) -> None:
    """Make every later effect outside the `writable` folders first call `refuse`, which should raise."""
    _install()
    _local.rule = writable, refuse
    if every_thread:
        _everywhere.append(_local.rule)


@functools.cache
def _install() -> None:
    sys.addaudithook(_check)


def _check(event: str, arguments: tuple[Any, ...]) -> None:
    if not (rule := getattr(_local, "rule", None) or next(iter(_everywhere), None)):
        return
    writable, refuse = rule
    if event.startswith(_OUTWARD):
        refuse(f"call {event}")
    if event not in _ON_PATH or isinstance(arguments[0], int):
        return
    if event == "open" and not (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return
    path = os.path.realpath(os.fsdecode(arguments[0]))
    is_made = event == "os.mkdir" and os.path.isdir(path)
    if not (is_made or path == os.devnull or any(f"{path}/".startswith(f"{folder}/") for folder in writable)):
        refuse(f"write to {path}")
