"""A sweep on this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Protocol

from firstfault.sweep import causes
from firstfault.sweep.identity import Identity, identify
from firstfault.sweep.listing import Entry
from firstfault.sweep.loading import Loading
from firstfault.sweep.ranges import Ranges
from firstfault.sweep.request import Request, build_dataset, function
from firstfault.sweep.workers import processors, supervise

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
