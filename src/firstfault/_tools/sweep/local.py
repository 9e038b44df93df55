"""Sweeps on this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from typing import Protocol

from firstfault._diagnosis.quarantine.identity import Identity, identify, identify_files
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._diagnosis.quarantine.workers import supervise
from firstfault._tools.sweep import causes
from firstfault._tools.sweep.loading import Loading
from firstfault._tools.sweep.request import Request, build_dataset, function

News = tuple[Ranges, dict[int, Entry]]  # samples that are settled, and those that have newly failed


class Sweeper(Protocol):
    """Sweeps a dataset, on one machine or on several."""

    identity: Identity

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Load these samples, and yield the results so far many times a second."""


class Local:
    """Builds the dataset once, and sweeps it in forked workers."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._dataset = build_dataset(request)
        self._check = function(request.check) if request.check else None
        self.identity = identify_files(request.files)[0] if request.files else identify(self._dataset, request.timeout)

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Yield results as the workers give them."""
        request = self._request
        with contextlib.closing(Loading(self._dataset, self._check, request.allow)) as task:
            workers = request.workers or processors()
            steps = supervise(task, samples, workers, request.retries, request.timeout, request.memory_limit)
            with contextlib.closing(steps):
                for settled, failed in steps:
                    yield settled, {index: causes.entry(tries, bad, request.timeout) for index, tries, bad in failed}


def processors() -> int:
    """Return how many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
