"""Runs the user's `--notify` command at a fault."""

from __future__ import annotations

from firstfault._base.terminal import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen

PATIENCE_SECONDS = 30


class Notifier:
    """Runs the command at most once, beside the program, which it can neither hold up nor take input from."""

    def __init__(self, command: str | None, folder: str) -> None:
        self._command = command
        self._folder = folder
        self._child: Popen[bytes] | None = None

    def send(self) -> None:
        """Start the command, unless it has been started before."""
        command, self._command = self._command, None
        if command:
            import subprocess

            shell = ["/bin/sh", "-c", f'{command.strip()} "$1"', "firstfault", self._folder]
            try:
                self._child = subprocess.Popen(shell, stdin=subprocess.DEVNULL, stdout=2)
            except OSError as error:
                say(f"cannot run the notify command: {error.strerror}", safe=True)

    def wait(self) -> None:
        """Wait a limited time for the command to end, and say if it failed."""
        if self._child is None:
            return
        from subprocess import TimeoutExpired

        try:
            if status := self._child.wait(PATIENCE_SECONDS):
                say(f"the notify command failed with status {status}", safe=True)
        except TimeoutExpired:
            say(f"the notify command is still running after {PATIENCE_SECONDS} s, as process {self._child.pid}")
