"""A progress bar on stderr, if that is a terminal."""

import os
import shutil
import sys
import threading
import time

from firstfault._base.terminal import printable, write_stderr

BAR_WIDTH = 20
SECONDS_BETWEEN_FRAMES = 0.1


class Progress:
    def __init__(self, total_bytes: int) -> None:
        self._shown = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._total = max(total_bytes, 1)
        self._done = self._file_end = 0
        self._name = ""
        self._next_frame = 0.0
        self._lock = threading.Lock()

    def start_file(self, path: str, size: int) -> None:
        self._name = printable(os.path.basename(path))
        self._done = self._file_end
        self._file_end += size
        self.advance(0)

    def advance(self, count: int) -> None:
        if not self._shown:
            return
        with self._lock:
            self._done = min(self._done + count, self._file_end)
            if time.monotonic() < self._next_frame:
                return
            self._next_frame = time.monotonic() + SECONDS_BETWEEN_FRAMES
            share = self._done / self._total
            bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, "-")
            line = f"[{bar}] {share:4.0%} of {self._total / 1e6:,.0f} MB  {self._name}"
            # With wrapping off, a name in wide characters cannot spill onto a second line.
            write_stderr(f"\r\x1b[?7l{line[: shutil.get_terminal_size().columns - 1]}\x1b[K\x1b[?7h")

    def clear(self) -> None:
        if self._shown:
            write_stderr("\r\x1b[K")
