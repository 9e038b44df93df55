"""Finds out by experiment what in a batch of arrays makes a step raise: its size, a few of its rows, or all of it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.search.rows import Batch, Trial

_IN_GRAPH = "Graph execution error"
_NOISE = re.compile(r"\{\{[^}]*\}\} *(= )?| *\[Op:\w+\]( name:.*)?|\x1b\[\d+m")


@dataclass
class Cause:
    """Says what the experiments showed. With no `rows` and no `sizes`, the batch as a whole is the cause."""

    rows: list[int] = field(default_factory=list)
    sizes: tuple[int, int] | None = None  # this batch's and the usual one, if that is the cause
    are_many: bool = False  # some of its rows pass, and too many fail


def find_cause(batch: Batch, usual: Batch | None, raises: Trial) -> Cause | None:
    """Return what makes the step raise, or None if nothing in the batch does. `usual` is a batch that has passed."""
    if not raises(batch):
        return None
    count, usual_count = _rows_in(batch), _rows_in(usual or {})
    is_odd = bool(count and usual_count) and count != usual_count
    if is_odd and raises(_resized(batch, usual_count)) is False and raises(_resized(usual or {}, count)):
        return Cause(sizes=(count, usual_count))
    passes = []

    def trial(changed: Batch) -> bool | None:
        passes.append((outcome := raises(changed)) is False)
        return outcome

    rows = _bad_rows(batch, usual, trial) if count else []
    has_good_rows = any(passes)
    if not (has_good_rows or (usual is not None and raises(usual) is False)) or not raises(batch):
        return None
    return Cause(rows, are_many=has_good_rows and not rows)


def worded(finding: Finding, cause: Cause, error: BaseException, framework: str) -> Finding:
    """Reword what `explaining.raised` returned, if the cause is no sample."""
    if cause.sizes is not None:
        finding = explaining.of_batch_size(finding, error, *cause.sizes, is_norm=False)
        return finding.reword(finding.message.worded_for(framework))
    return finding if cause.rows else explaining.of_whole_batch(finding, are_many=cause.are_many)


def plain_error(uncaught: BaseException, again: BaseException) -> Exception:
    """Return an exception with the type's name of the first, and the second's message without TensorFlow's markup."""
    text = _NOISE.sub("", str(getattr(again, "message", None) or again))
    if text.startswith(_IN_GRAPH):  # the lines that made the operation come first
        paragraphs = text.split("\n\n")[1:]
        text = next((part for part in paragraphs if not part.startswith(("Detected at", "  File", "<"))), text)
    kind: type[Exception] = type(type(uncaught).__name__, (Exception,), {})
    return kind(text)


def is_alike(name: str, again: BaseException) -> bool:
    """Return whether an exception is of the type with this name. TensorFlow has another for a shape that it traces."""
    return len(names := {name, type(again).__name__}) == 1 or names == {"ValueError", "InvalidArgumentError"}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that memory ran out. Whether it comes again says nothing about the batch."""
    is_named = type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError")
    is_worded = re.search(r"RESOURCE_EXHAUSTED|out of memory|can't allocate memory", str(error)) is not None
    return isinstance(error, MemoryError) or is_named or is_worded


def without_padding(batch: Batch) -> Batch:
    """Cut off the columns of zeros at the end of each array, as if the batch had been padded to its longest row."""
    widths: dict[int, int] = {}
    padded = {key: table for key, table in batch.items() if table.ndim > 1 and table.dtype.kind in "biuf"}
    for table in padded.values():
        used = np.flatnonzero((table != 0).any(axis=(0, *range(2, table.ndim))))
        if len(used) and table.shape[1] > 1:  # ids and their mask stay as long as each other
            width = int(table.shape[1])
            widths[width] = min(widths.get(width, width), int(used[-1]) + 1)
    return batch | {key: table[:, : widths.get(table.shape[1])] for key, table in padded.items()}


def _bad_rows(batch: Batch, usual: Batch | None, raises: Trial) -> list[int]:
    count, pool = _rows_in(batch), batch
    if usual is not None and _rows_in(usual) and _row_shapes(usual) == _row_shapes(batch):
        pool = {key: np.concatenate([table, usual[key][:1]]) for key, table in batch.items()}
    elif usual is not None and _row_shapes(without_padding(batch)) == _row_shapes(batch):
        # The rows are of an unusual length. One of them may have made all the others that long.
        def cut(rows: list[int]) -> bool | None:
            return raises(without_padding(_taken(batch, rows)))

        if rows := _native.find_bad_samples(count, 0, [], cut, fails_alone=True):
            return rows

    def with_rows(rows: list[int]) -> bool | None:
        return raises(_taken(pool, rows))

    return _native.find_bad_samples(count, _rows_in(pool) - count, [], with_rows, fails_alone=True)


def _rows_in(batch: Batch) -> int:
    """Return the number of rows that all its arrays have, or 0."""
    lengths = {len(table) if table.ndim else 0 for table in batch.values()}
    return lengths.pop() if len(lengths) == 1 else 0


def _row_shapes(batch: Batch) -> dict[object, object]:
    return {key: (table.shape[1:], table.dtype) for key, table in batch.items()}


def _taken(batch: Batch, rows: list[int]) -> Batch:
    return {key: table[rows] for key, table in batch.items()}


def _resized(batch: Batch, count: int) -> Batch:
    return _taken(batch, [row % _rows_in(batch) for row in range(count)])
