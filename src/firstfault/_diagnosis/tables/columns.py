"""Explains a bad input by its column: which one it is, whether all of it is bad, and which line of pandas made it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.tables import preparation, readers
from firstfault._diagnosis.tables.bindings import Binding
from firstfault._diagnosis.tables.column_trace import ColumnOrigin
from firstfault._diagnosis.tables.locating import Locator
from firstfault._diagnosis.tables.matching import equal, find
from firstfault._diagnosis.tables.readers import Reader

ALREADY_BAD = ("FF0501", "FF0502")
_FROM_ENVIRONMENT = "FF0505"
_COMPARED, _FEWEST_ROWS, _MOST_NAMED, _MOST_TRACED, _MOST_COLUMNS, _LARGEST = 16, 8, 4, 2, 4096, 1 << 28
_origins: dict[tuple[Any, ...], ColumnOrigin | None] = {}  # so that a run that skips steps prepares its data once more


@dataclass
class _Source:
    """Some data of the program's that holds the batch, with the columns of it that are bad in the batch's bad row."""

    binding: Binding
    reader: Reader
    row: int | None
    positions: list[int]
    counts: list[int]  # of bad rows in each

    @property
    def names(self) -> list[Any]:
        """The names of the columns, or else their positions."""
        is_named = self.reader.columns is not None and self.reader.value.ndim == 2
        return [(self.reader.columns or [])[at] if is_named else at for at in self.positions]

    def origin(self) -> ColumnOrigin | None:
        """Return the statement that made the first of the columns bad."""
        root, name = self.binding.root, self.names[0]
        key = root.frame.f_code, self.binding.name, id(self.reader.value), name, self.counts[0]
        if key not in _origins or ((known := _origins[key]) is not None and not known.is_only):
            _origins[key] = preparation.origin_of(self.binding, name, self.row)
        return _origins[key]


def explain(finding: Finding, inputs: Iterable[Any]) -> Finding:
    """Return the finding of a bad input with what its column shows. `inputs` are the arrays that the step was given."""
    if finding.sample is not None and (seen := finding.message).key == "rules.bad_tensor":
        finding = dataclasses.replace(finding).reword(Message("tables.bad_row", seen=seen, **seen.parameters))
    if finding.phase != "input" or finding.code == _FROM_ENVIRONMENT or (batch := _bad_input(finding, inputs)) is None:
        return finding
    are_bad = ~np.isfinite(batch)
    is_own_row = finding.sample is not None and finding.sample < len(batch) and are_bad[finding.sample].any()
    row = finding.sample if is_own_row and finding.sample is not None else int(are_bad.any(axis=1).argmax())
    positions = np.flatnonzero(are_bad[row]).tolist()
    is_full = are_bad.all(axis=0).any()
    if not is_full and ("pandas" not in sys.modules or finding.code not in ALREADY_BAD):
        return finding
    positions = np.flatnonzero(are_bad.all(axis=0)).tolist() if is_full else positions
    with np.errstate(all="ignore"):
        sources = _sources_of(batch, row, positions)
    source = sources[0] if sources else None
    is_whole = min(source.counts) == source.reader.length if source else is_full and len(batch) >= _FEWEST_ROWS
    is_whole &= finding.sample is None
    may_trace = "pandas" in sys.modules and finding.code in ALREADY_BAD
    origin = next(filter(None, (it.origin() for it in sources[: _MOST_TRACED * may_trace])), None)
    names = source.names if source else positions
    if origin is not None and origin.column is not None and not (source and source.reader.columns) and len(names) == 1:
        names = [origin.column]
    elif not is_whole and origin is None and not (source and source.reader.columns):
        return finding
    what = Message(
        "tables.columns",
        names=[repr(name) for name in names[:_MOST_NAMED]],
        count=len(names),
        more=len(names[_MOST_NAMED:]) or None,
        table=source and source.binding.name,
        value="NaN" if np.isnan(batch[row, positions[0]]) else "Inf",
        rows=source and not is_whole and f"{source.counts[0]:,} of {source.reader.length:,}",
    )
    return _reworded(finding, what, origin, is_whole)


def _reworded(seen: Finding, what: Message, origin: ColumnOrigin | None, is_whole: bool) -> Finding:
    finding = dataclasses.replace(seen, notes=[*seen.notes])
    is_made = origin is not None and origin.kind != "given"
    if finding.code in ALREADY_BAD and (is_whole or is_made):
        why = Message(f"tables.{origin.kind}") if origin is not None and is_made else None
        finding.reword(
            Message(
                "tables.whole_column" if is_whole else "tables.made_by_pandas", what=what, why=why, seen=seen.message
            )
        )
    else:
        finding.notes.append(str(what))
    if origin is not None and is_made:
        finding.notes.append(f"the training meets it at {Place(seen.stack)}")
        finding.location, finding.stack, finding.op = origin.stack[0], origin.stack, origin.op
        column = "the result" if origin.column is None else f"column {origin.column!r}"
        finding.label = f"{column} first holds {'NaN' if finding.kind == 'nan' else 'a value that is not finite'} here"
        finding.path = [origin.op or "pandas", *seen.path]
    elif origin is not None:
        finding.notes.append(f"the column first holds it at {Place(origin.stack)}")
    return finding


def _bad_input(finding: Finding, inputs: Iterable[Any]) -> np.ndarray | None:
    """Return the rows of the input that the finding is about. Another may hold NaN that the program masks."""
    arrays = [readers.on_host(given) for given in inputs if "float" in str(given.dtype) and len(given.shape)]
    bad = [array for array in arrays if not np.isfinite(array).all()]
    shapes = [tuple(operand["shape"] or ())[1:] for operand in finding.operands[:1]]
    bad = [array for array in bad if array.shape[1:] in shapes] or bad
    is_table = bool(bad) and len({array.shape[1:] for array in bad}) == 1 and bad[0].ndim <= 3
    if not is_table or bad[0][0].size > _MOST_COLUMNS:
        return None
    # In a batch of windows, each step of each window is a row of the table.
    return bad[0].reshape(-1, bad[0].shape[-1]) if bad[0].ndim == 3 else readers.flat(bad[0])


def _sources_of(batch: np.ndarray, row: int, positions: list[int]) -> list[_Source]:
    """Return the data that has these bad values, the most lasting first, and of that the pandas tables."""
    others = [at for at in range(min(len(batch), _COMPARED + 1)) if at != row]
    part = batch[[row, *others[: min(_COMPARED, max(len(batch) - 2, 0))]]]
    locator = Locator({0: part}, [0])
    matches = locator.search()[0]
    sources = []
    for binding, reader in locator.sources:
        indices = [match.index for match in matches if match.data is binding.data]
        if reader.length * reader.width <= _LARGEST and not isinstance(reader, readers.ListReader):
            counts = sum((~np.isfinite(chunk)).sum(axis=0) for _, chunk in reader.chunks())
            if own := _columns_in(reader, np.asarray(counts), part, positions, indices, locator.deadline):
                index = indices[0] if len(indices) == 1 else None
                sources.append(_Source(binding, reader, index, own, np.asarray(counts)[own].tolist()))
    return sorted(
        sources,
        key=lambda it: (it.binding.loops, it.reader.columns is None, not it.binding.is_in_use, -it.reader.length),
    )


def _columns_in(
    reader: Reader, counts: np.ndarray, part: np.ndarray, positions: list[int], indices: list[int], deadline: float
) -> list[int]:
    """Return the stored columns that are these columns of the batch, or none if that cannot be told."""
    is_bad = ~np.isfinite(reader.rows(np.array(indices[:1]))[0]) if indices else counts > 0
    own = np.flatnonzero(is_bad).tolist()
    if len(own) > len(positions) and reader.width == part.shape[1] and set(own) >= set(positions):
        return positions
    if len(own) > len(positions) and all(found := [find(reader, row, deadline)[:1] for row in part]):
        stored = reader.rows(np.array(found)[:, 0]).astype(part.dtype)
        own = [at for at in own if any(equal(stored[:, at], part[:, column]).all() for column in positions)]
    return own if len(own) <= len(positions) else []
