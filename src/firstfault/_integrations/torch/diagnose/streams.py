"""Finds the record of an IterableDataset that is to blame, by reading the stream again as far as its batch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.quarantine.values import leaves
from firstfault._diagnosis.samples import attach
from firstfault._diagnosis.search.rows import bad_rows_by_order
from firstfault._diagnosis.streams import reading, records
from firstfault._diagnosis.streams.sources import source_of
from firstfault._diagnosis.streams.tracking import Narrowing, Source, Stream
from firstfault._diagnosis.tables.readers import on_host
from firstfault._integrations.torch import traits
from firstfault._integrations.torch.diagnose import reloading
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.refetch import OriginGuess, trace_record, with_note
from firstfault._integrations.torch.diagnose.reloading import Trial
from firstfault._integrations.torch.diagnose.rereading import WorkerStream
from firstfault._integrations.torch.diagnose.samples import SampleSearch
from firstfault._integrations.torch.hooks.loaders import StreamBatch
from firstfault._native import Kind

_SPARES = 4
_OTHER_SEEDS = (1, 2)
_SECONDS_TO_LOOK = 10.0
DIFFERS = "it gives other records there, as after a shuffle without a seed or when it can be read only once"
_RANDOM = "it passes with other random numbers, so a random transform is likely"


def with_record(
    finding: Finding, plan: Plan, batch: StreamBatch, trial: Trial, position: int | None
) -> Iterator[Finding]:
    """Yield the finding with its record, then with that record's file, and then with the line that made a bad value.

    Yield nothing if no record of this batch is to blame. `position` is that of the tensor that came bad, if one did.
    """
    try:
        yield from _RecordSearch(plan, batch, trial, position).findings(finding)
    finally:
        batch.records = {}


def unconfirmed(finding: Finding, rows: list[int], stream: str, why: str) -> Finding:
    """Return the finding with the rows of the batch that cause the fault, and with why their position is not given."""
    listed = f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows or [0]))} of the batch"
    note = f"the fault is in {listed}, but reading {stream} again does not confirm it: {why}"
    test = f"{listed}; the same batch without {'them' if rows[1:] else 'it'} is healthy"
    return with_note(
        dataclasses.replace(finding, sample_test=test if rows and why != _RANDOM else None), OriginGuess(note)
    )


def rows_to_blame(held: list[Tensor], trial: Trial, *, fails_alone: bool) -> list[int]:
    """Return the rows of these tensors without which the step is healthy, if they all have the same number of rows."""
    if (count := row_count(held)) < 2:
        return []

    def faulty(rows: list[int]) -> bool | None:
        return trial({id(tensor): tensor.detach()[rows] for tensor in held})

    batch = {id(tensor): on_host(tensor) for tensor in held}
    return bad_rows_by_order(batch, faulty, fails_alone=fails_alone) if faulty(list(range(count))) else []


def row_count(held: list[Tensor]) -> int:
    """Return the length that these tensors have in common, or 0."""
    lengths = {len(tensor) if tensor.layout == torch.strided and tensor.dim() else 0 for tensor in held}
    return lengths.pop() if len(lengths) == 1 else 0


@dataclass
class Culprit:
    """The records that a finding is to blame, as a stream gave them again."""

    stream: Stream
    record: Any  # the first
    positions: list[int]
    dataset: Any = None
    worker: int | None = None
    is_alone: bool = False  # in its batch

    def named(self, finding: Finding, source: Source | None = None) -> Finding:
        """Return the finding with these records as its sample."""
        worker = "" if self.worker is None else f" in worker {self.worker}"
        test = f"the same batch without {'them' if self.positions[1:] else 'it'} is healthy"
        test = "the step is healthy when it is replaced" if self.is_alone else test
        line = (
            ""
            if source is None or source.line is None
            else f", {'the first ' * (len(self.positions) > 1)}at line {source.line}"
        )
        listed = f"{', '.join(map(str, self.positions))} of {self.stream.name}{worker}{line}; {test}"
        finding = dataclasses.replace(finding, sample=self.positions[0], sample_test=listed)
        return self.shown(finding, self.positions, source or Source())

    def shown(self, finding: Finding, keys: list[int], source: Source) -> Finding:
        """Return the finding with a copy of the record, and with its source."""
        finding = dataclasses.replace(finding, data_file=source.file)
        if source.line is not None and not keys:
            finding = with_note(finding, f"the record is line {source.line} of its file")
        where: dict[str, Any] = {"dataset": self.dataset, "worker": self.worker, "identity": source.identity}
        finding = attach(
            finding, self.record, source=self.stream.name, keys=keys, origin="stream", line=source.line, **where
        )
        if isinstance(self.stream, RowStream) and finding.blamed and finding.blamed.description:
            finding.blamed.description.column = self.stream.column
        return finding

    def explained(self, finding: Finding, *, came_bad: bool, is_confirmed: bool = True) -> Iterator[Finding]:
        """Yield the finding with the record's source, and with the line that made its bad value if it `came_bad`."""

        def in_child() -> Finding:
            source = source_of(self.stream, self.record, self.positions[0])
            located = self.named(finding, source) if is_confirmed else self.shown(finding, [], source)
            if came_bad:
                with debug.tolerate():  # the stream's own code
                    return trace_record(located, self.stream, self.record, self.positions[0], source.narrowing)
            return located

        with contextlib.suppress(isolation.ChildFailed):
            yield isolation.in_child(in_child)


