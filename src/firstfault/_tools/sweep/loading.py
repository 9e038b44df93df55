"""Checks each sample in a worker, and finds where a worker died or hung."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import json
import os
import re
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from firstfault import _native
from firstfault._base import debug, source
from firstfault._base.catalogue import Message
from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine import values
from firstfault._diagnosis.quarantine.workers import Task
from firstfault._tools.sweep.request import short_path

_STACK_SIGNAL = signal.SIGVTALRM
_STACK_SECONDS = 1.0
_LONGEST_TEXT = 300
_FRAME = re.compile(r'  File "(.*)", line (\d+) in ')


class Loading(Task):
    """Loads and checks the samples of a dataset."""

    def __init__(self, dataset: Any, check: Callable[[Any], object] | None, allow: Collection[str]) -> None:
        self._dataset, self._check, self._allow = dataset, check, allow
        self._nan, self._inf = "nan" not in allow, "inf" not in allow
        self._shared = values.shared_by(dataset)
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
        return super().start()

    def load(self, index: int) -> bytes | None:
        try:
            sample = self._dataset[index]
            if hasattr(sample, "__next__") and isinstance(sample, Iterator):  # a loader that yields a file's rows
                return next(filter(None, map(self._check_sample, sample)), None)
            return self._check_sample(sample)
        except BaseException as error:
            return _raised("raise", error)

    def _check_sample(self, sample: object) -> bytes | None:
        suspect = _native.holds_bad_value(sample, self._nan, self._inf, self._holds_bad_value)
        if suspect and (found := values.first_bad(sample, self._allow, self._shared)):
            return _not_finite(*found)
        if self._check is None:
            return None
        try:
            answer: Any = self._check(sample)
            if not isinstance(answer, str):
                passed = answer is None or (answer.all() if hasattr(answer, "all") else answer)
                answer = "" if passed else "it returned False"
            name = getattr(self._check, "__name__", type(self._check).__name__)
            return _failure("check", Message("sweep.rejected", function=name), answer) if answer else None
        except BaseException as error:
            return _raised("check", error)

    def _holds_bad_value(self, value: object) -> bool:
        return values.first_bad(value, self._allow, self._shared) is not None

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
                frames = list(itertools.takewhile(lambda frame: frame[0] != __file__, frames))
                facts["line"] = _place(frames)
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
        return {"reason": reason, "native": f"{function[:_LONGEST_TEXT]} ({where})" if function else where}

    def _path(self, worker: int, kind: str) -> str:
        return os.path.join(self._folder, f"{worker}.{kind}")


def _failure(kind: str, message: Message, detail: str) -> bytes:
    cause, detail = (text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT) for text in (str(message), detail))
    return json.dumps([kind, cause, " ".join(detail.split())]).encode()


def _not_finite(path: str, stats: _native.Stats) -> bytes:
    name, count = ("NaN", stats.nan) if stats.nan else ("Inf", stats.inf)
    field = re.sub(r"(?<=.)\[\d+\]|\[\d{2,}\]", "[...]", path)  # positions in a long list are one cause
    detail = f"sample{path} is {name}" if stats.count == 1 else f"{count:,} of {stats.count:,} values are {name}"
    return _failure("nonfinite", Message("sweep.not_finite", value=name, field=field), detail)


def _raised(kind: str, error: BaseException) -> bytes:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    detail = ""
    with debug.tolerate():
        detail = str(error)
    return _failure(kind, Message("sweep.raised", type=type(error).__name__, line=_place(reversed(frames))), detail)


def _place(frames: Iterable[tuple[str, int]]) -> str:
    """Return the innermost line of the user's own code, or else of a library's. Frames are innermost first."""
    known = [(file, line) for file, line in frames if not source.is_internal(file)]
    file, line = next((frame for frame in known if source.is_users(frame[0])), known[0] if known else ("", 0))
    return f"{short_path(file)}:{line}" if file else ""


def _unescaped(text: str) -> str:
    """Undo the escapes with which faulthandler writes a path in ASCII."""
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[code.lastindex or 0], 16)), text)
