"""Sweeps on this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator

from firstfault._diagnosis.quarantine.identity import identify, identify_files
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._diagnosis.quarantine.workers import supervise
from firstfault._tools.sweep import causes
from firstfault._tools.sweep.loading import Loading
from firstfault._tools.sweep.request import Request, build_dataset, function

News = tuple[Ranges, dict[int, Entry]]  # samples that are settled, and those that have newly failed


class Local:
    """Builds the dataset once, and sweeps it in forked workers."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._dataset = build_dataset(request)
        self._check = function(request.check) if request.check else None
        self.identity = identify_files(request.files)[0] if request.files else identify(self._dataset, request.timeout)

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Load these samples, and yield the results so far many times a second."""
        request = self._request
        limits = request.workers or len(os.sched_getaffinity(0)), request.retries, request.timeout, request.memory_limit
        task = Loading(self._dataset, self._check, request.allow)
        with contextlib.closing(task), contextlib.closing(supervise(task, samples, *limits)) as steps:
            for settled, failed in steps:
                yield settled, {index: causes.entry(tries, bad, request.timeout) for index, tries, bad in failed}
