"""A sweep on this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Protocol

from firstfault._diagnosis.quarantine.identity import Identity, identify
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._tools.sweep import causes
from firstfault._tools.sweep.loading import Loading
from firstfault._tools.sweep.request import Request, build_dataset, function
from firstfault._tools.sweep.workers import processors, supervise

News = tuple[Ranges, dict[int, Entry]]  # records that are settled, and those that have newly failed


class Sweeper(Protocol):
    identity: Identity

    def sweep(self, records: Ranges) -> Generator[News]: ...


class Local:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._dataset = build_dataset(request)
        self._check = function(request.check) if request.check else None
        self.identity = identify(self._dataset, request.timeout)

    def sweep(self, records: Ranges) -> Generator[News]:
        request = self._request
        with contextlib.closing(Loading(self._dataset, self._check, request.allow)) as task:
            steps = supervise(
                task,
                records,
                workers=request.workers or processors(),
                retries=request.retries,
                timeout=request.timeout,
                memory_limit=request.memory_limit,
            )
            with contextlib.closing(steps):
                for settled, failed in steps:
                    yield settled, {index: causes.entry(tries, mishaps, request) for index, tries, mishaps in failed}
