"""Tells whether rows of a batch are stored rows: as they are, cast, cut, padded, or scaled column by column."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from firstfault._diagnosis.tables.readers import Reader, Rows

FEWEST_VALUES = 4  # fewer integers, as in a label, identify no sample
_MOST_PROBES, _MOST_COLUMNS = 12, 128
_LEAST_ORDER = 26  # bits by which the order of values must agree
_MOST_ALIGNED, _REFITS = 1 << 23, 4  # values; rounds


def equal(one: Any, other: Any) -> Any:
    """Compare element by element, with NaN equal to NaN."""
    return (one == other) | ((one != one) & (other != other))


def is_distinctive(row: np.ndarray) -> bool:
    """Return whether another sample is unlikely to have these values by chance."""
    finite = row[np.isfinite(row)].astype(np.float64)
    return row.size >= FEWEST_VALUES or bool((finite * 64 % 1).any())


def _cast(stored: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give both the batch's type, unless that would cut off a fraction."""
    if row.dtype.kind != "f" and stored.dtype.kind == "f":
        return stored, row.astype(stored.dtype)
    return stored.astype(row.dtype, copy=False), row


def _bytes(row: np.ndarray) -> bytes:
    return (np.where(row != row, np.nan, row).astype(row.dtype) if row.dtype.kind == "f" else row).tobytes()


def runs(longer: np.ndarray, shorter: np.ndarray, stride: int = 1) -> Iterator[int]:
    """Yield each multiple of `stride` at which one vector has all of another."""
    longer, shorter = _cast(longer, shorter)
    text, wanted, start = _bytes(longer), _bytes(shorter), -1
    while (start := text.find(wanted, start + 1)) >= 0:
        if start % (longer.itemsize * stride) == 0:
            yield start // longer.itemsize


def _has_run(longer: np.ndarray, shorter: np.ndarray) -> bool:
    return next(runs(longer, shorter), None) is not None


def holds(stored: np.ndarray, row: np.ndarray, has_names: bool) -> bool:
    """Return whether a row of the batch is a stored row, some of its columns, or all of it and more."""
    stored, row = _cast(stored, row)
    if stored.size < row.size:  # it was padded, or joined with another
        return stored.size > 1 and np.isfinite(stored).all() == np.isfinite(row).all() and _has_run(row, stored)
    if _has_run(stored, row):
        return True
    # Other columns, or the same in another order. Without names, only values that are all different show that.
    is_varied = row.dtype.kind == "f" and len(np.unique(row[row % 1 != 0])) >= min(row.size, 2 * FEWEST_VALUES)
    return (has_names or is_varied) and bool((np.isin(row, stored) | ((row != row) & np.isnan(stored).any())).all())


def find(reader: Reader, row: np.ndarray, deadline: float) -> list[int]:
    """Return the indices of the stored rows that hold this row of the batch. It gives up on too many."""
    found: list[int] = []
    for start, chunk in reader.chunks():
        for at in _candidates(chunk, row):
            if holds(chunk[at], row, reader.columns is not None):
                found.append(start + int(at))
            if len(found) > _MOST_COLUMNS:
                return found
        if time.monotonic() > deadline:
            return []
    return found


def _candidates(chunk: Rows, row: np.ndarray) -> Any:
    if isinstance(chunk, list):  # padding goes at one end
        ends = {row[0].item(), row[-1].item()}
        filled = (at for at, stored in enumerate(chunk) if stored.size)
        return [at for at in filled if not ends.isdisjoint(_cast(chunk[at][[0, -1]], row)[0].tolist())]
    chunk, row = _cast(chunk, row)
    if not chunk.size or 1 == chunk.shape[1] < row.size:
        return []
    if chunk.shape[1] < row.size:
        return np.flatnonzero((np.isin(chunk, row) | (chunk != chunk)).all(axis=1))
    values, counts = np.unique(row, return_counts=True)
    kept = np.arange(len(chunk))
    for value in values[np.argsort(counts, kind="stable")][:_MOST_PROBES]:
        has = (chunk == value if value == value else chunk != chunk).any(axis=1)
        chunk, kept = chunk[has], kept[has]
    if chunk.shape[1] == row.size and (is_same := equal(chunk, row).all(axis=1)).any():
        return kept[is_same]
    return kept[: 64 * _MOST_COLUMNS]


def evidence(part: np.ndarray) -> float:
    """Return the bits by which these rows of a batch would differ from rows that were picked at random."""
    _, which, counts = np.unique([_bytes(row) for row in part], return_inverse=True, return_counts=True)
    return float(-np.log2(counts[which] / len(part)).sum())


