"""Loads samples in forked workers, under the engine's supervisor."""

from __future__ import annotations

import gc
import math
import os
import random
import signal
import sys
from collections.abc import Generator

from firstfault import _native
from firstfault._base import debug, isolation
from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine.ranges import Ranges

FailedTry = tuple[_native.SweepEnding, int, bytes]  # with the signal or status, and the text
Failed = tuple[int, int, list[FailedTry]]  # the index, the number of tries, and those that failed


class Task:
    """Declares the methods of the engine's SweepTask."""

    def load(self, index: int) -> bytes | None:
        """Load one sample in a worker. Return None if it is good, or else a text for the supervisor."""
        raise NotImplementedError

    def start(self) -> int:
        """Prepare a worker as a DataLoader would, and return the seed for C's generator."""
        gc.freeze()  # a collection would copy every page of the supervisor's objects
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        seed_generators(seed := int.from_bytes(os.urandom(4), "little"))
        return seed

    def finish(self) -> None:
        """Prepare a worker to exit."""
        _flush_output()

    def interrupt(self, worker: int) -> None:
        """Take what can be learnt from a worker that the supervisor is about to kill."""

    def examine(self, worker: int, died: bool) -> bytes:
        """Return a text that describes how a worker ended."""
        return b""


def supervise(
    task: Task, samples: Ranges, workers: int, retries: int, timeout: float, memory_limit: int = 0
) -> Generator[tuple[Ranges, list[Failed]]]:
    """Load the samples. Many times a second, yield all that are settled, and those that have newly failed."""
    sweep = _native.Sweep(task, samples, workers, retries, math.ceil(timeout * 1000), memory_limit)
    try:
        while not sweep.finished():
            sweep.wait()
            _flush_output()
            try:
                with isolation.forking():
                    failed = sweep.advance()
            except RuntimeError as error:
                raise UsageError(str(error)) from None
            yield sweep.settled(), failed
    finally:
        sweep.close()


def seed_generators(seed: int) -> None:
    """Seed the random generators of Python, and of NumPy and PyTorch if they are loaded."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with debug.tolerate():  # the dataset's code may have replaced or closed it
            stream.flush()
