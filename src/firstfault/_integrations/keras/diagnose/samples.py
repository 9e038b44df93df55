"""Finds the rows of a batch in the data that `fit` was given, by their contents, and so through any shuffling."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from firstfault._base import isolation, source
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.rows import Trial, brings_back
from firstfault._integrations.keras.backends.base import Backend

_CHUNK = 1 << 22  # values compared at once
_FEWEST_VALUES = 4  # fewer, as in a label, identify no record in an array that may be any
_LOADS, _SECONDS_TO_FIND = 12, 30


def accuse(
    finding: Finding, backend: Backend, batch: Any, rows: list[int], data: Any, faulty: Trial | None = None
) -> None:
    """`data` is (x, y, sample_weight). `faulty` takes the batch's arrays by position, without those that are None."""
    tables = [np.array(backend.on_host(each)) for each in keras.tree.flatten(batch) if each is not None]
    many = len(rows) > 1
    where = f"row{'s' * many} {', '.join(map(str, rows))} of the batch"
    homes = [_in_given(tables, row, data) or _elsewhere(tables, rows, row, data, faulty) for row in rows]
    # A shuffled copy beside the original gives two answers, and nothing tells which is the dataset.
    if all(len(set(each.values())) == 1 for each in homes):
        indices, name = zip(
            *sorted((index, name) for each in homes for name, index in list(each.items())[:1]), strict=True
        )
        finding.sample, where = indices[0], f"{', '.join(map(str, indices))} of {name[0]}, which is {where}"
    elif not many and homes[0]:
        where += f" ({', '.join(f'{index} of {name}' for name, index in list(homes[0].items())[:4])})"
    finding.sample_test = f"{where}; the same batch without {'them' if many else 'it'} is healthy"


def _in_given(tables: list[np.ndarray], row: int, data: Any) -> dict[str, int]:
    """Records that are the same in every array are guilty alike, and the first stands for them."""
    x, y = (data or (None, None))[:2]
    given = [_as_array(each) for each in keras.tree.flatten((x, y)) if each is not None]
    if not given or len(given) > len(tables) or any(each is None for each in given):
        return {}
    found: set[int] | None = None
    for whole, table in zip(given, tables, strict=False):
        matches = set(_matches(whole, table[row]))
        found = matches if found is None else found & matches
    return {"the data given to fit": min(found)} if found else {}


def _elsewhere(
    tables: list[np.ndarray], guilty: list[int], row: int, data: Any, faulty: Trial | None
) -> dict[str, int]:
    """The longer arrays of the dataset, or else of the program, that hold this row once and bring the fault back."""
    for candidates in (_held_by(data[0] if data else None), _program_arrays()):
        found: dict[str, int] = {}
        arrays = [(name, whole) for name, value in candidates if (whole := _as_array(value)) is not None]
        lengths = set()
        for name, whole in arrays:
            for table in tables:
                fits = len(whole) > len(table) and whole.shape[1:] == table.shape[1:]
                telling = table[row].size >= _FEWEST_VALUES or "float" in table.dtype.name
                if fits and telling and ("float" in whole.dtype.name) == ("float" in table.dtype.name):
                    matches = _matches(whole, table[row])
                    is_sure = table[row].size > 1 or all(_matches(whole, each) for each in table[:_FEWEST_VALUES])
                    if len(matches) == 1 and is_sure:
                        found[name] = matches[0]
                        lengths.add(len(whole))
        if len(set(found.values())) == 1:
            index, stored = next(iter(found.values())), [whole for _, whole in arrays if len(whole) in lengths]
            is_guilty = brings_back(dict(enumerate(tables)), guilty, row, index, stored, faulty)
            return found if is_guilty or _loads_the_same(data[0] if data else None, tables, row, index) else {}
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
        parts = [np.asarray(each) for each in keras.tree.flatten(batch) if each is not None]
        return any(is_row([part[at] for part in parts]) for at in _matches(parts[0], tables[0][row]))

    def in_child() -> bool:
        if not isinstance(dataset, keras.utils.PyDataset):
            inner = dataset
            while hasattr(inner, "dataset"):
                inner = inner.dataset
            return all(is_row(keras.tree.flatten(inner[index])) for _ in range(_LOADS))
        deadline = time.monotonic() + _SECONDS_TO_FIND
        for number in range(len(dataset)):
            if has_row(dataset[number]):
                return all(has_row(dataset[number]) for _ in range(_LOADS))
            if time.monotonic() > deadline:
                break
        return False

    try:
        return (isinstance(dataset, keras.utils.PyDataset) or hasattr(dataset, "dataset")) and isolation.in_child(
            in_child
        )
    except isolation.ChildFailed:
        return False


def _matches(whole: Any, record: np.ndarray) -> list[int]:
    wanted, found = record.reshape(-1), []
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
        try:
            value = keras.ops.convert_to_numpy(value)
        except Exception:  # it has been donated, or it stands for a value in a graph
            return None
    elif type(value).__module__.startswith("pandas.") and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    return value if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufV" else None


def _held_by(dataset: Any) -> Iterator[tuple[str, Any]]:
    """A DataLoader has a dataset, and a Subset has another."""
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    for _, value in _parts(getattr(dataset, "__dict__", {})):
        yield type(dataset).__name__, value


def _program_arrays() -> Iterator[tuple[str, Any]]:
    spaces = [space for frame in source.users_frames(sys._getframe()) for space in (frame.f_locals, frame.f_globals)]
    yield from {id(each): (name, each) for space in reversed(spaces) for name, each in _parts(space)}.values()


def _parts(space: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(space.items()):
        yield name, value
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) is tuple else ()
        yield from ((f"{name}[{key!r}]", part) for key, part in parts)