def is_scaled(stored: Rows, part: np.ndarray) -> bool:
    """Return whether each column of the batch rises or falls with a stored one, or else each row does.

    That is so after standardising, a logarithm or a clip, and not after noise or a mix with another sample.
    """
    if isinstance(stored, list):
        return False
    stored, part = stored.astype(np.float64), part.astype(np.float64)
    bad = np.flatnonzero(~np.isfinite(part).all(axis=0))[:_MOST_COLUMNS]
    columns = np.union1d(bad, np.arange(0, part.shape[1], math.ceil(part.shape[1] / _MOST_COLUMNS)))
    is_same_width, total = stored.shape[1] == part.shape[1], 0.0
    for column in columns:
        others = range(stored.shape[1] if stored.shape[1] <= _MOST_COLUMNS else 0)
        tried = (_ordered(stored[:, at], part[:, column]) for at in (*[column] * is_same_width, *others))
        if (count := next((count for count in tried if count is not None), None)) is None:
            total = 0
            break
        total += count
    if total < _LEAST_ORDER and is_same_width and part.shape[1] > 2:
        counts = list(itertools.takewhile(lambda count: count is not None, map(_ordered, stored, part)))
        if len(counts) < len(part):
            return False
        # Rows that all rise and fall alike, as columns in different units do, say nothing.
        differ = len({tuple(np.argsort(row)[:_MOST_COLUMNS]) for row in part}) > len(part) / 2
        return differ and sum(filter(None, counts)) >= _LEAST_ORDER
    return total >= _LEAST_ORDER


def _ordered(stored: np.ndarray, values: np.ndarray) -> float | None:
    """Return the bits by which values agree in order with the stored ones, or None if they are no function of them."""
    is_finite = np.isfinite(values) & np.isfinite(stored)
    lost, kept = stored[~np.isfinite(values) & np.isfinite(stored)], stored[is_finite]
    if not kept.size:
        return 0 if np.unique(lost).size < 2 and not np.isfinite(values).any() else None
    if ((lost >= kept.min()) & (lost <= kept.max())).any():
        return None
    order = np.argsort(kept, kind="stable")
    steps, moves = np.diff(values[is_finite][order]), np.diff(kept[order])
    if steps[moves == 0].any() or ((steps > 0).any() and (steps < 0).any()):
        return None
    is_sorted = (np.diff(kept) >= 0).all() or (np.diff(kept) <= 0).all()  # any run of a clock agrees with any other
    ties = np.unique(values[is_finite], return_counts=True)[1].tolist()
    return 0 if is_sorted else (math.lgamma(kept.size + 1) - sum(math.lgamma(tie + 1) for tie in ties)) / math.log(2)


def nearest(reader: Reader, part: np.ndarray) -> Iterator[np.ndarray]:
    """Yield guesses at the index of each row of a batch whose columns have been scaled. `is_scaled` tests them."""
    columns = slice(None, None, math.ceil(part.shape[1] / _MOST_COLUMNS))
    if reader.width != part.shape[1] or not reader.width > 1 or reader.length * part[0, columns].size > _MOST_ALIGNED:
        return
    chunks = [chunk[:, columns] for _, chunk in reader.chunks() if not isinstance(chunk, list)]
    if sum(map(len, chunks)) != reader.length or len({chunk.shape[1] for chunk in chunks}) > 1:
        return
    stored, given = _masked(np.concatenate(chunks)), _masked(part[:, columns])
    centre, spread = stored.mean(0), stored.std(0).filled(1)
    spread[spread == 0] = 1
    standard, low = (stored - centre) / spread, stored.min(0)
    table, has_value = standard.filled(0), ~np.ma.getmaskarray(given)
    squares = table**2 @ has_value.T
    # A stored NaN stays one, so it must be where the batch has one.
    misplaced = np.ma.getmaskarray(stored).astype(np.float64) @ has_value.T
    by_range = (given * (stored.max(0) - low) + low - centre) / spread
    as_whole = ((given - given.mean()) / given.std() * stored.std() + stored.mean() - centre) / spread
    for guess in (given, by_range, (given - given.mean(0)) / given.std(0), as_whole):
        for _ in range(_REFITS):
            indices = (squares - 2 * table @ guess.filled(0).T + misplaced).argmin(axis=0)
            yield indices
            target, moved = standard[indices], given - given.mean(0)
            guess = target.mean(0) + moved * (moved * target).sum(0) / (moved * moved).sum(0)


def _masked(values: np.ndarray) -> Any:
    return np.ma.masked_invalid(values.astype(np.float64))
