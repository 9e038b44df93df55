"""Finds the row of a series or of a stream of tokens that is to blame, when the batch's rows are windows of it."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from firstfault._diagnosis.tables import matching
from firstfault._diagnosis.tables.choosing import Trial
from firstfault._diagnosis.tables.locating import LARGEST_SEARCHED, Batch, Locator, Match
from firstfault._diagnosis.tables.readers import Reader
from firstfault._diagnosis.tables.variables import Data

_MOST_TESTED = 4
Spans = dict[tuple[Any, int], range]  # for a part of the batch and a row of it, the stored rows that it is


def rows_in_series(batch: Batch, bad: list[int], locator: Locator, faulty: Trial) -> tuple[list[Data], list[Match]]:
    """Return the series that have these windows, and in each the one row without which they are healthy, if any."""
    donor = next((row for row in range(len(next(iter(batch.values())))) if row not in bad), None)
    if donor is None:
        return [], []
    found = []
    for data, reader in ((held, held.readers[0]) for held in locator.variables.data if held.readers):
        spans = dict(_spans(reader, locator, [*bad, donor])) if reader.length * reader.width <= LARGEST_SEARCHED else {}
        if {row for (_, row), span in spans.items() if len(span) > 1} == {*bad, donor}:
            found.append((data, {key: span for key, span in spans.items() if key[1] != donor}))
    indices = ((data, spans, _blamed(batch, spans, donor, faulty)) for data, spans in found[:_MOST_TESTED])
    return [data for data, _ in found], [
        Match(locator.binding_of(data), index, False, dict.fromkeys(batch, data))
        for data, spans, index in indices
        if index is not None
    ]


def _spans(reader: Reader, locator: Locator, rows: list[int]) -> Iterator[tuple[tuple[Any, int], range]]:
    for at, part in locator.parts.items():
        steps, rest = divmod(part.shape[1], reader.width)
        for row in rows if not rest and reader.length > max(2 * steps, len(part)) else ():
            if not matching.is_distinctive(part[row]) and np.isfinite(part[row]).all():
                continue
            if len(starts := _starts(reader, part[row], steps, locator.deadline)) != 1:
                break
            yield (at, row), range(starts[0], starts[0] + steps)


def _starts(reader: Reader, window: np.ndarray, steps: int, deadline: float) -> list[int]:
    """Return up to two rows at which the data has this window."""
    found: list[int] = []
    for start, chunk in reader.chunks(overlap=steps - 1):
        if isinstance(chunk, list) or len(found) > 1 or time.monotonic() > deadline:
            return []
        offsets = matching.runs(chunk.reshape(-1), window, reader.width)
        found += [start + offset // reader.width for offset, _ in zip(offsets, range(2), strict=False)]
    return found


def _blamed(batch: Batch, spans: Spans, donor: int, faulty: Trial) -> int | None:
    """Bisect the stored rows that the windows cover, with the donor's values in place of some."""
    covered = sorted({index for span in spans.values() for index in span})

    def is_cured_by(replaced: list[int]) -> bool:
        changed = {at: part.copy() for at, part in batch.items()}
        for (at, row), span in spans.items():
            steps = changed[at].reshape(len(changed[at]), len(span), -1)
            offsets = [index - span.start for index in replaced if index in span]
            steps[row, offsets] = steps[donor, offsets]
        return faulty(changed) is False

    at = bisect.bisect(range(len(covered)), False, key=lambda last: is_cured_by(covered[: last + 1]))
    is_sure = at < len(covered) and is_cured_by([covered[at]]) and not is_cured_by([*covered[:at], *covered[at + 1 :]])
    return covered[at] if is_sure else None
