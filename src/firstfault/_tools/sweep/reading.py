"""Sweeps a stream: reads it from its start in one supervised worker, once for each of its DataLoader's workers."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from firstfault._base import debug
from firstfault._diagnosis.quarantine import ranges
from firstfault._diagnosis.quarantine.listing import Entry, Key, Record
from firstfault._diagnosis.quarantine.workers import supervise
from firstfault._native import SweepEnding
from firstfault._tools.sweep import causes
from firstfault._tools.sweep.checks import SURVEYED, Checks, encode, raised
from firstfault._tools.sweep.collation import copy_of
from firstfault._tools.sweep.loading import Loading
from firstfault._tools.sweep.request import Request
from firstfault._tools.sweep.target import Target

_ENDED = b"ended"  # else a worker's last word is the position of the error that ended it, or nothing at the limit
_MOST_ERRORS = 100  # in a row


@dataclass
class Progress:
    """Says how far a stream has been read."""

    read: int
    entries: dict[Key, Entry] = field(default_factory=dict)  # those that are new
    unread: str = ""  # what will not be read, and why


def read(target: Target, checks: Checks, request: Request) -> Generator[Progress]:
    """Yield the progress many times a second."""
    count = max(target.workers, 1)
    limit, total = max(request.limit // count, 1), 0
    for worker in range(count):
        whose = f" of worker {worker}" * (count > 1)
        for progress in _read_part(target, checks, request, worker, limit):
            unread = progress.unread and f"all from record {progress.read:,}{whose}, as {progress.unread}"
            yield Progress(total + progress.read, progress.entries, unread)
        total += progress.read


def _read_part(target: Target, checks: Checks, request: Request, worker: int, limit: int) -> Iterator[Progress]:
    task = _Reading(target, checks, worker, limit)
    steps = supervise(task, [(0, limit + 1)], 1, 0, request.timeout, request.memory_limit)
    with contextlib.closing(task), contextlib.closing(steps), open(task.failures, "ab+") as failures:
        pending = b""
        for settled, failed in steps:
            *lines, pending = (pending + failures.read()).split(b"\n")
            progress = Progress(ranges.size(settled))
            for position, _, text in (line.partition(b" ") for line in lines):
                entry = causes.single((SweepEnding.complained, 0, text), request.timeout)
                # A record is left out once it has been read, which one that raises never is.
                entry = dataclasses.replace(entry, left_out=entry.kind != "raise")
                progress.entries[Record(worker, int(position), entry.digest)] = entry
            if failed:
                progress.read, _, [last] = failed[0]
                if last[0] is not SweepEnding.complained:
                    entry = dataclasses.replace(causes.single(last, request.timeout), left_out=False)
                    progress.entries[Record(worker, progress.read)] = entry
                    progress.unread = f"a {entry.kind} ended the stream"
                    progress.read *= progress.read >= SURVEYED or not checks.needs_survey  # those were still held
                elif last[2].isdigit():
                    progress.read = int(last[2])
                    progress.unread = "an exception ended the stream"
                elif last[2] != _ENDED:
                    progress.unread = f"the stream is longer than --limit {request.limit}"
            yield progress
            if failed:
                return


class _Reading(Loading):
    """Checks the records in turn. A bad one is noted in a file, as a new worker could not go on from there."""

    def __init__(self, target: Target, checks: Checks, worker: int, limit: int) -> None:
        super().__init__(target, checks, worker)
        self._limit = limit
        self.failures = os.path.join(self._folder, "failures")
        self._records: Iterator[Any] | None = None
        self._held: dict[int, Any] | None = {} if checks.needs_survey else None  # until it is known what is usual
        self._errors = 0

    def load(self, index: int) -> bytes | None:
        if self._records is None and index:
            signal.pause()  # this is the worker that replaces the last, and it is about to be ended
        try:
            self._records = iter(self._dataset) if self._records is None else self._records
            record = next(self._records)
        except StopIteration:
            return self._end(b"%d" % (index - self._errors) if self._errors else _ENDED)
        except BaseException as error:
            self._note(index, encode("raise", *raised(error)))
            self._errors += 1
            goes_on = self._records is not None and self._errors < _MOST_ERRORS and index < self._limit
            return None if goes_on else self._end(b"%d" % (index + 1 - self._errors))
        self._errors = 0
        if index == self._limit:
            return self._end(b"")
        if self._held is None:
            self._check(index, record)
            return None
        self._held[index] = record
        with debug.tolerate():
            self._held[index] = copy_of(record)
        if index >= SURVEYED - 1:
            self._release()
        return None

    def _end(self, how: bytes) -> bytes:
        self._release()
        return how

    def _release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._checks.calibrate([self._checks.summary(*pair) for pair in held.items()], held.__getitem__)
            for index, record in held.items():
                self._check(index, record)

    def _check(self, index: int, record: object) -> None:
        try:
            failure = self._checks.failure(record)
        except Exception as error:  # an image is decoded only now
            failure = encode("raise", *raised(error))
        if failure is not None:
            self._note(index, failure)

    def _note(self, index: int, failure: bytes) -> None:
        with open(self.failures, "ab") as file:
            file.write(b"%d %s\n" % (index, failure))
