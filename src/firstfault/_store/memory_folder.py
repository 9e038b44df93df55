"""Provides a folder that is never on a disk, and that does not outlive its process."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile

from firstfault._base import linux
from firstfault._base.errors import UsageError
from firstfault._store import runs

# It waits for the pipe to close, which happens however we end. Our children may write for a moment longer.
_REMOVER = 'exec 3<&0; trap "" HUP INT TERM; (read -r _ <&3; rm -rf -- "$1" || { sleep 2; rm -rf -- "$1"; }) &'


class MemoryFolder:
    """Makes a folder on a tmpfs, and starts a shell that removes it when this process ends."""

    def __init__(self) -> None:
        parent = _file_system_in_memory()
        _remove_abandoned(parent)
        reader, self._pipe = os.pipe()
        try:
            self.path = tempfile.mkdtemp(prefix=runs.IN_MEMORY, dir=parent)
            quiet = subprocess.DEVNULL
            command = ["/bin/sh", "-c", _REMOVER, "firstfault", self.path]
            path = {"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])}
            subprocess.run(command, stdin=reader, stdout=quiet, stderr=quiet, cwd="/", env=path, start_new_session=True)
        except OSError as error:
            os.close(self._pipe)
            raise UsageError(f"cannot keep a private run in {parent}: {error.strerror}") from None
        finally:
            os.close(reader)

    def remove(self) -> None:
        """Remove the folder now."""
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._pipe)


def _file_system_in_memory() -> str:
    in_memory = linux.devices_in_memory()
    for folder in ("/dev/shm", os.environ.get("XDG_RUNTIME_DIR", ""), os.environ.get("TMPDIR") or "/tmp"):
        with contextlib.suppress(OSError):
            device = os.stat(folder).st_dev
            if f"{os.major(device)}:{os.minor(device)}" in in_memory and os.access(folder, os.W_OK | os.X_OK):
                return folder
    raise UsageError("a private run is kept in memory, and none of /dev/shm, XDG_RUNTIME_DIR and TMPDIR is a tmpfs")


def _remove_abandoned(parent: str) -> None:
    """Remove the folders whose run was killed with its remover. An attempt is locked before it has a run.json."""
    for info in glob.glob(os.path.join(glob.escape(parent), f"{runs.IN_MEMORY}*", "attempt-1", "run.json")):
        folder = os.path.dirname(attempt := os.path.dirname(info))
        with contextlib.suppress(OSError):
            if os.lstat(folder).st_uid == os.geteuid() and not runs.has_owner(attempt):
                shutil.rmtree(folder)
