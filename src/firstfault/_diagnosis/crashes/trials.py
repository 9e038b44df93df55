"""One attempt to load something, in a child of its own, under a cap on time and memory."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, linux, source
from firstfault._base.isolation import child

LOADED, RAISED, HUNG = "loaded", "raised", "hung"
_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/locale", "/usr/share/zoneinfo", "/lib")


def ending_of(status: int) -> str:
    """For an exit status that is negative if a signal ended the process."""
    if status >= 0:
        return f"status {status}"
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"


def data_files(paths: Sequence[str]) -> list[str]:
    """Those that may hold a record, each once, in the order in which they were last opened."""

    def is_data(path: str) -> bool:
        name = os.path.basename(path)
        if name.endswith((".py", ".pyc", ".so")) or ".so." in name or "site-packages" in path:
            return False
        return os.path.isfile(path) and (path.startswith("/dev/shm/") or not path.startswith(_NOT_DATA))

    return [path for path in reversed(dict.fromkeys(reversed(paths))) if is_data(path)]


class Trial:
    """Starts at once. With `swap`, the files that it opens are listed, and the second is opened for the first."""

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
        self._started = time.monotonic()
        writable = os.path.realpath(crash_log.folder)
        self._pid, redirected = _native.copy_as_child(os.fsencode(self._scratch), os.fsencode(writable))
        if self._pid == 0:
            try:
                if not redirected:
                    child.refuse_writes([writable])
                self._be_child(prepare, load, lines, swap)
            finally:
                os._exit(0)
        if self._pid < 0:
            raise OSError("no process could be started")

    def wait(self, limit: float) -> Trial:
        while not self.ending:
            ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            self.seconds = time.monotonic() - self._started
            self.out_of_memory = (linux.vitals(self._pid) or (0, 0))[1] > self._most_memory
            late = not ended and self.seconds > limit
            if ended or late or self.out_of_memory:
                with contextlib.suppress(OSError):
                    os.killpg(self._pid, signal.SIGKILL)  # with whatever it started
                os.kill(self._pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
                shutil.rmtree(self._scratch, ignore_errors=True)
                self.ending = self.note(crash_log.ENDED).decode() or (HUNG if late else ending_of(status))
            elif not crash_log.is_attended():
                os._exit(0)
            else:
                time.sleep(0.003)
        return self

    def note(self, number: int) -> bytes:
        return box.note(number) if (box := self._box()) else b""

    def index(self) -> int | None:
        """The one that was in flight at the end."""
        return record.index if (box := self._box()) and (record := box.in_flight()) else None

    def files(self) -> list[str]:
        try:
            with open(f"{self._stem}.log", "rb") as log:
                return data_files([os.fsdecode(path) for path in log.read().split(b"\0")])
        except OSError:
            return []

    def _box(self) -> _native.CrashLog | None:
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
    """SIGKILL runs no handler, so the stack is written down before each line, in the form that the handler uses."""
    if source.is_plumbing(frame.f_code.co_filename):
        return None
    if event in ("line", "return"):
        fields = []
        each = frame if event == "line" else frame.f_back
        while each is not None and each.f_code is not Trial._be_child.__code__:
            fields.append(f"{each.f_code.co_name}\0{each.f_code.co_filename}\0{each.f_lineno}\0-1\0-1\0")
            each = each.f_back
        _native.write_note(crash_log.LINES, "".join(fields[:32]).encode(errors="surrogatepass"))
    return _follow_lines
