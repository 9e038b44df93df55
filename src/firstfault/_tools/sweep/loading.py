"""Checks each sample in a worker, and finds where a worker died or hung."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import itertools
import json
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine.workers import Task
from firstfault._tools.sweep.checks import LONGEST_TEXT, Checks, encode, place, raised
from firstfault._tools.sweep.request import short_path
from firstfault._tools.sweep.target import Target

_STACK_SIGNAL = signal.SIGVTALRM
_STACK_SECONDS = 1.0
_TASKS = (__file__, os.path.join(os.path.dirname(__file__), "reading.py"))  # the outer frames are the supervisor's
_FRAME = re.compile(r'  File "(.*)", line (\d+) in ')


class Loading(Task):
    """Loads and checks the samples of a dataset."""

    def __init__(self, target: Target, checks: Checks, worker: int = 0) -> None:
        self._dataset, self._checks = target.dataset, checks
        self._become_worker = functools.partial(target.become_worker, worker)
        self._crash_log = _native.WorkerLog()
        self._sampled: dict[int, dict[str, str]] = {}
        str(Message("sweep.unreported"))  # loads the catalogue once, and not in every worker that fails
        try:
            self._folder = tempfile.mkdtemp(prefix="firstfault-sweep-")
        except OSError as error:
            raise UsageError(f"cannot make a temporary folder: {error.strerror}") from None

    def close(self) -> None:
        """Remove the workers' temporary files."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self) -> int:
        with contextlib.suppress(OSError):
            stack = os.open(self._path(os.getpid(), "stack"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            faulthandler.enable(stack, all_threads=False)
            faulthandler.register(_STACK_SIGNAL, stack, all_threads=False)
        self._crash_log.begin(os.fsencode(self._path(os.getpid(), "box")))
        self._become_worker()
        return super().start()

    def load(self, index: int) -> bytes | None:
        try:
            sample = self._dataset[index]
            if hasattr(sample, "__next__") and isinstance(sample, Iterator):  # a loader that yields a file's rows
                return next(filter(None, map(self._checks.failure, sample)), None)
            return self._checks.failure(sample)
        except BaseException as error:
            return encode("raise", *raised(error))

    def interrupt(self, worker: int) -> None:
        self._sampled[worker] = self._native_facts(worker, living=True)
        with contextlib.suppress(OSError):
            os.kill(worker, _STACK_SIGNAL)
            give_up, size = time.monotonic() + _STACK_SECONDS, 0
            while size != (size := os.path.getsize(self._path(worker, "stack"))) or not size:
                if time.monotonic() > give_up:
                    break
                time.sleep(0.005)

    def examine(self, worker: int, died: bool) -> bytes:
        facts = self._sampled.pop(worker, {})
        if died:
            facts = facts or self._native_facts(worker, living=False)
            with contextlib.suppress(OSError), open(self._path(worker, "stack"), errors="replace") as stack:
                frames = [(_unescaped(file), int(line)) for file, line in _FRAME.findall(stack.read())]
                frames = list(itertools.takewhile(lambda frame: frame[0] not in _TASKS, frames))
                facts["line"] = place(frames)
        for kind in ("stack", "box"):
            with contextlib.suppress(OSError):
                os.unlink(self._path(worker, kind))
        return json.dumps(facts).encode()

    def _native_facts(self, worker: int, living: bool) -> dict[str, str]:
        if (crash := self._crash_log.account(os.fsencode(self._path(worker, "box")), living)) is None:
            return {}
        reason, module, function, file = map(os.fsdecode, crash[:4])
        library = os.path.basename(module)
        if not module or library.startswith(("python", "libpython", "libffi")) or "lib-dynload" in module:
            return {"reason": reason}
        where = f"{short_path(file)}:{crash[4]}" if crash[4] else library
        return {"reason": reason, "native": f"{function[:LONGEST_TEXT]} ({where})" if function else where}

    def _path(self, worker: int, kind: str) -> str:
        return os.path.join(self._folder, f"{worker}.{kind}")


def _unescaped(text: str) -> str:
    """Undo the escapes with which faulthandler writes a path in ASCII."""
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[code.lastindex or 0], 16)), text)
