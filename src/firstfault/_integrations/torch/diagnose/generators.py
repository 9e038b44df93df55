"""Finds the record that is to blame when the loop iterates a generator, by its values in a new run of that."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import numbers
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.quarantine.values import leaves
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.streams import reading, records
from firstfault._diagnosis.streams.generators import GeneratorStream, streams_around
from firstfault._diagnosis.streams.tracking import Stream
from firstfault._diagnosis.tables import matching
from firstfault._diagnosis.tables.bindings import Binding
from firstfault._diagnosis.tables.readers import on_host
from firstfault._diagnosis.tables.variables import Variables
from firstfault._integrations.torch.diagnose.arrays import Cut, DataFlow
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.reloading import Trial
from firstfault._integrations.torch.diagnose.streams import DIFFERS, Culprit, RowStream, unconfirmed
from firstfault._integrations.torch.loader_spec import LoaderSpec

_NEIGHBOURS = 4
_MOST_BATCHES_A_STEP = 64
_REPEATS, _SECONDS_TO_REPEAT = 5, 10.0
_SECONDS_TO_START = 10.0
_CAME_BAD = ("FF0501", "FF0502")


def with_generators_record(finding: Finding, plan: Plan, trial: Trial, cut_from: Finding | None) -> Iterator[Finding]:
    """Yield ever fuller findings with the generator's record that causes the fault, if there is one.

    `cut_from` is the finding with a row of the program's arrays. That stands unless the generator reads files.
    """
    if not (streams := streams_around(plan.calls[-1].place.stack)):
        return
    with contextlib.suppress(isolation.ChildFailed):
        if cut_from is not None and cut_from.sample is not None:
            streams = [stream for stream in streams if _is_read_in_parts(stream, cut_from)]
        deadline = time.monotonic() + reading.SECONDS_TO_READ
        for search in _searches(plan, trial) if streams else ():
            for stream in streams:
                found = isolation.in_child(functools.partial(search.find, stream, deadline))
                if found is not None and (not search.is_alone or search.passes_with(found)):
                    if found.is_repeatable or cut_from is None or cut_from.blamed is None:
                        yield from _findings(finding, search, stream, found)
                    return


def _findings(finding: Finding, search: _Search, stream: Stream, found: _Found) -> Iterator[Finding]:
    culprit = Culprit(_of_rows(stream, found.batches), found.record, found.positions, is_alone=search.is_alone)
    if found.is_repeatable:
        yield culprit.named(finding)
    else:
        finding = unconfirmed(finding, [] if search.is_alone else search.rows, stream.name, DIFFERS)
    yield from culprit.explained(finding, came_bad=finding.code in _CAME_BAD, is_confirmed=found.is_repeatable)


def _searches(plan: Plan, trial: Trial) -> Iterator[_Search]:
    """Yield a search for each size that the batch may have. The last takes it for one record, as of a sequence."""
    flow, has_rows = DataFlow(plan), False
    for size in dict.fromkeys([*flow.sizes(), 0]):
        cut = Cut(plan, trial, flow, size)
        if not cut.batch or (size == 0 and not has_rows and 0 not in flow.sizes()):
            continue
        if suspects := [0] if size < 2 else rows.bad_rows(cut.batch, cut.fails):
            has_rows = True
            yield _Search(plan, flow, cut, suspects)
        # The generator's own operations are on the tape too, so its record may be what they made.
        if size < 2 and (made := Cut(plan, trial, flow, size, as_read=True)).batch.keys() - cut.batch.keys():
            yield _Search(plan, flow, made, [0])


def _is_read_in_parts(stream: GeneratorStream, cut_from: Finding) -> bool:
    """Return whether the array that the batch was cut from is only the part of the data that a generator has loaded."""

    def first_files() -> list[str]:
        def read() -> None:
            with stream.opened() as found:
                next(found)

        return reading.within(_SECONDS_TO_START, lambda: files_opened_by(read, every_thread=True))

    wanted = cut_from.blamed and cut_from.blamed.dataset_id
    held = [Binding(data) for data in Variables.of_program().data if id(data.value) == wanted]
    if held and held[0].root.callers is None:
        return held[0].loops > 1  # the generator assigns it in a loop
    return bool(isolation.in_child(first_files))


def _of_rows(stream: Stream, batches: records.Batches | None) -> Stream:
    return stream if batches is None else RowStream(stream, batches)


@dataclass
class _Found:
    """The record that has a suspect row's values."""

    record: Any
    positions: list[int]
    batches: records.Batches | None  # if the generator yields whole batches
    is_repeatable: bool  # it has the same neighbours as in the batch, and comes at the same position every time
    others: list[Any]  # a few records around it