class RowStream:
    """Gives the rows of a stream whose items are whole batches."""

    def __init__(self, stream: Stream, batches: records.Batches) -> None:
        self.name, self.parts, self._stream, self._batches = stream.name, stream.parts, stream, batches
        self.column = batches.column()

    @contextlib.contextmanager
    def opened(self, narrowing: Narrowing | None = None, *, alone: bool = False) -> Iterator[Iterator[Any]]:
        """Give an iterator from the first row."""
        with self._stream.opened(narrowing, alone=alone) as items:
            yield self._batches.rows(items)


@dataclass
class _Window:
    """The records of a batch and a few around it, as the stream gave them again."""

    records: dict[int, Any] = field(default_factory=dict)
    is_random: bool = False  # reading them drew random numbers
    failure: str = ""


class _RecordSearch:
    """Searches one batch of a stream."""

    def __init__(self, plan: Plan, batch: StreamBatch, trial: Trial, position: int | None) -> None:
        self._plan, self._batch, self._trial, self._position = plan, batch, trial, position
        self._held: dict[int, Any] = {i.batch[1]: i.value for i in plan.held() if i.batch and i.batch[0] is batch}
        self._stream = WorkerStream(batch)
        self._holds_rows = not batch.batched and row_count([*self._held.values()]) > 1 and not self._gets_batch_axis()

    def findings(self, finding: Finding) -> Iterator[Finding]:
        held = [*self._held.values()] if self._batch.batched or self._holds_rows else []
        rows = rows_to_blame(held, self._trial, fails_alone=bool(self._plan.error))
        if self._holds_rows and not rows:
            return
        window = self._read()
        if self._batch.began.number and not window.failure and not self._is_as_held():
            self._stream.is_exact = True
            window = self._read()
        culprit, reason = None, window.failure or DIFFERS
        if not window.failure:
            culprit = self._in_item(rows) if self._holds_rows else self._in_records()
        if culprit is not None and window.is_random and self._needs_its_draw(window):
            yield from self._unconfirmed(finding, rows, _RANDOM, culprit)
        elif culprit is not None:
            yield culprit.named(finding)
            yield from culprit.explained(finding, came_bad=self._position is not None)
        elif rows or (self._position is not None and self._is_single()):
            yield from self._unconfirmed(finding, rows, reason, None if window.failure else self._found_elsewhere(rows))
        elif self._position is not None and not window.failure and (bad := self._first_bad()) is not None:
            yield from self._with_line_only(finding, bad)

    def _gets_batch_axis(self) -> bool:
        """Return whether the program makes a batch of one from the item, which is then a single record."""
        calls = [call for call in self._plan.calls if call.kind == Kind.function.name]
        calls = [call for call in calls if any(given.batch and given.batch[0] is self._batch for given in call.inputs)]
        used = [(traits.op_name(call.target), *map(repr, call.args[1:2])) for call in calls]
        return ("unsqueeze", "0") in used or any(
            rest == ["None"] for name, *rest in used if name in ("getitem", "index")
        )

    def _is_single(self) -> bool:
        return not self._holds_rows and len(self._batch.indices()) == 1

    def _read(self, other_seed: int = 0) -> _Window:
        """Read the stream as far as the batch. Unless the seed is another, the batch then holds its records."""
        positions = self._batch.index
        first = max(positions.start - _SPARES, 0)
        window = _Window()

        def read() -> None:
            with self._stream.opened(other_seed=other_seed) as found:
                before = self._stream.random_state()
                for at, record in enumerate(itertools.islice(found, max(positions.stop, _SPARES + 1))):
                    if at >= first:
                        window.records[at] = records.copied(record)
                    window.is_random = window.is_random or (
                        at == positions.start and before != self._stream.random_state()
                    )

        def in_child() -> _Window:
            try:
                reading.within(reading.SECONDS_TO_READ, read)
            except Exception as error:
                if positions.stop - 1 not in window.records:
                    why = str(error) if isinstance(error, reading.Unreadable) else f"it raises {type(error).__name__}"
                    return _Window(failure=why)
            return window

        try:
            window = isolation.in_child(in_child)
        except isolation.ChildFailed as failure:
            return _Window(failure=str(failure))
        if positions.start not in window.records:
            return _Window(failure=window.failure or "it ends before this batch, as when it can be read only once")
        if not other_seed:
            self._batch.records = window.records
            self._batch.index = range(positions.start, min(positions.stop, max(window.records) + 1))
        return window

    def _loaded(self) -> list[Tensor] | None:
        with contextlib.suppress(isolation.ChildFailed):
            loaded = reloading.load(self._batch, self._batch.indices())
            return loaded if len(loaded) > max(self._held) else None
        return None

    def _is_as_held(self) -> bool:
        loaded = self._loaded()
        return loaded is not None and all(reloading.same(held, loaded[at]) for at, held in self._held.items())

    def _fails_as_loaded(self, rows: list[int] | slice = slice(None)) -> bool | None:
        if (loaded := self._loaded()) is None:
            return None
        with contextlib.suppress(IndexError):
            given = {at: loaded[at][rows] if loaded[at].dim() else loaded[at] for at in self._held}
            return self._trial({id(held): given[at].to(held.device) for at, held in self._held.items()})
        return None

    def _culprit(self, stream: Stream, record: Any, positions: list[int]) -> Culprit:
        return Culprit(stream, record, positions, self._batch.dataset(), self._batch.worker, self._is_single())

    def _in_records(self) -> Culprit | None:
        search = SampleSearch(self._plan, self._batch, self._trial, self._position)
        with contextlib.suppress(isolation.ChildFailed):
            if blamed := search.confirmed(search.suspects(), lambda _: False):
                return self._culprit(self._stream, self._batch.records[blamed[0]], blamed)
        return None

    def _in_item(self, rows: list[int]) -> Culprit | None:
        """Test the rows of an item that is a whole batch. Their positions count the rows of the items before it."""
        count, start = row_count([*self._held.values()]), self._batch.index.start
        donor = next(row for row in range(count) if row not in rows)
        without = [donor if row in rows else row for row in range(count)]
        if self._fails_as_loaded() is not True or self._fails_as_loaded(without) is not False:
            return None
        if not (batches := records.Batches(item := self._batch.records[start], count)):
            return None

        def rows_before() -> int:
            with self._stream.opened() as items:
                return sum(map(batches.count, itertools.islice(items, start)))

        with contextlib.suppress(isolation.ChildFailed):
            first = isolation.in_child(lambda: reading.within(reading.SECONDS_TO_READ, rows_before))
            positions = [first + row for row in rows]
            return self._culprit(RowStream(self._stream, batches), batches.row(item, rows[0]), positions)
        return None

    def _needs_its_draw(self, window: _Window) -> bool:
        """Return whether other seeds keep the order of the records, and yet the batch is healthy with them."""
        try:
            for seed in _OTHER_SEEDS:
                other = self._read(seed)
                if other.failure or not _in_same_order(window.records, other.records):
                    return False
                self._batch.records = other.records
                if self._fails_as_loaded() is not False:
                    return False
            return True
        finally:
            self._batch.records = window.records

    def _found_elsewhere(self, rows: list[int]) -> Culprit | None:
        """Look through the stream for the record that the batch had, as one that is shuffled anew still has it."""
        wanted = {at: held[rows[0]] if rows else held for at, held in self._held.items()}
        stream: Stream = self._stream
        if self._holds_rows:
            item = next(iter(self._batch.records.values()))
            stream = RowStream(stream, records.Batches(item, row_count([*self._held.values()])))

        def is_it(record: Any) -> bool:
            record = records.copied(record)
            found = _native.tensors_in(self._batch.collate([record] if self._batch.batched else record))
            return all(_begins_with(held, found[at]) for at, held in wanted.items())

        def look() -> tuple[int, Any] | None:
            with stream.opened() as found:
                return next((pair for pair in enumerate(found) if is_it(pair[1])), None)

        with contextlib.suppress(isolation.ChildFailed):
            if pair := isolation.in_child(lambda: reading.within(_SECONDS_TO_LOOK, look)):
                return self._culprit(stream, pair[1], [pair[0]])
        return None

    def _unconfirmed(self, finding: Finding, rows: list[int], why: str, found: Culprit | None) -> Iterator[Finding]:
        """Yield the finding with the row that the step was given, and no sample."""
        finding = unconfirmed(finding, rows, self._stream.name, why)
        held = [tensor[rows[0]] if rows else tensor for _, tensor in sorted(self._held.items())]
        yield self._culprit(self._stream, tuple(held), []).shown(finding, [], Source())
        if found is not None:
            yield from found.explained(finding, came_bad=self._position is not None, is_confirmed=False)

    def _first_bad(self) -> int | None:
        found = self._batch.records
        return next((at for at in self._batch.indices() if records.bad_fields(found[at])), None)

    def _with_line_only(self, finding: Finding, at: int) -> Iterator[Finding]:
        """Yield the finding with the line that made the bad value, when too many records have one to blame any."""
        record = self._batch.records[at]
        with contextlib.suppress(isolation.ChildFailed):
            yield isolation.in_child(lambda: trace_record(finding, self._stream, record, at, None))


def _begins_with(held: Tensor, own: Tensor) -> bool:
    """Return whether a row of a batch is this record's tensor, with or without padding."""
    held, own = held.detach().flatten(), own.detach().flatten()
    return any(reloading.same(part, own) for part in (held[: len(own)], held[len(held) - len(own) :]))


def _in_same_order(one: dict[int, Any], other: dict[int, Any]) -> bool:
    """Return whether some field that varies among the records is the same at each position of both reads."""
    if one.keys() != other.keys():
        return False
    ours, theirs = ([dict(leaves(record, shared=())) for record in read.values()] for read in (one, other))
    return any(
        not all(records.same_value(first, fields.get(path)) for fields in ours)
        and all(records.same_value(a.get(path), b.get(path)) for a, b in zip(ours, theirs, strict=True))
        for path, first in ours[0].items()
    )
