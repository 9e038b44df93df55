"""How far a sweep has come: a bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import os
import sys
import time
from collections import deque

from firstfault._base.terminal import say, write_stderr

BAR_WIDTH = 20
SECONDS_BETWEEN_FRAMES = 0.2
FIRST_LINE_SECONDS = 10.0
LONGEST_SILENCE_SECONDS = 300.0
REMEMBERED_FRAMES = 600  # the rate is that of the last two minutes


class Progress:
    def __init__(self, total: int, done: int) -> None:
        self._on_screen = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._total = total
        self._started = time.monotonic()
        self._frames = deque([(self._started, done)], REMEMBERED_FRAMES)
        self._next_line = self._started + FIRST_LINE_SECONDS

    def show(self, done: int, failed: int) -> None:
        now = time.monotonic()
        if now < self._frames[-1][0] + SECONDS_BETWEEN_FRAMES:
            return
        self._frames.append((now, done))
        since, before = self._frames[0]
        rate = (done - before) / (now - since)
        line = f"{done:,} of {self._total:,} records, {failed:,} failed"
        if rate:
            line += f", {rate:,.{0 if rate >= 10 else 2}f}/s, {duration((self._total - done) / rate)} left"
        if self._on_screen:
            bar = ("#" * (done * BAR_WIDTH // self._total)).ljust(BAR_WIDTH, "-")
            write_stderr(f"\r\x1b[?7l[{bar}] {line}\x1b[K\x1b[?7h")
        elif now >= self._next_line:
            self._next_line = now + min(now - self._started, LONGEST_SILENCE_SECONDS)
            say(line)

    def clear(self) -> None:
        if self._on_screen:
            write_stderr("\r\x1b[K")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
