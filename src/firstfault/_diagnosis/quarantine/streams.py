"""Leaves the listed records out of a stream."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from firstfault._base import debug, isolation
from firstfault._diagnosis.quarantine import digests, limits, values
from firstfault._diagnosis.quarantine.listing import Listing, Record
from firstfault._diagnosis.quarantine.workers import Task, seed_generators, supervise

if TYPE_CHECKING:
    from firstfault._diagnosis.streams.records import Batches

_FIRST_RECORDS = 2
_START_SECONDS = 15.0


class Filtered:
    """Wraps a stream's iterator. When ranks are to stay `in_step`, a neighbour takes the place of a listed record."""

    def __init__(
        self, records: Iterator[Any], stream: Any, listing: Listing, in_step: bool, on_drop: Callable[[], object] = bool
    ) -> None:
        self._records, self._in_step, self._on_drop = records, in_step, on_drop
        listed = [key for key in listing.left_out if isinstance(key, Record)]
        self._wanted = digests.Wanted([record.digest for record in listed], stream)
        data = sys.modules.get("torch.utils.data")
        worker = getattr(data and data.get_worker_info(), "id", 0)
        is_its_own = name_of(stream) == listing.identity.name
        self._digest_at = {at: digest for owner, at, digest in listed if owner == worker and is_its_own}
        self._is_bad = functools.partial(limits.is_bad, limits=listing.limits, dataset=stream)
        self._position, self._column = itertools.count(), listing.column
        self._last: list[Any] = []
        self._owed = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_records"), name)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while not (self._owed and self._last):
            item = next(self._records)
            batches, count = (None, 1) if self._column is None else batches_in(item, self._column)
            records = [batches.row(item, row) for row in range(count)] if batches else [item]
            kept = [row for row, record in enumerate(records) if self._keeps(record)]
            if kept or not records:
                if batches and len(kept) < len(records):
                    item = batches.take(item, kept + kept[:1] * (len(records) - len(kept)) * self._in_step)
                self._last = [item] * self._in_step
                return item
            self._owed += self._in_step
        self._owed -= 1
        return self._last[0]

    def _keeps(self, record: object) -> bool:
        if is_listed := self._is_at_listed_place(next(self._position), record) or record in self._wanted:
            self._on_drop()
        return not is_listed

    def _is_at_listed_place(self, position: int, record: object) -> bool:
        """Go by the position if there is no digest, or if a random record there is plainly bad again."""
        digest = self._digest_at.get(position)
        return digest is not None and (not digest or (digest[0] == digests.OUTLINE and self._is_bad(record)))


def batches_in(item: Any, column: str) -> tuple[Batches | None, int]:
    """Return where the rows are in an item that is a whole batch, and their number. `column` is `Listing.column`."""
    from firstfault._diagnosis.streams.records import Batches

    with debug.tolerate():  # it may be another stream's
        count = len(values.getter(column)(item))
        return Batches(item, count), count
    return None, 1


class RowsOf:
    """Gives each row of a stream whose items are whole batches."""

    def __init__(self, stream: Any, column: str) -> None:
        self._stream, self._column = stream, column

    def __iter__(self) -> Iterator[Any]:
        for item in self._stream:
            batches, count = batches_in(item, self._column)
            yield from (batches.row(item, row) for row in range(count)) if batches else [item]


def name_of(stream: object) -> str:
    """Return the name of a stream's class, or of a generator's function."""
    return str(getattr(stream, "__name__", type(stream).__name__))


def is_steady(stream: Any, prepare: Callable[[], object] = bool) -> bool:
    """Return whether a stream begins with the same records under two seeds, so that it adds no noise to them."""

    def in_child() -> bool:
        prepare()
        steps = supervise(_Starting(stream), [(0, 1)], workers=1, retries=0, timeout=_START_SECONDS)
        return not [failure for _, failed in steps for failure in failed]

    with debug.tolerate():
        return isolation.in_child(in_child)
    return False


class _Starting(Task):
    """Complains unless a stream starts in the same way twice."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def load(self, index: int) -> bytes | None:
        with debug.tolerate():
            if self._first(seed=1) == self._first(seed=2):
                return None
        return b""

    def _first(self, seed: int) -> list[str]:
        seed_generators(seed)
        shared = values.shared_by(self._stream)
        return [digests.of(record, shared) for record in itertools.islice(self._stream, _FIRST_RECORDS)]
