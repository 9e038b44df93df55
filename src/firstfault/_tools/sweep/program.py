"""Sweeps the data that a program builds. The program runs, with its writes diverted, until it first reads that data."""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from firstfault import _native
from firstfault._base import PACKAGE_FOLDER
from firstfault._base.errors import UsageError
from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine.identity import Identity
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._tools.sweep.interception import FOLDER, REQUEST, SOCKET
from firstfault._tools.sweep.local import News
from firstfault._tools.sweep.reading import Progress
from firstfault._tools.sweep.request import Request

_POLL_SECONDS = 0.2
_LONGEST_TEMPORARY = 40  # the path of a socket has 107 bytes at most
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "TORCH_HOME", "KERAS_HOME")


class Program:
    """Starts the program, and has the first of its processes that reaches the data sweep it."""

    identity: Identity

    def __init__(self, request: Request, argv: list[str]) -> None:
        self._cleanup = contextlib.ExitStack()
        try:
            self._connection = self._start(request, argv)
            self.identity, self.is_filtered = self._ask("identity")
        except BaseException:
            self.close()
            raise

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Load these samples, and yield the results so far."""
        return self._results("sweep", samples)

    def read(self) -> Generator[Progress]:
        """Read the stream, and yield the results so far."""
        return self._results("read")

    def close(self) -> None:
        """End the program, and remove what it has written."""
        self._cleanup.close()

    def _start(self, request: Request, argv: list[str]) -> Connection:
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < _LONGEST_TEMPORARY else "/tmp"
        folder = os.path.realpath(tempfile.mkdtemp(prefix="firstfault-", dir=parent))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with open(os.path.join(folder, REQUEST), "wb") as file:
            pickle.dump(request, file)
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(os.path.join(folder, SOCKET))
            server.listen()
            server.settimeout(_POLL_SECONDS)
            # Writes are diverted for one thread and what it starts, and this one has the results to write.
            with ThreadPoolExecutor(1) as thread:
                process = thread.submit(_launch, argv, folder, "writes" in request.allow).result()
            self._cleanup.callback(_end, process)
            while (status := process.poll()) is None:
                with contextlib.suppress(TimeoutError):
                    return self._cleanup.enter_context(Connection(server.accept()[0].detach()))
        sought = f"it read {request.like.identity}" if request.like else "it iterated a DataLoader"
        hint = "; if it must really write its files to get there, add --allow writes" if status else ""
        raise UsageError(f"{shlex.join(request.program)} ended with status {status} before {sought}{hint}")

    def _results(self, *order: object) -> Generator[Any]:
        message = self._ask(*order)
        while message is not None:
            yield message
            message = self._ask()

    def _ask(self, *order: object) -> Any:
        try:
            if order:
                self._connection.send(order)
            message = self._connection.recv()
        except (EOFError, OSError):
            raise UsageError("the program died while its data was being swept") from None
        if isinstance(message, UsageError):
            raise message
        return message


def _launch(argv: list[str], folder: str, may_write: bool) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "FIRSTFAULT_RUN"}
    paths = [PACKAGE_FOLDER + "_boot", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {FOLDER: folder, "PYTHONPATH": os.pathsep.join(paths), "WANDB_MODE": "disabled"}
    if not may_write:
        environment["TMPDIR"] = temporary = os.path.join(folder, "tmp")
        os.mkdir(temporary)
        caches = [os.path.expanduser("~/.cache"), "/dev/shm", *filter(None, map(os.environ.get, _CACHES))]
        here = os.path.join(os.getcwd(), "")
        writable = [path for path in map(os.path.realpath, caches) if not here.startswith(os.path.join(path, ""))]
        scratch = os.fsencode(os.path.join(folder, "scratch"))
        if not _native.redirect_writes(scratch, [os.fsencode(path) for path in (temporary, *writable)]):
            say("warning: this system cannot divert writes, so the program makes its usual ones until it is stopped")
    try:
        return subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        raise UsageError(f"cannot run {argv[0]}: {error.strerror}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    """Kill the program, so that none of its handlers saves a checkpoint. A rank in another session exits by itself."""
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
