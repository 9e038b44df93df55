"""Tells apart the processes of a run that spans several hosts or PID namespaces, where one pid may name several.

A namespace's id is that of its host, a dash, and a checksum of the namespace. The launcher's own is left out of names.
"""

from __future__ import annotations

import os

from firstfault._base import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

LAUNCHER = "FIRSTFAULT_LAUNCHER"  # holds its pid, its start time and its namespace's id

launchers = "".join(os.environ.get(LAUNCHER, "").split()[2:])
_ids: dict[int, str] = {}


def own_id() -> str:
    """Return the id of this process's PID namespace."""
    if (number := linux.pid_namespace()) not in _ids:
        import zlib

        first_process = linux.vitals(1) or (0, 0)  # its start tells the namespace from an earlier one of its number
        texts = f"{linux.boot_id()} {host()}", f"{number} {first_process[0]}"
        _ids[number] = "-".join(f"{zlib.crc32(os.fsencode(text)):08x}" for text in texts)
    return _ids[number]


def current() -> str | None:
    """Return the id of this process's namespace, or None if it is the launcher's or there is no launcher."""
    return own_id() if launchers and launchers != own_id() else None


def host() -> str:
    """Return this host's name."""
    return os.fsencode(os.uname().nodename).decode(errors="replace")


def is_on_this_host(namespace: str) -> bool:
    """Return whether a namespace's processes share our kernel, and so keep a mapped file that we unlink."""
    return namespace.partition("-")[0] == own_id().partition("-")[0]


def own_host() -> str | None:
    """Return the `host` of a finding about this process, which is None in the launcher's namespace."""
    return current() and host()


def tag_of(pid: int, namespace: str | None) -> str:
    """Return what stands for a process in the names of its files."""
    return f"{pid}-{namespace}" if namespace else str(pid)


def own_tag() -> str:
    """Return what stands for this process in the names of its files."""
    return tag_of(os.getpid(), current())


def own_files(paths: Iterable[Path]) -> list[Path]:
    """Return those of the files named WORD-TAG that processes of this namespace wrote."""
    return [path for path in paths if "-".join(path.stem.split("-")[2:]) == (current() or "")]
