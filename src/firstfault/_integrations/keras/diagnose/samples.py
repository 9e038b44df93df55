"""Finds the rows of a batch in the data that `fit` was given, by their contents, and so through any shuffling."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.search.records import Located
from firstfault._diagnosis.search.rows import Batch, Trial, matches
from firstfault._integrations.keras.backends.base import Backend
from firstfault._integrations.keras.diagnose import sources
from firstfault._integrations.keras.training import Training

_LOADS, _SECONDS_TO_FIND = 12, 30
_GIVEN = "the data given to fit"


def arrays_of(backend: Backend, batch: Any) -> list[np.ndarray]:
    """Return copies of a batch's tensors."""
    return [np.array(backend.on_host(leaf)) for leaf in keras.tree.flatten(batch) if leaf is not None]


def with_arrays(batch: Any, arrays: Batch) -> Any:
    """Return a batch of the same structure with these arrays in it."""
    given = iter(arrays.values())
    return keras.tree.pack_sequence_as(
        batch, [leaf if leaf is None else next(given) for leaf in keras.tree.flatten(batch)]
    )


def isolated(backend: Backend, trial: Trial) -> Trial:
    """Return a trial that runs in isolation, unless its caller already does."""

    def run(arrays: Batch) -> bool | None:
        if isolation.is_diagnosing():
            return trial(arrays)
        return isolation.run(lambda: iter([trial(arrays)]), fork=backend.can_fork()).result

    return run


def name_samples(
    finding: Finding, tables: list[np.ndarray], bad: list[int], training: Training, trial: Trial
) -> Finding:
    """Return the finding with the samples in a batch's bad rows."""
    if (data := training.data) is None:  # the program cuts its own batches
        rows.name_samples(finding, dict(enumerate(tables)), bad, trial)
        return finding
    homes = {row: _in_given(tables, row, data) or _elsewhere(tables, bad, row, data, trial) for row in bad}
    if all(homes.values()):  # so that `sample` is the same however a backend has shuffled the batch
        bad = sorted(bad, key=lambda row: min(homes[row].values()))
    rows.describe_rows(finding, bad, [homes[row] for row in bad])
    with debug.tolerate():  # the program's own code loads them
        if finding.sample is not None:
            keys = [next(iter(homes[row].values())) for row in bad]
            found = _stored(next(iter(homes[bad[0]])), keys, data, tables, bad[0])
            if found.source == _GIVEN and not training.is_data_for_training:  # which `--quarantine` does not filter
                found.source, found.dataset = "the validation data", None
            return found.blame_rows(finding, bad)
        return sources.name_rows(finding, training, dict(enumerate(tables)), bad, trial)
    return finding


def _stored(name: str, keys: list[int], data: Any, tables: list[np.ndarray], row: int) -> Located:
    """Describe samples that are held in arrays. Those of a dataset are shown as they came in the batch."""
    dataset, key = data[0] if data else None, keys[0]
    if name == _GIVEN:
        given = {part: held for part, held in zip(("x", "y", "sample_weight"), data, strict=True) if held is not None}
        sample = keras.tree.map_structure(functools.partial(_row_of, key), given)
        identity = next(filter(None, (rows.identity_of(held, key) for held in keras.tree.flatten(given))), None)
        return Located(keys, name, "rows", data[:2], sample, identity=identity)
    inner = _innermost(dataset)
    lengths = {len(whole) for _, value in _held_by(dataset) if (whole := _as_array(value)) is not None}
    if inner is not dataset and name == type(inner).__name__ and lengths == {len(inner)}:  # a row is a sample of it
        return Located(keys, name, "dataset", inner, tuple(table[row] for table in tables))
    return Located(keys, name, "rows", dataset, tuple(table[row] for table in tables))


def _row_of(key: int, held: Any) -> Any:
    return held.iloc[key] if hasattr(held, "iloc") else held[key]


def _in_given(tables: list[np.ndarray], row: int, data: Any) -> dict[str, int]:
    """Find a row in the arrays given to `fit`. Of samples that are the same in every array, the first is named."""
    x, y = (data or (None, None))[:2]
    given = [_as_array(leaf) for leaf in keras.tree.flatten((x, y)) if leaf is not None]
    pairs = [(whole, table) for whole, table in zip(given, tables, strict=False) if whole is not None]
    if not pairs or len(given) > len(tables):
        return {}
    found = set.intersection(*(set(matches(whole, table[row])) for whole, table in pairs))
    found = found if len(pairs) == len(given) or len(found) == 1 else set()  # text is not compared
    return {_GIVEN: min(found)} if found else {}


def _elsewhere(tables: list[np.ndarray], bad: list[int], row: int, data: Any, trial: Trial) -> dict[str, int]:
    """Find the longer arrays of the dataset, or else the program's, that hold a row once and bring the fault back."""
    dataset, batch = data[0] if data else None, dict(enumerate(tables))
    for candidates in (_held_by(dataset), _program_values()):
        arrays = [(name, whole) for name, value in candidates if (whole := _as_array(value)) is not None]
        homes = [(home, len(whole)) for name, whole in arrays if (home := rows.homes_of(batch, row, {name: whole}))]
        found, lengths = {name: at for home, _ in homes for name, at in home.items()}, {size for _, size in homes}
        if len(set(found.values())) == 1:
            index, stored = next(iter(found.values())), [whole for _, whole in arrays if len(whole) in lengths]
            is_cause = rows.brings_back(batch, bad, row, index, stored, trial)
            return found if is_cause or _loads_the_same(dataset, tables, row, index) else {}
        if found:
            return found
    return {}


def _loads_the_same(dataset: Any, tables: list[np.ndarray], row: int, index: int) -> bool:
    """Return whether a PyDataset or a DataLoader gives this very row each time that it is loaded."""

    def is_row(parts: list[Any]) -> bool:
        return len(parts) >= min(2, len(tables)) and all(
            matches(np.asarray(part)[None], table[row]) for part, table in zip(parts, tables, strict=False)
        )

    def has_row(batch: Any) -> bool:
        parts = [np.asarray(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None]
        return any(is_row([part[at] for part in parts]) for at in matches(parts[0], tables[0][row]))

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


def _as_array(value: Any) -> Any:
    if keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
        with debug.tolerate():  # it may have been donated, or stand for a value in a graph
            value = keras.ops.convert_to_numpy(value)
    elif type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    return value if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufV" else None


def _held_by(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the innermost dataset."""
    inner = _innermost(dataset)
    return ((type(inner).__name__, value) for _, value in rows.named_values(getattr(inner, "__dict__", {})))


def _innermost(dataset: Any) -> Any:
    """Unwrap a DataLoader or a Subset."""
    return _innermost(dataset.dataset) if hasattr(dataset, "dataset") else dataset


def _program_values() -> Iterator[tuple[str, Any]]:
    """Yield each of the program's values once, under its innermost name."""
    named = (pair for space in reversed(rows.program_spaces()) for pair in rows.named_values(space))
    yield from {id(value): (name, value) for name, value in named}.values()
