"""Finds the record at which an IterableDataset raises, or which breaks collation. It runs in an isolated child."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import itertools
import linecache
import traceback
from collections.abc import Iterator
from typing import Any

from firstfault._base import source
from firstfault._base.debug import tolerate
from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions.loading import Cause, Signature, needs_server
from firstfault._diagnosis.exceptions.loading_findings import Describer, Named
from firstfault._diagnosis.exceptions.sample_files import Opened, SampleFile, unopened_file
from firstfault._diagnosis.streams import reading, records
from firstfault._diagnosis.streams.sources import source_of
from firstfault._diagnosis.streams.tracking import Narrowing, Source
from firstfault._integrations.torch.diagnose.rereading import WorkerStream
from firstfault._integrations.torch.hooks.loaders import StreamBatch

_NEIGHBOURS = 12  # on each side of the batch
_RAISED = "firstfault: the stream raised here"
_LOOPS = (ast.For, ast.While, ast.YieldFrom, ast.Yield, ast.GeneratorExp)


class StreamSubject:
    """Holds the records of a batch and its neighbours, as the stream gives them again."""

    def __init__(self, batch: StreamBatch, signature: Signature, seconds: float) -> None:
        """Read the stream. Raises `reading.Unreadable`."""
        self.stream, self.signature = WorkerStream(batch), signature
        self._batch, self._seconds = batch, seconds
        self.records, self._error, self._end = self._read()
        self.usual_size: int | None = len(batch.index)
        self.has_raised = self._error is not None and self._end <= max(batch.index)
        self.keys: list[Any] = [self._end] if self.has_raised else [at for at in batch.index if at in self.records]

    def seed(self, number: int) -> None:
        """Do nothing, as the records have been read."""

    def load(self, key: Any) -> Any:
        """Return the record at this position."""
        return self.records[key]

    def collate(self, keys: list[Any], samples: list[Any]) -> object:
        """Make a batch of these records."""
        return self._batch.collate(samples if self._batch.batched else samples[0])

    def others(self, count: int) -> list[Any]:
        """Return the positions of the neighbours."""
        return [at for at in self.records if at not in self._batch.index][:count]

    def name(self, key: Any) -> Named:
        """Return the stream and the position."""
        return Named(self.stream.dataset, key, self.stream.name)

    def is_past_end(self, cause: Cause, row: int) -> bool:
        """Return False, as a stream has no length."""
        return False

    def raising_record(self) -> Cause | None:
        """Return the cause if the stream raises at one record, after others, and not by chance."""
        if (error := self._error) is None or self._end not in self._batch.index or not self.signature.matches(error):
            return None
        if needs_server(error) or not _is_of_a_record(error) or not (self._end or self._another_worker_reads()):
            return None
        found, again, end = self._read(other_seed=1)
        if again is None or end != self._end:
            # Under other seeds it may only be elsewhere if the records are shuffled.
            if all(records.same(found[at], self.records[at]) for at in found.keys() & self.records.keys()):
                return None
            _, again, end = self._read()
        return Cause("loading", "samples", error, {0: error}) if again is not None and end == self._end else None

    def _read(self, other_seed: int = 0) -> tuple[dict[int, Any], Exception | None, int]:
        """Return the records in and around the batch, what the stream raised, and how many records it gave."""
        first, last = min(self._batch.index) - _NEIGHBOURS, max(self._batch.index) + _NEIGHBOURS
        found, count = {}, 0

        def read() -> Exception | None:
            nonlocal count
            try:
                with self.stream.opened(other_seed=other_seed) as stream:
                    for count, record in enumerate(itertools.islice(stream, last + 1), 1):
                        if not 1 < count <= first:
                            found[count - 1] = records.copied(record)
            except Exception as error:
                return error
            return None

        error = reading.within(self._seconds, read)
        return found, error, count

    def _another_worker_reads(self) -> bool:
        def read(worker: int) -> bool:
            with WorkerStream(dataclasses.replace(self._batch, worker=worker)).opened() as stream:
                return any(True for _ in stream)

        with tolerate():
            if self._batch.worker is not None and (workers := self._batch.began.workers) > 1:
                return reading.within(self._seconds, lambda: read(((self._batch.worker or 0) + 1) % workers))
        return False


class _UntilItRaises:
    """A stream whose last record stands for its exception, so that the file and the line can be found as for any."""

    def __init__(self, stream: WorkerStream, signature: Signature) -> None:
        self.name, self.parts, self._stream, self._signature = stream.name, stream.parts, stream, signature

    @contextlib.contextmanager
    def opened(self, narrowing: Narrowing | None = None, *, alone: bool = False) -> Iterator[Iterator[Any]]:
        with self._stream.opened(narrowing, alone=alone) as found:
            yield self._marked(found)

    def _marked(self, found: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from found
        except Exception as error:
            if not self._signature.matches(error):
                raise
            yield _RAISED


class StreamDescriber(Describer):
    """Makes the findings for a stream, with the file and the line of the record."""

    origin = "stream"
    _naming: StreamSubject
    _source = Source()

    def finding(self, rows: list[int], opened: Opened) -> Finding:
        finding = super().finding(rows, opened)
        if self._cause.stage == "loading":  # a generator that has raised gives nothing more
            finding.can_skip_sample = False
        return finding

    def identity_of(self, named: Named) -> str | None:
        return self._source.identity

    def file_of(self, error: Exception, key: Any, opened: Opened) -> SampleFile | None:
        subject, self._source = self._naming, Source()
        if path := unopened_file(error):
            return SampleFile(path)
        if self._cause.stage == "loading":
            self._source = source_of(_UntilItRaises(subject.stream, subject.signature), _RAISED, key)
        else:
            self._source = source_of(subject.stream, subject.records[key], key)
        file, line = self._source.file, self._source.line
        return None if file is None else SampleFile(file, is_own=line is None, line=line)

    def test_of(self, count: int) -> str:
        if self._cause.stage == "loading":
            return "the stream raises there when it is read again, and gives other records"
        return super().test_of(count)


def _is_of_a_record(error: Exception) -> bool:
    """Return False if the user's generator raised outside its loops, as when it cleans up after its last record."""
    if isinstance(error.__cause__, StopIteration):
        return False
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if source.is_users(pair[0].f_code.co_filename)]
    for frame, line in frames[:1]:
        if frame.f_code.co_flags & inspect.CO_GENERATOR and (lines := linecache.getlines(frame.f_code.co_filename)):
            loops = [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, _LOOPS)]
            return any(frame.f_code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0) for node in loops)
    return True
