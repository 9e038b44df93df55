"""Finishes the isolation of a forked child, after the engine has detached its descriptors and its memory."""

import ctypes
import os
import struct
import sys
import threading

from firstfault import _native
from firstfault._base import crash_log
from firstfault._base.isolation import audit


def scratch_folder() -> str:
    """Return a new path for the files that a child writes. It is made on the first write, and the parent removes it."""
    places = (crash_log.folder, os.environ.get("TMPDIR", ""))
    parent = next((place for place in places if os.access(place, os.W_OK)), "/tmp")
    return os.path.join(os.path.realpath(parent), f"firstfault-scratch-{os.urandom(8).hex()}")


def refuse_writes(writable: list[str]) -> None:
    """Make Python's own writes fail, for a kernel that cannot redirect them."""

    def refuse(attempt: str) -> None:
        raise PermissionError(f"a diagnosis may not {attempt}")

    audit.refuse_writes(writable, refuse, every_thread=True)


def adopt_databases(owner: int) -> None:
    """Let the calling thread use the SQLite connections of the thread `owner`, which sqlite3 would refuse."""
    if (sqlite := sys.modules.get("_sqlite3")) is None:
        return
    for connection in _native.find_instances(sqlite.Connection):
        body = ctypes.string_at(id(connection), sqlite.Connection.__basicsize__)
        if (offset := body.find(struct.pack("L", owner))) >= 0:
            ctypes.c_ulong.from_address(id(connection) + offset).value = threading.get_ident()
