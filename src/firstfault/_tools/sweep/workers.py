"""Python's side of the engine's supervisor."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import random
import signal
import sys
from collections.abc import Generator

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine.ranges import Ranges

Mishap = tuple[_native.SweepEnding, int, bytes]  # with the signal or status, and the text
Failed = tuple[int, int, list[Mishap]]  # the index, the number of tries, and those that failed


class Task:
    """The methods of the engine's SweepTask."""

    def load(self, index: int) -> bytes | None:
        raise NotImplementedError

    def start(self) -> int:
        """Makes the process what a DataLoader's worker would be. Returns the seed for C's generator."""
        gc.freeze()  # a collection would copy every page of the supervisor's objects
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        seed_generators(seed := int.from_bytes(os.urandom(4), "little"))
        return seed

    def finish(self) -> None:
        flush_output()

    def interrupt(self, worker: int) -> None:
        pass

    def examine(self, worker: int, died: bool) -> bytes:
        return b""


def supervise(
    task: Task, records: Ranges, *, workers: int, retries: int, timeout: float, memory_limit: int = 0
) -> Generator[tuple[Ranges, list[Failed]]]:
    """Yields many times a second: all that is settled so far, and the records that have newly failed."""
    sweep = _native.Sweep(task, records, workers, retries, math.ceil(timeout * 1000), memory_limit)
    try:
        while not sweep.finished():
            sweep.wait()
            flush_output()
            try:
                with isolation.forking():
                    failed = sweep.advance()
            except RuntimeError as error:
                raise UsageError(str(error)) from None
            yield sweep.settled(), failed
    finally:
        sweep.close()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
