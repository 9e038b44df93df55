"""Looks for rows of a batch in the program's data: at the indices that are at hand, and else by their values."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firstfault._base import debug
from firstfault._diagnosis.tables import matching, readers
from firstfault._diagnosis.tables.bindings import Binding
from firstfault._diagnosis.tables.readers import ListReader, Reader
from firstfault._diagnosis.tables.variables import Data, Variables

Batch = dict[Any, np.ndarray]

_SECONDS = 30
LARGEST_SEARCHED = 1 << 28  # values; larger data is read only at indices that are at hand
_LARGEST_SEARCHED_FIRST = 1 << 22
_COMPARED, _WITNESSES = 24, 3  # other rows of the batch that are compared at known indices, and that are searched for
_COMPARED_BESIDE, _MOST_SCALED = 8, 4
_MOST_MATCHES, _MOST_INTEGERS, _MOST_INDEX_VECTORS = 64, 32, 400
_LEAST_EVIDENCE = 16  # bits


@dataclass(eq=False)
class Match:
    """Says that a row of the batch is at `index` of some data."""

    binding: Binding
    index: int
    is_indexed: bool  # the other rows of the batch were found at indices that the program holds
    holders: dict[Any, Data] = field(default_factory=dict)  # for each part of the batch, the data that has it there
    is_complete: bool = False  # the data beside it has been looked at

    @property
    def data(self) -> Data:
        """The data in which it was found."""
        return self.binding.data


class Locator:
    """Finds where some rows of a batch are stored. Other rows must be in the same data, which rules out chance."""

    def __init__(self, batch: Batch, rows: list[int], hints: Iterable[np.ndarray] = ()) -> None:
        """`hints` may be the indices with which the batch was cut."""
        self.variables = Variables.of_program()
        self.parts = {at: readers.flat(readers.on_host(part)) for at, part in batch.items()}
        self.parts = {at: part for at, part in self.parts.items() if part.size and part.dtype.kind in "biuf"}
        self._count, self._rows, self._hints = len(next(iter(batch.values()))), rows, list(hints)
        self._compared = [*rows, *[row for row in range(self._count) if row not in rows][:_COMPARED]]
        self._matches: dict[int, dict[tuple[int, int], Match]] = {row: {} for row in rows}
        self._bindings = {data: Binding(data) for data in self.variables.data}
        self._holding: dict[tuple[Reader, Any], bool] = {}  # whether a reader has a part of the batch
        self.deadline = time.monotonic() + _SECONDS
        self.sources: list[tuple[Binding, Reader]] = []  # all that hold the rows, even if at too many indices to tell

    def search(self) -> dict[int, list[Match]]:
        """Return the matches of each row."""
        longer = sorted((data for data in self.variables.data if data.length > self._count), key=_size)
        small = [data for data in longer if _size(data) <= _LARGEST_SEARCHED_FIRST]
        with np.errstate(all="ignore"):
            for data in self._in_time(small):
                self._search_values(data, longer)
            for data in self._unsettled(reversed(longer)):
                for indices in (*self._positions_in(data), *self._at_hand):
                    self._try_indices(data, indices[self._compared], is_indexed=True)
            for data in self._unsettled(longer[len(small) :]):
                self._search_values(data, longer)
            for data in self._unsettled(longer):
                self._search_scaled(data, longer)
            if not self.sources:  # a program may train on all of its data at once
                for data in self._in_time(filter(self._is_whole_dataset, self.variables.data)):
                    self._try_indices(data, np.array(self._compared), is_indexed=True)
            self._complete()
        return {row: list(matches.values()) for row, matches in self._matches.items()}

    def beside(self, data: Data) -> list[Data]:
        """Return this data, and then all that is as long, as the labels are."""
        return [data, *(other for other in self.variables.data if other.length == data.length and other is not data)]

    def binding_of(self, data: Data) -> Binding:
        """Return how the program holds this data."""
        return self._bindings[data]

    def _in_time(self, candidates: Iterable[Data]) -> Iterator[Data]:
        return (data for data in candidates if time.monotonic() < self.deadline and data.readers)

    def _unsettled(self, candidates: Iterable[Data]) -> Iterator[Data]:
        """Yield the data that may still give a better answer: none does if a lasting array has all of the sample."""
        for data in self._in_time(candidates):
            self._complete()
            whole = [match for match in self._matches[self._rows[0]].values() if len(match.holders) == len(self.parts)]
            sure = [match for match in whole if match.is_indexed or [it.data for it in whole].count(match.data) == 1]
            if not any(match.binding.loops <= self._bindings[data].loops for match in sure):
                yield data

    def _complete(self) -> None:
        for row, matches in self._matches.items():
            for match in (match for match in matches.values() if not match.is_complete):
                self._add_holders(match, row)
                match.is_complete = True

    @functools.cached_property
    def _at_hand(self) -> list[np.ndarray]:
        distinct = {
            indices.tobytes(): indices for indices in itertools.islice(self._index_vectors(), _MOST_INDEX_VECTORS)
        }
        return list(distinct.values())

    def _is_whole_dataset(self, data: Data) -> bool:
        """Return whether this is as long as the batch, and a variable that no loop and no call gives another value."""
        binding = self._bindings[data]
        is_variable = data.length == self._count and binding.name == binding.root.name
        return is_variable and not binding.loops and not binding.root.is_parameter

    def _index_vectors(self) -> Iterator[np.ndarray]:
        """Yield what the batch may have been cut with: `rows`, `start:start + size` or `order[start:start + size]`."""
        count, numbers = self._count, [number for number in self.variables.integers if number >= 0][:_MOST_INTEGERS]
        if count == 1:  # nothing would show that an index is the right one
            return
        yield from self._hints
        held = [data for data in self.variables.data if data.length >= count and _has_indices(data)]
        for data in (data for data in held if data.length == count):
            yield readers.on_host(data.value).reshape(-1).astype(np.int64)
        ends = {data.length - count for data in self.variables.data if data.length > count}
        starts = list(dict.fromkeys([*(at for n in numbers for at in (n, n * count, n - count) if at >= 0), *ends]))
        yield from (np.arange(start, start + count) for start in starts if start < 1 << 62)
        for data, start in itertools.product(held, starts):
            if count < data.length >= start + count:
                yield readers.on_host(data.value[start : start + count]).reshape(-1).astype(np.int64)

    def _positions_in(self, data: Data) -> Iterator[np.ndarray]:
        """Yield the positions of what `frame.sample` or `random.sample` has taken from this data."""
        reader = data.readers[0]
        for drawn in (other.value for other in self.variables.data if other.length == self._count):
            if readers.is_pandas(drawn) and readers.is_pandas(data.value) and data.value.index.is_unique:
                yield data.value.index.get_indexer(drawn.index)
            elif readers.is_list(drawn) and isinstance(reader, ListReader) and type(drawn[0]) is type(reader.items[0]):
                wanted = set(map(id, drawn))
                at = {id(item): index for index, item in enumerate(reader.items) if id(item) in wanted}
                yield np.array([at.get(id(item), -1) for item in drawn])

    def _try_indices(self, data: Data, indices: np.ndarray, *, is_indexed: bool) -> bool:
        """Note a match if the data has a part of the batch at these indices, one for each row that is compared."""
        if indices.min() < 0 or indices.max() >= data.length or len(set(indices.tolist())) < 2:
            return False
        is_found = False
        for reader in data.readers:
            with debug.tolerate():  # the program's own objects are read
                stored, has_names = reader.rows(indices), reader.columns is not None
                for at, whole in self.parts.items():
                    part = whole[self._compared]
                    is_same = all(matching.holds(*pair, has_names) for pair in zip(stored, part, strict=True))
                    if _is_telling(part) if is_same else matching.is_scaled(stored, part):
                        is_found = True
                        for row, index in zip(self._rows, indices.tolist(), strict=False):
                            self._note(data, reader, row, index, at, is_indexed)
        return is_found

    def _search_values(self, data: Data, longer: list[Data]) -> None:
        if _size(data) > LARGEST_SEARCHED:
            return
        for reader, (at, part) in itertools.product(data.readers, self.parts.items()):
            with debug.tolerate():  # as above
                if self._is_indexed(data, at) or (found := self._found_in(reader, part)) is None:
                    continue
                self._note_source(data, reader)
                for row, indices in zip(self._rows, found, strict=False):
                    for index in indices if len(indices) <= _MOST_MATCHES else ():
                        self._note(data, reader, row, index, at, False)
                # The indices of all the rows show which other arrays the rest of the batch was computed from.
                if len(self.parts) > 1 and all(len(indices) == 1 for indices in found):
                    rest = [matching.find(reader, part[row], self.deadline) for row in self._compared[len(found) :]]
                    if all(len(indices) == 1 for indices in rest):
                        self._try_beside(data, np.array([*found, *rest])[:, 0], longer)

    def _found_in(self, reader: Reader, part: np.ndarray) -> list[list[int]] | None:
        """Return the indices of the rows and of a few others, unless one is missing or they may match by chance."""
        found, searched = list[list[int]](), part[self._compared[: len(self._rows) + _WITNESSES]]
        for row in searched:
            if not (indices := matching.find(reader, row, self.deadline)):
                return None
            found.append(indices)
        if _differ(searched) and len({indices[0] for indices in found}) == 1:  # an item of it is a whole batch
            return None
        if any(map(matching.is_distinctive, searched)):
            return found
        # Small integers are in many arrays. These must be the values of a column, and no permutation's or counter's.
        if len(searched) == 1 or (reader.width != part.shape[1] and reader.columns is None):
            return None
        stored = reader.between(0, 4096)
        columns = [column for column in stored.T if 2 * len(np.unique(column)) <= len(column)]
        return found if any(np.isin(column, part).mean() > 0.3 for column in columns) else None

    def _search_scaled(self, data: Data, longer: list[Data]) -> None:
        held = {at for matches in self._matches.values() for match in matches.values() for at in match.holders}
        missing = sorted((at for at in self.parts if at not in held), key=lambda at: -self.parts[at].size)
        for reader, at in itertools.product(data.readers, missing[: _MOST_SCALED * (self._count > _WITNESSES)]):
            with debug.tolerate():  # as above
                tried = set()
                for indices in matching.nearest(reader, self.parts[at][self._compared]):
                    if indices.tobytes() not in tried and self._try_indices(data, indices, is_indexed=False):
                        self._try_beside(data, indices, longer)
                        break
                    tried.add(indices.tobytes())

    def _try_beside(self, data: Data, indices: np.ndarray, longer: list[Data]) -> None:
        for other in self._in_time(other for other in longer if other.length == data.length):
            self._try_indices(other, indices, is_indexed=False)

    def _is_indexed(self, data: Data, at: Any) -> bool:
        matches = self._matches[self._rows[0]].values()
        return any(match.data is data and match.is_indexed and at in match.holders for match in matches)

    def _note(self, data: Data, reader: Reader, row: int, index: int, at: Any, is_indexed: bool) -> None:
        match = self._matches[row].setdefault((id(data), index), Match(self._bindings[data], index, is_indexed))
        match.holders[at], match.is_indexed = data, match.is_indexed or is_indexed
        match.is_complete, self._holding[reader, at] = False, True
        self._note_source(data, reader)

    def _note_source(self, data: Data, reader: Reader) -> None:
        if all(known is not reader for _, known in self.sources):
            self.sources.append((self._bindings[data], reader))

    def _add_holders(self, match: Match, row: int) -> None:
        """Find the other parts of the sample at the same index, in data of the same length."""
        for other in self._matches[row].values():
            if (other.data.length, other.index) == (match.data.length, match.index):
                match.holders = other.holders | match.holders
        missing = self.parts.keys() - match.holders.keys()
        for data in self.beside(match.data) if missing else ():
            for reader in data.readers:
                with debug.tolerate():  # as above
                    stored, has_names = reader.rows(np.array([match.index]))[0], reader.columns is not None
                    held = (at for at in missing if matching.holds(stored, self.parts[at][row], has_names))
                    match.holders = {at: data for at in held if self._has_others(reader, at)} | match.holders

    def _has_others(self, reader: Reader, at: Any) -> bool:
        """Return whether the data also has other rows of this part. Any array may have a 0 at some index."""
        if (reader, at) not in self._holding:
            part = self.parts[at][self._compared[: len(self._rows) + _COMPARED_BESIDE]]
            is_large = reader.length * reader.width > _LARGEST_SEARCHED_FIRST
            is_alike = reader.width == part.shape[1] or reader.columns is not None
            self._holding[reader, at] = (is_alike or any(map(matching.is_distinctive, part))) and (
                is_large or all(matching.find(reader, row, math.inf) for row in part)
            )
        return self._holding[reader, at]


def _size(data: Data) -> int:
    return data.length * sum(reader.width for reader in data.readers)


def _is_telling(part: np.ndarray) -> bool:
    """Return whether other indices are unlikely to give the same rows."""
    return _differ(part) and (matching.evidence(part) >= _LEAST_EVIDENCE or all(map(matching.is_distinctive, part)))


def _differ(part: np.ndarray) -> bool:
    return not matching.equal(part, part[0]).all()


def _has_indices(data: Data) -> bool:
    if readers.is_list(data.value):
        return type(data.value) is list and all(isinstance(item, int | np.integer) for item in data.value)
    if not readers.is_array(data.value) or [reader.width for reader in data.readers] != [1]:
        return False
    return "int" in str(data.value.dtype)
