"""Finds by experiment which file, line or row of a table a stream's record was made from.

What a stream read last says little, as a record may wait in a shuffle buffer while other files are opened. So the
stream is given only some of its input, and the search keeps the part with which it still yields the record.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from firstfault._base.debug import tolerate
from firstfault._diagnosis.streams import reading, records

Part = TypeVar("Part")
Narrowing = Callable[[], AbstractContextManager[object]]  # while it is entered, the stream gets only some of its input

_SECONDS_TO_TRACK = 30.0
_LATEST_FIRST = 2
_MARGIN = 64  # records


class Stream(Protocol):
    """A stream that can be started again."""

    name: str
    parts: list[Any]  # the objects and the containers that it takes its input from

    def opened(
        self, narrowing: Narrowing | None = None, *, alone: bool = False
    ) -> AbstractContextManager[Iterator[Any]]:
        """Give an iterator from the first record. With `alone`, it reads the shards of all workers."""


@dataclass
class Source:
    """Says where a record came from, as far as that is known."""

    file: str | None = None
    line: int | None = None  # from 1
    identity: str | None = None  # in the user's own table
    narrowing: Narrowing | None = None  # under which the stream yields little else than this record


class Tracker:
    """Tests whether a stream still yields one record when it is given only a part of its input."""

    def __init__(self, stream: Stream, record: Any, position: int) -> None:
        self.stream, self.record, self.at = stream, record, position
        self.reach = 2 * position + 16 * _MARGIN  # the records within which it comes if its input keeps its place
        self.matches: Callable[[Any], bool] = functools.partial(records.same, record)
        self._deadline = time.monotonic() + _SECONDS_TO_TRACK

    def run(self, read: Callable[[], Part]) -> Part | None:
        """Return what `read` returns, or None if it raises or the time for tracking is over."""
        with tolerate():  # a stream may refuse the input that it is given
            if (seconds := self._deadline - time.monotonic()) > 0:
                return reading.within(seconds, read)
        return None

    def position(self, narrowing: Narrowing, most: int, *, alone: bool) -> int | None:
        """Return where the record comes among the first `most`, -1 if it does not, and None if the test failed."""

        def read() -> int:
            with self.stream.opened(narrowing, alone=alone) as found:
                return next((at for at, it in enumerate(itertools.islice(found, most)) if self.matches(it)), -1)

        return self.run(read)

    def needed(
        self,
        parts: Sequence[Part],
        only: Callable[[Sequence[Part]], Narrowing],
        most: Callable[[int], int],
        *,
        alone: bool,
    ) -> Part | None:
        """Return the part that gives the record by itself, where another does not. Later parts are likelier.

        `most` gives the number of records to look through, from the number of parts that the stream is given.
        """

        def position(given: Sequence[Part]) -> int:
            found = self.position(only(given), most(len(given)), alone=alone)
            return -1 if found is None else found

        def is_needed(at: int) -> bool:
            if (found := position(parts[at : at + 1])) < 0:
                return False
            others = [parts[other] for other in dict.fromkeys((at - 1, (at + 1) % len(parts)))]
            return any(self.position(only([other]), 2 * found + _MARGIN, alone=alone) == -1 for other in others)

        if len(parts) < 2:
            return None
        for at in range(len(parts))[::-1][:_LATEST_FIRST]:
            if is_needed(at):
                return parts[at]
        low, high, width = 0, len(parts) - _LATEST_FIRST, _MARGIN
        while high - low > 1:  # a buffer holds the latest parts, so the search widens from the end
            middle, width = max((low + high) // 2, high - width), 4 * width
            low, high = (middle, high) if position(parts[middle:high]) >= 0 else (low, middle)
        return parts[low] if high > low and is_needed(low) else None


def records_for(count: int) -> int:
    """Return how many records to look through for one of `count` that a shuffled stream is given again and again."""
    return 8 * count + _MARGIN
