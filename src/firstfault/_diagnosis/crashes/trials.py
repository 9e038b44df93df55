"""Runs one attempt to load something, in a child of its own, under a cap on time and memory."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, linux, source
from firstfault._base.child_process import ChildProcess, ending_of
from firstfault._base.isolation import child

LOADED, RAISED, HUNG = "loaded", "raised", "hung"
_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/locale", "/usr/share/zoneinfo", "/lib")


def data_files(paths: Sequence[str]) -> list[str]:
    """Return the paths that may hold a sample, each once, in the order in which they were last opened."""

    def is_data(path: str) -> bool:
        name = os.path.basename(path)
        if name.endswith((".py", ".pyc", ".so")) or ".so." in name or "site-packages" in path:
            return False
        return os.path.isfile(path) and (path.startswith("/dev/shm/") or not path.startswith(_NOT_DATA))

    return [path for path in reversed(dict.fromkeys(reversed(paths))) if is_data(path)]


class Trial:
    """Starts its child at once. With `swap`, the files that it opens are listed, and the second is opened for the
    first.
    """

    _count = 0

    def __init__(
        self,
        prepare: Callable[[], object],
        load: Callable[[Trial], object],
        *,
        lines: bool = False,
        swap: tuple[str, str] | None = None,
    ) -> None:
        Trial._count += 1
        self._stem = os.path.join(crash_log.folder, f"trial-{os.getpid()}-{Trial._count}")
        self._scratch = child.scratch_folder()
        self.ending = ""
        self.seconds = 0.0
        self.out_of_memory = False
        self._most_memory = (linux.vitals(os.getpid()) or (0, 0))[1] + linux.available_bytes() // 2
        writable = os.path.realpath(crash_log.folder)
        pid, redirected = _native.copy_as_child(os.fsencode(self._scratch), os.fsencode(writable))
        if pid == 0:
            try:
                if not redirected:
                    child.refuse_writes([writable])
                self._be_child(prepare, load, lines, swap)
            finally:
                os._exit(0)
        if pid < 0:
            raise OSError("no process could be started")
        self._child = ChildProcess(pid)

    def wait(self, limit: float) -> Trial:
        """Let the child run until `limit` seconds after its start, then end it and set `ending`."""

        def gives_up() -> bool:
            if not crash_log.is_attended():
                os._exit(0)
            self.out_of_memory = (linux.vitals(self._child.pid) or (0, 0))[1] > self._most_memory
            return self.out_of_memory or self._child.seconds > limit

        ended = self._child.wait(gives_up)
        self.seconds = self._child.seconds
        status = self._child.end() or 0
        shutil.rmtree(self._scratch, ignore_errors=True)
        is_late = not ended and self.seconds > limit
        self.ending = self.note(crash_log.ENDED).decode() or (HUNG if is_late else ending_of(status))
        return self

    def note(self, number: int) -> bytes:
        """Return a note from the child's crash log."""
        return log.note(number) if (log := self._crash_log()) else b""

    def index(self) -> int | None:
        """Return the position that the child was loading when it ended."""
        return sample.index if (log := self._crash_log()) and (sample := log.in_flight()) else None

    def files(self) -> list[str]:
        """Return the data files that the child opened, if it was given `swap`."""
        try:
            with open(f"{self._stem}.log", "rb") as log:
                return data_files([os.fsdecode(path) for path in log.read().split(b"\0")])
        except OSError:
            return []

    def _crash_log(self) -> _native.CrashLog | None:
        try:
            return _native.CrashLog(os.fsencode(self._stem))
        except OSError:
            return None

    def _be_child(
        self, prepare: Callable[[], object], load: Callable[[Trial], object], lines: bool, swap: tuple[str, str] | None
    ) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _native.open_crash_log(os.fsencode(self._stem), 0)
        try:
            prepare()
            signal.alarm(0)
            if swap is not None:
                log = os.open(f"{self._stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                _native.trace_opens(log, *map(os.fsencode, swap))
            if lines:
                sys.settrace(_follow_lines)
            load(self)
        except BaseException:
            _native.write_note(crash_log.ENDED, RAISED.encode())
        else:
            _native.write_note(crash_log.ENDED, LOADED.encode())


def _follow_lines(frame: FrameType, event: str, argument: object) -> Any:
    """Write down the stack before each line, as the signal handler would, since SIGKILL runs no handler."""
    if source.is_internal(frame.f_code.co_filename):
        return None
    if event in ("line", "return"):
        fields = []
        outer = frame if event == "line" else frame.f_back
        while outer is not None and outer.f_code is not Trial._be_child.__code__:
            fields.append(f"{outer.f_code.co_name}\0{outer.f_code.co_filename}\0{outer.f_lineno}\0-1\0-1\0")
            outer = outer.f_back
        _native.write_note(crash_log.LINES, "".join(fields[:32]).encode(errors="surrogatepass"))
    return _follow_lines