class _Search:
    """Looks for the suspect rows of a batch among the records of a generator."""

    def __init__(self, plan: Plan, flow: DataFlow, cut: Cut, suspects: list[int]) -> None:
        self.rows, self._cut = suspects, cut
        self._size = len(next(iter(cut.batch.values())))
        self.is_alone = self._size == 1
        # A record is the suspect if it has the values that cause the fault, or all those that the model is given.
        self._whole = list(cut.batch.values())
        self._views = [
            self._causes(),
            *([] if self.is_alone else [list(map(on_host, flow.as_read(self._size).values()))]),
        ]
        self._most = _MOST_BATCHES_A_STEP * (plan.calls[-1].step + 2) * self._size

    def find(self, stream: GeneratorStream, deadline: float) -> _Found | None:
        """Return the record, if the stream has it. Only for an isolated child."""
        if time.monotonic() > deadline:
            return None

        def first_item() -> Any:
            with stream.opened() as items:
                return next(items)

        with debug.tolerate():  # the generator's own code
            for batches in self._layouts(reading.within(_SECONDS_TO_START, first_item)):
                look = functools.partial(self._look, _of_rows(stream, batches), batches)
                if (found := reading.within(deadline - time.monotonic(), look)) is not None:
                    found.is_repeatable = found.is_repeatable and stream.begins_at_start and _repeats(look, found)
                    return found
        return None

    def passes_with(self, found: _Found) -> bool:
        """Return whether the step is healthy with other records in the place of a batch's only one."""
        own = _arrays_in(found.record)
        places = {
            node: next((at for at, array in enumerate(own) if _holds(array, part[0])), None)
            for node, part in self._cut.batch.items()
        }
        outcomes = []
        for other in (arrays for arrays in map(_arrays_in, found.others) if len(arrays) == len(own)):
            changed = {
                node: part if (at := places[node]) is None else np.resize(other[at], part.shape).astype(part.dtype)
                for node, part in self._cut.batch.items()
            }
            outcomes.append(self._cut.fails(changed))
        return outcomes.count(False) > outcomes.count(True)

    def _causes(self) -> list[np.ndarray]:
        """Return the parts of the batch in which the suspect rows must be as they are for the fault to come."""
        batch = self._cut.batch
        if self.is_alone or len(batch) == 1:
            return self._whole
        donor = next(row for row in range(self._size) if row not in self.rows)
        order = [donor if row in self.rows else row for row in range(self._size)]
        needed = [part for node, part in batch.items() if self._cut.fails({**batch, node: part[order]}) is False]
        return needed or self._whole

    def _layouts(self, item: Any) -> list[records.Batches | None]:
        """Return the ways to read the stream's items, likeliest first: as batches, or as single records (None)."""
        arrays = _arrays_in(item)
        lengths = [
            self._size,
            *(len(array) for array in arrays[:1] if array.ndim),
            len(item) if type(item) is list else 0,
        ]
        batches = next(filter(None, (records.Batches(item, length) for length in lengths if length)), None)
        if batches is None or not batches.is_whole(item):
            return [None]
        has_rows = max((array.ndim for array in arrays), default=0) >= max(part.ndim for part in self._whole)
        return [batches, None] if has_rows or type(item) is list else [None, batches]

    def _look(self, stream: Stream, batches: records.Batches | None) -> _Found | None:
        row, before = self.rows[0], collections.deque[Any](maxlen=_NEIGHBOURS)
        with stream.opened() as opened:
            found: Iterator[tuple[int, Any]] = enumerate(itertools.islice(opened, self._most))
            while (pair := next(found, None)) is not None:
                position, record = pair
                if not (views := [view for view in self._views if view and _has_row(record, view, row)]):
                    before.append(record)
                    continue
                if not self.is_alone and all(_has_row(record, self._whole, at) for at in range(self._size)):
                    return None  # the rows are parts of one record
                if not self.is_alone and any(_has_whole(record, view) for view in views):
                    return None  # it is a batch of columns, of which the loop makes the rows
                record, after = records.copied(record), list[tuple[int, Any]]()
                with debug.tolerate():  # a later record may raise. Going on also moves a cursor that is kept elsewhere
                    after.extend(itertools.islice(found, self._size + _NEIGHBOURS))
                if position + 1 + len(after) <= self._size:
                    return None  # it yields only this batch, and is made anew for each
                around = dict(zip(range(row - len(before), row), before, strict=True))
                around |= {row + at - position: other for at, other in after}
                inside = [(at, other) for at, other in around.items() if 0 <= at < self._size]
                is_aligned = any(all(_has_row(other, view, at) for at, other in inside) for view in views)
                if (is_aligned and position >= row) or _has_row(record, self._whole, row):
                    positions = [position + other - row for other in self.rows]
                    return _Found(record, positions, batches, is_aligned and position >= row, list(around.values()))
                before.append(record)
                found = itertools.chain(after, found)
        return None


def _repeats(look: Callable[[], _Found | None], found: _Found) -> bool:
    """Return whether the record keeps its position with other seeds, and now that the generator has been run."""
    deadline = time.monotonic() + _SECONDS_TO_REPEAT
    for seed in range(_REPEATS):
        LoaderSpec(None, list, False, None).prepare(None, seed, 0)
        again = reading.within(reading.SECONDS_TO_READ, look)
        if again is None or again.positions != found.positions:
            return False
        if time.monotonic() > deadline:
            break
    return True


def _has_row(record: Any, parts: list[np.ndarray], row: int) -> bool:
    arrays = _arrays_in(record)
    return all(any(_holds(array, part[row]) for array in arrays) for part in parts)


def _has_whole(record: Any, parts: list[np.ndarray]) -> bool:
    arrays = _arrays_in(record)
    return all(any(array.size == part.size and _holds(array, part) for array in arrays) for part in parts)


def _holds(stored: np.ndarray, row: np.ndarray) -> bool:
    return bool(stored.size) and matching.holds(stored.reshape(-1), np.asarray(row).reshape(-1), stored.dtype == float)


def _arrays_in(record: Any) -> list[np.ndarray]:
    """Return a record's arrays and lists of numbers, and last all its single numbers as one vector."""
    groups: dict[str, list[Any]] = {}
    for path, leaf in leaves(record, shared=()):
        is_in_list = isinstance(leaf, numbers.Real) and path.endswith("]") and path[path.rfind("[") + 1].isdigit()
        groups.setdefault(re.sub(r"(\[\d+\])+$", "", path) if is_in_list else f" {path}", []).append(leaf)
    found = [records.as_array(items[0]) if path[:1] == " " else np.array(items) for path, items in groups.items()]
    arrays = [array for array in found if array is not None and array.dtype.kind in "biuf"]
    singles = [array for array in arrays if not array.ndim]
    return [*arrays, *([np.array(singles, np.float64)] if len(singles) > 1 else [])]
