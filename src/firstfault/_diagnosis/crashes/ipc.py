"""Passes messages between the launcher and the program, as files beside the crash logs.

The launcher asks a `question`, and a copy of the process that holds the dataset gives the `answer`. The parent of a
dead worker tells of its `death`, and waits for the `decision`, as does a rank that is `stranded` in a collective.
A remote monitor gives a `reply` to each of the launcher's `request`s, and leaves it each `crash` that is not decided.
A rank that the launcher wakes answers with its `progress`.
"""

from __future__ import annotations

import json
import os

from firstfault._store.runs import write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Message = dict[str, Any]

DECISION = "decision"


def _path(folder: str, sort: str, pid: int) -> str:
    return os.path.join(folder, f"{sort}-{pid}.json")


def post(folder: str, sort: str, pid: int, message: Message) -> bool:
    """Leave a message about a process, and return whether it could be written."""
    try:
        write_atomically(_path(folder, sort, pid), json.dumps(message))
    except OSError:  # the run is over, or its folder is full or read-only
        return False
    return True


def gets_through(folder: str) -> bool:
    """Return whether messages can be written, so that there is any use in waiting for one."""
    return post(folder, "probe", os.getpid(), {}) and take(folder, "probe", os.getpid()) is not None


def is_waiting(folder: str, sort: str, pid: int) -> bool:
    """Return whether such a message has been posted and not yet taken."""
    return os.path.exists(_path(folder, sort, pid))


def take(folder: str, sort: str, pid: int, wanted: Callable[[Message], bool] = lambda _: True) -> Message | None:
    """Remove and return a message, if it is there and `wanted`. Of several processes that try, one gets it."""
    try:
        with open(_path(folder, sort, pid), encoding="utf-8") as file:
            if not wanted(message := dict(json.load(file))):
                return None
            os.unlink(file.name)
            return message
    except (OSError, ValueError):
        return None


def _wake_up_address(folder: str, pid: int) -> str:
    """Return a socket's name that is in no file system. A special file would break a program that copies its folder."""
    status = os.stat(folder)
    return f"\0firstfault-{status.st_dev}-{status.st_ino}-{pid}"


def open_wake_up(folder: str, pid: int) -> int | None:
    """Return a descriptor that gives a byte at each `wake` of this process, or None if there can be none."""
    import socket

    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
            receiver.setblocking(True)  # whatever default timeout the program has set
            receiver.bind(_wake_up_address(folder, pid))
            return receiver.detach()
    except OSError:
        return None


def wake(folder: str, pid: int) -> bool:
    """Wake the thread that reads a process's descriptor, and return whether there is one."""
    import socket

    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            return bool(sender.sendto(b"1", socket.MSG_DONTWAIT, _wake_up_address(folder, pid)))
    except OSError:
        return False


def subjects(names: list[str], sort: str) -> list[int]:
    """Return the processes that the messages among these file names are about."""
    return [int(name[len(sort) + 1 : -5]) for name in names if name.startswith(f"{sort}-") and name.endswith(".json")]
