"""Tests which match of a bad row brings the fault back, and picks the dataset among its copies and parts."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from firstfault._diagnosis.tables.locating import Batch, Locator, Match

# Replays the step with these arrays as its batch. True if the fault comes, None if something else does.
Trial = Callable[[Batch], bool | None]
_MOST_REBUILDS, _MOST_TESTED, _SPARES = 4, 8, 5


class RowTest:
    """Tests the matches of one bad row. The row may also hold noise, or a partner that was mixed in."""

    def __init__(self, batch: Batch, bad: list[int], row: int, locator: Locator, faulty: Trial) -> None:
        self._batch, self._bad, self._row, self._locator, self._faulty = batch, bad, row, locator, faulty
        self._count = len(next(iter(batch.values())))
        self._donors = [at for at in range(self._count) if at not in bad]
        self._is_enough = functools.cache(self._are_enough)
        self._rebuilds_left = _MOST_TESTED

    def causes(self, matches: list[Match]) -> list[Match]:
        """Return the matches whose stored sample gives the fault, where others do not."""
        per_data = collections.Counter(match.data for match in matches)
        sure = [match for match in matches if match.is_indexed or per_data[match.data] == 1]
        if not self._donors:
            return list(filter(self._others_pass, sure))
        enough = [match for match in matches if self._is_enough(frozenset(match.holders))]
        return enough or list(filter(self._fails_as_stored, sure))

    def _with(self, kept: Collection[Any], donor: int) -> Batch:
        """Return the batch with the donor in every bad row, except for these parts of the row that is tested."""
        order = [donor if at in self._bad else at for at in range(self._count)]
        changed = {at: part[order] for at, part in self._batch.items()}
        for at in kept:
            changed[at][self._row] = self._batch[at][self._row]
        return changed

    def _are_enough(self, parts: frozenset[Any]) -> bool:
        """Return whether these parts of the row give the fault beside another's, and the other parts do not."""
        if not (rest := self._batch.keys() - parts):
            return True
        donors = {self._donors[0], self._donors[-1]}
        if not all(self._faulty(self._with(parts, donor)) for donor in donors):
            return False
        return self._faulty(self._with(rest, self._donors[0])) is False

    def _stored(self, match: Match, at: Any, index: int) -> list[np.ndarray]:
        """Return the rows at an index that could stand in this part of the batch."""
        part, holder = self._batch[at], match.holders.get(at)
        found = (
            reader for data in ([holder] if holder else self._locator.beside(match.data)) for reader in data.readers
        )
        rows = [reader.rows(np.array([index]))[0] for reader in found if reader.width == part[0].size]
        alike = [row for row in rows if row.size == part[0].size and (row.dtype.kind != "f" or part.dtype.kind == "f")]
        return [row.astype(part.dtype).reshape(part.shape[1:]) for row in alike]

    def _spares(self, match: Match) -> list[int]:
        near = (match.index + step for step in (-1, 1, -2, -3, -5, 2, 3, 5))  # a buffer may be empty further on
        return [index for index in near if 0 <= index < match.data.length][:_SPARES]

    def _fails_as_stored(self, match: Match) -> bool:
        """Put stored values in place of the parts that differ from them, as they do under random noise."""
        self._rebuilds_left -= 1
        changed = [at for at in self._batch if at not in match.holders]
        own = {
            at: rows for at in changed if self._rebuilds_left >= 0 and (rows := self._stored(match, at, match.index))
        }
        choices = itertools.product(*(range(len(rows)) for rows in own.values())) if own else ()
        for choice in itertools.islice(choices, _MOST_REBUILDS):

            def fails(index: int, kept: Collection[Any], choice: tuple[int, ...] = choice) -> bool | None:
                rebuilt = self._with(kept, self._donors[0])
                for at, which in zip(own, choice, strict=True):
                    rebuilt[at][self._row] = self._stored(match, at, index)[which]
                return self._faulty(rebuilt)

            if fails(match.index, match.holders) and any(fails(at, ()) is False for at in self._spares(match)[:2]):
                return True
        return False

    def _others_pass(self, match: Match) -> bool:
        """Test a batch of one sample: nearly all of its neighbours must be healthy in its place."""
        self._rebuilds_left -= 1
        outcomes = []
        for index in self._spares(match) if self._rebuilds_left >= 0 else ():
            others = {at: rows[0][None] for at in match.holders if (rows := self._stored(match, at, index))}
            outcomes.append(self._faulty(self._batch | others) if others else None)
        return outcomes.count(False) >= max(2, len(outcomes) - 1)


def best(matches: list[Match]) -> list[Match]:
    """Return the matches in the data that the batch was cut from. If their indices differ, none is sure."""

    def narrowed(is_better: Callable[[Match, Match], bool]) -> list[Match]:
        return [match for match in matches if not any(is_better(other, match) for other in matches)] or matches

    def are_aligned(one: Match, other: Match) -> bool:
        return not {one.data, *one.holders.values()}.isdisjoint({other.data, *other.holders.values()})

    def is_copy(copy: Match, original: Match) -> bool:
        is_reordered = copy.data.length == original.data.length and copy.index != original.index
        return is_reordered and copy.binding.is_made_from(original.binding)

    matches = narrowed(lambda one, other: one.binding.loops < other.binding.loops)
    matches = narrowed(lambda one, other: one.holders.keys() > other.holders.keys())
    matches = narrowed(lambda one, other: one.is_indexed > other.is_indexed and are_aligned(one, other))
    if len({match.index for match in matches}) > 1:
        originals = {match.index for match in narrowed(lambda one, other: is_copy(other, one))}
        matches = [match for match in matches if match.index in originals]
    if len({match.index for match in matches}) > 1:
        in_use = {match.index for match in narrowed(lambda one, other: one.binding.is_in_use > other.binding.is_in_use)}
        matches = [match for match in matches if match.index in in_use]
    return matches
