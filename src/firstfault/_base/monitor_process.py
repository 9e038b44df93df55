"""Starts the monitor of a namespace that is not the launcher's, from the first watched process in it.

The launcher can neither signal such a process nor, across hosts, see what it writes to a mapped file.
"""

import contextlib
import errno
import fcntl
import os
import signal
import sys
from collections.abc import Iterator

from firstfault import _native
from firstfault._base import PACKAGE_FOLDER, crash_log, linux

IDENTITY = "monitor"  # in the folder of crash logs: its pid and start time
# The program's own folder comes first on the path, and may hold a file that hides one of Python's modules.
_CODE = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from firstfault._diagnosis.crashes.remote_monitor import main
main(sys.argv[2])"""


@contextlib.contextmanager
def locked(attempt: str) -> Iterator[None]:
    """Keep this host's other processes from starting a monitor, and a monitor from ending."""
    descriptor = os.open(attempt, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # another thread may have forked
        os.close(descriptor)


def find_or_start(folder: str, environment: dict[str, str]) -> tuple[int, int]:
    """Return the pid and the start time of the monitor that reads this folder, or raise OSError. Hold the lock."""
    attempt, identity = os.path.dirname(folder), os.path.join(folder, IDENTITY)
    os.stat(crash_log.folder_of(attempt, None))  # the launcher removes it when the run is over
    os.makedirs(folder, 0o700, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, ValueError), open(identity) as file:
        pid, started = map(int, file.read().split())
        if linux.is_alive(pid, started):
            return pid, started
    if not (vitals := linux.vitals(pid := _start(attempt, environment))):
        raise OSError(errno.ESRCH, "its monitor could not be started")
    with open(identity, "w") as file:
        file.write(f"{pid} {vitals[0]}")
    return pid, vitals[0]


def _start(attempt: str, environment: dict[str, str]) -> int:
    """Start Python in a copy of this process, which the program does not see as a child and which takes no signal."""
    if not os.path.basename(sys.executable or "").startswith("python"):  # it would start the program again
        return -1
    command = [sys.executable, "-c", _CODE, os.path.dirname(os.path.dirname(PACKAGE_FOLDER)), attempt]
    variables = {**os.environ, **environment, "FIRSTFAULT_DISABLE": "1"}
    program, crash_log.copying = os.getpid(), True
    if (pid := _native.copy_aside(sys.maxsize)) == 0:
        try:
            os.setsid()
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            if os.getppid() == program:  # it adopts orphans, and its wait() would see a child that has called exec()
                signal.alarm(0)
                os.waitpid(os.posix_spawn(sys.executable, command, variables), 0)
            else:
                os.execve(sys.executable, command, variables)
        finally:
            os._exit(1)
    crash_log.copying = False
    return pid
