"""Sweeps on this machine."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Generator
from typing import IO

from firstfault._base import debug
from firstfault._diagnosis.quarantine import ranges, streams, values
from firstfault._diagnosis.quarantine.identity import Identity, identify
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._diagnosis.quarantine.workers import Task, supervise
from firstfault._tools.sweep import causes, reading
from firstfault._tools.sweep.checks import SURVEYED, Checks, Summary
from firstfault._tools.sweep.loading import Loading
from firstfault._tools.sweep.request import Request, build_target
from firstfault._tools.sweep.target import Target

News = tuple[Ranges, dict[int, Entry]]  # samples that are settled, and those that have newly failed


class Local:
    """Builds the dataset once, unless it is given, and sweeps it in forked workers."""

    def __init__(self, request: Request, target: Target | None = None) -> None:
        self._request = request
        self._target = target = target or build_target(request)
        self._checks = Checks(target, request)
        self._workers = request.workers or len(os.sched_getaffinity(0))
        self.is_filtered = target.is_filtered
        if target.is_stream:
            self.is_filtered = values.is_a(target.dataset, "torch.utils.data", "IterableDataset")
            self.identity = target.identity or Identity.of_stream(streams.name_of(target.dataset))
            is_steady = self.is_filtered and streams.is_steady(target.dataset, lambda: target.become_worker(0))
            self._checks.has_noise = not is_steady
            if request.like and request.like.column is not None:
                target.dataset = streams.RowsOf(target.dataset, request.like.column)
            return
        self.identity = target.identity or identify(target.dataset, request.timeout)
        if self._checks.needs_survey:
            self._checks.calibrate(self._survey(), target.dataset.__getitem__)

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Load these samples, and yield the results so far many times a second."""
        request = self._request
        limits = self._workers, request.retries, request.timeout, request.memory_limit
        task = Loading(self._target, self._checks)
        with contextlib.closing(task), contextlib.closing(supervise(task, samples, *limits)) as steps:
            for settled, failed in steps:
                yield settled, {index: causes.entry(tries, bad, request.timeout) for index, tries, bad in failed}

    def read(self) -> Generator[reading.Progress]:
        """Read the stream, and yield the results so far many times a second."""
        return reading.read(self._target, self._checks, self._request)

    def _survey(self) -> list[Summary]:
        """Summarise samples from all over the dataset. Steps of the golden ratio fall in with no period in it."""
        count, request = self.identity.length, self._request
        spread = range(count) if count <= SURVEYED else (int(n * 0.6180339887 % 1 * count) for n in range(SURVEYED))
        chosen = ranges.union((index, index + 1) for index in spread)
        summaries = []
        with tempfile.TemporaryFile("ab+", buffering=0) as file:
            task = _Surveying(self._target, self._checks, file)
            for _ in supervise(task, chosen, self._workers, 0, request.timeout, request.memory_limit):
                pass
            file.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    summaries.append(pickle.load(file))
        return sorted(summaries, key=lambda summary: summary.index)


class _Surveying(Task):
    """Appends the summary of each sample that loads to a file."""

    def __init__(self, target: Target, checks: Checks, file: IO[bytes]) -> None:
        self._target, self._checks, self._file = target, checks, file

    def start(self) -> int:
        self._target.become_worker(0)
        return super().start()

    def load(self, index: int) -> None:
        with debug.tolerate():
            self._file.write(pickle.dumps(self._checks.summary(index, self._target.dataset[index])))
