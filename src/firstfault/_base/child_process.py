"""Times a child process, listens to it and kills it. The caller starts it, as each needs another kind of fork."""

import contextlib
import os
import pickle
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

_HEADER = 8
_LONGEST_TICK = 1.0  # after a longer one the whole job was suspended, which is no silence


def send(pipe: int, message: object) -> None:
    """Write a message for `ChildProcess.listen`, from the child."""
    data = pickle.dumps(message)
    with open(pipe, "wb", closefd=False) as file:
        file.write(len(data).to_bytes(_HEADER, "little") + data)


def ending_of(status: int) -> str:
    """Return a signal's name for a negative exit status, and else "status N"."""
    if status >= 0:
        return f"status {status}"
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"


class ChildProcess:
    """Follows a child that has just been started, until `end` kills and reaps it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._started = self._ticked = time.monotonic()
        self._silence = 0.0

    @property
    def seconds(self) -> float:
        """Return how long ago the child was started."""
        return time.monotonic() - self._started

    def silence(self) -> float:
        """Return the seconds since the child last wrote to its pipe. Ask at least once a second."""
        last, self._ticked = self._ticked, time.monotonic()
        self._silence += min(self._ticked - last, _LONGEST_TICK)
        return self._silence

    def has_ended(self) -> bool:
        """Return whether the child has ended, without reaping it."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True

    def listen(self, pipe: int, gives_up: Callable[[], bool] = bool, *, poll_ms: int = 100) -> Iterator[Any]:
        """Yield the child's messages until it closes the pipe, or until `gives_up` says so."""
        received, poller, is_last = bytearray(), select.poll(), False
        poller.register(pipe)
        while not is_last:
            is_last = gives_up()  # asked before the pipe is read, so that the child's last messages are not lost
            if poller.poll(0 if is_last else poll_ms):
                if not (chunk := os.read(pipe, 1 << 16)):
                    return
                received += chunk
                if not is_last:
                    self._silence, self._ticked = 0.0, time.monotonic()
            while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER], "little")):
                yield pickle.loads(received[_HEADER:end])
                del received[:end]

    def wait(self, gives_up: Callable[[], bool]) -> bool:
        """Wait until the child ends, or until `gives_up` says so. Return whether it has ended."""
        while not (ended := self.has_ended()) and not gives_up():
            time.sleep(0.003)
        return ended

    def end(self, patience: float | None = None) -> int | None:
        """Kill the child and whatever it started, and return its exit status.

        Return None if the program has reaped it, so that its id is free again, or if it outlasts `patience` seconds.
        """
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            os.kill(self.pid, signal.SIGKILL)
            killed_at = self.seconds
            if patience is None or self.wait(lambda: self.seconds > killed_at + patience):
                return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return None
