"""Finds the rows of a batch in the data that `fit` was given, by their contents, and so through any shuffling."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from firstfault._base import debug, isolation, source
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.rows import Trial, brings_back, describe_rows

_CHUNK = 1 << 22  # values compared at once
_FEWEST_VALUES = 4  # fewer, as in a label, identify no sample in an array that may be any
_LOADS, _SECONDS_TO_FIND = 12, 30


def name_samples(finding: Finding, tables: list[np.ndarray], rows: list[int], data: Any, trial: Trial) -> None:
    """Name the samples in these rows of a batch's arrays. `data` is the (x, y, sample_weight) that `fit` was given."""
    homes = [_in_given(tables, row, data) or _elsewhere(tables, rows, row, data, trial) for row in rows]
    # By index, so that `sample` is the same however a backend has shuffled the batch.
    order = sorted(range(len(rows)), key=lambda at: min(homes[at].values(), default=0) * all(homes))
    describe_rows(finding, [rows[at] for at in order], [homes[at] for at in order])


def _in_given(tables: list[np.ndarray], row: int, data: Any) -> dict[str, int]:
    """Find a row in the arrays given to `fit`. Of samples that are the same in every array, the first is named."""
    x, y = (data or (None, None))[:2]
    given = [_as_array(leaf) for leaf in keras.tree.flatten((x, y)) if leaf is not None]
    if not given or len(given) > len(tables) or any(whole is None for whole in given):
        return {}
    found: set[int] | None = None
    for whole, table in zip(given, tables, strict=False):
        matches = set(_matches(whole, table[row]))
        found = matches if found is None else found & matches
    return {"the data given to fit": min(found)} if found else {}


def _elsewhere(tables: list[np.ndarray], bad_rows: list[int], row: int, data: Any, trial: Trial) -> dict[str, int]:
    """Find the longer arrays of the dataset, or else the program's, that hold a row once and bring the fault back."""
    for candidates in (_held_by(data[0] if data else None), _program_arrays()):
        found: dict[str, int] = {}
        arrays = [(name, whole) for name, value in candidates if (whole := _as_array(value)) is not None]
        lengths = set()
        for name, whole in arrays:
            for table in tables:
                fits = len(whole) > len(table) and whole.shape[1:] == table.shape[1:]
                is_distinct = table[row].size >= _FEWEST_VALUES or "float" in table.dtype.name
                if fits and is_distinct and ("float" in whole.dtype.name) == ("float" in table.dtype.name):
                    matches = _matches(whole, table[row])
                    is_sure = table[row].size > 1 or all(_matches(whole, other) for other in table[:_FEWEST_VALUES])
                    if len(matches) == 1 and is_sure:
                        found[name] = matches[0]
                        lengths.add(len(whole))
        if len(set(found.values())) == 1:
            index, stored = next(iter(found.values())), [whole for _, whole in arrays if len(whole) in lengths]
            is_cause = brings_back(dict(enumerate(tables)), bad_rows, row, index, stored, trial)
            return found if is_cause or _loads_the_same(data[0] if data else None, tables, row, index) else {}
        if found:
            return found
    return {}


def _loads_the_same(dataset: Any, tables: list[np.ndarray], row: int, index: int) -> bool:
    """Return whether a PyDataset or a DataLoader gives this very row each time that it is loaded."""

    def is_row(parts: list[Any]) -> bool:
        return len(parts) >= min(2, len(tables)) and all(
            _matches(np.asarray(part)[None], table[row]) for part, table in zip(parts, tables, strict=False)
        )

    def has_row(batch: Any) -> bool:
        parts = [np.asarray(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None]
        return any(is_row([part[at] for part in parts]) for at in _matches(parts[0], tables[0][row]))

    def in_child() -> bool:
        if not isinstance(dataset, keras.utils.PyDataset):
            return all(is_row(keras.tree.flatten(_innermost(dataset)[index])) for _ in range(_LOADS))
        deadline = time.monotonic() + _SECONDS_TO_FIND
        for number in range(len(dataset)):
            if has_row(dataset[number]):
                return all(has_row(dataset[number]) for _ in range(_LOADS))
            if time.monotonic() > deadline:
                break
        return False

    try:
        can_load = isinstance(dataset, keras.utils.PyDataset) or hasattr(dataset, "dataset")
        return can_load and isolation.in_child(in_child)
    except isolation.ChildFailed:
        return False


def _matches(whole: Any, sample: np.ndarray) -> list[int]:
    wanted, found = sample.reshape(-1), []
    if not len(whole) or whole[0].size != wanted.size:
        return []
    for start in range(0, len(whole), length := max(1, _CHUNK // max(wanted.size, 1))):
        part = whole[start : start + length]
        values = part.astype(wanted.dtype, copy=False).reshape(len(part), -1)
        same = (values == wanted) | ((values != values) & (wanted != wanted))
        found += (start + np.flatnonzero(same.all(axis=1))).tolist()
    return found


def _as_array(value: Any) -> Any:
    if keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
        with debug.tolerate():  # it may have been donated, or stand for a value in a graph
            value = keras.ops.convert_to_numpy(value)
    elif type(value).__module__.startswith("pandas.") and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    return value if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufV" else None


def _held_by(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the innermost dataset."""
    inner = _innermost(dataset)
    return ((type(inner).__name__, value) for _, value in _parts(getattr(inner, "__dict__", {})))


def _innermost(dataset: Any) -> Any:
    """Unwrap a DataLoader or a Subset."""
    return _innermost(dataset.dataset) if hasattr(dataset, "dataset") else dataset


def _program_arrays() -> Iterator[tuple[str, Any]]:
    spaces = [space for frame in source.users_frames(sys._getframe()) for space in (frame.f_locals, frame.f_globals)]
    yield from {id(value): (name, value) for space in reversed(spaces) for name, value in _parts(space)}.values()


def _parts(space: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(space.items()):
        yield name, value
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) is tuple else ()
        yield from ((f"{name}[{key!r}]", part) for key, part in parts)
