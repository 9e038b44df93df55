"""Finds the rows of a batch that cause a fault, and then the same rows in the program's own arrays."""

from __future__ import annotations

import collections
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Finding

_LARGEST_DATASET = 1 << 30  # bytes
_FEWEST_INTEGERS = 4  # fewer, as in a label, identify no sample
_MOST_REBUILDS = 4
_CHUNK = 1 << 22  # values compared at once
Batch = dict[Any, np.ndarray]
# Replays the step with these arrays as its batch. True if the fault comes, None if something else does.
Trial = Callable[[Batch], bool | None]


def batch_in(arguments: Mapping[Any, Any]) -> Batch:
    """Return the arguments that have the commonest number of rows. Unsigned pairs are random keys."""
    tables = {at: np.asarray(array) for at, array in arguments.items() if _has_rows(array)}
    lengths = collections.Counter(map(len, tables.values())).most_common(1)
    return {at: table for at, table in tables.items() if len(table) == lengths[0][0]}


def _has_rows(array: Any) -> bool:
    is_random_key = str(array.dtype).startswith("key<") or (array.shape, array.dtype) == ((2,), np.uint32)
    return bool(array.ndim) and len(array) > 1 and not is_random_key


def bad_rows(batch: Batch, faulty: Trial) -> list[int]:
    """Return the rows without which the batch is healthy. Those that hold NaN or Inf are tried first."""
    if not batch:
        return []
    count = len(next(iter(batch.values())))
    floats = [table.reshape(count, -1) for table in batch.values() if _is_float(table.dtype)]
    hints = sorted({int(row) for table in floats for row in np.flatnonzero(~np.isfinite(table).all(axis=1))})
    return _native.find_bad_samples(count, 0, hints, lambda rows: faulty({at: batch[at][rows] for at in batch}))


def name_samples(
    finding: Finding, batch: Batch, rows: list[int], is_array: Callable[[Any], bool], faulty: Trial
) -> None:
    """Look for the bad rows in the program's own arrays. `is_array` knows the framework's that NumPy can read."""
    arrays = dict(_program_arrays(is_array))
    homes = [homes_of(batch, row, arrays) for row in rows]

    def is_confirmed(row: int, home: dict[str, int]) -> bool:
        name, index = next(iter(home.items()))
        stored = [array for array in arrays.values() if len(array) == len(arrays[name])]
        return brings_back(batch, rows, row, index, stored, faulty)

    describe_rows(finding, rows, homes, not _are_unique(homes) or all(map(is_confirmed, rows, homes)))


def describe_rows(finding: Finding, rows: list[int], homes: list[dict[str, int]], is_confirmed: bool = True) -> None:
    """Set the finding's `sample` and `sample_test`. `homes` give each row's index in the arrays that hold it."""
    many = len(rows) > 1
    where = f"row{'s' * many} {', '.join(map(str, rows))} of the batch"
    if _are_unique(homes) and is_confirmed:
        indices, name = [next(iter(home.values())) for home in homes], next(iter(homes[0]))
        finding.sample, where = indices[0], f"{', '.join(map(str, indices))} of {name}, which is {where}"
    elif not many and len(set(homes[0].values())) > 1:
        where += f" ({', '.join(f'{index} of {name}' for name, index in list(homes[0].items())[:4])})"
    finding.sample_test = f"{where}; the same batch without {'them' if many else 'it'} is healthy"


def _are_unique(homes: list[dict[str, int]]) -> bool:
    """Return whether each row has one index. A shuffled copy gives a second, and nothing tells which is the dataset."""
    return all(len(set(home.values())) == 1 for home in homes)


def brings_back(
    batch: Batch, bad: list[int], row: int, index: int, stored: list[np.ndarray], faulty: Trial | None
) -> bool:
    """Return whether the sample at `index` of the stored arrays gives the fault that this row of the batch gave.

    The row may match the sample in its label alone, while a transform or a partner that was mixed in spoiled the rest.
    """
    choices, is_exact = {}, True
    for at, table in batch.items():
        samples = [whole[index] for whole in stored if whole[index].size == table[row].size]
        with np.errstate(all="ignore"):
            alike = [sample.astype(table.dtype).reshape(table.shape[1:]) for sample in samples]
        exact = [sample for sample in alike if _equal(sample, table[row]).all()]
        choices[at], is_exact = exact[:1] or alike or [None], is_exact and bool(exact)
    if is_exact or faulty is None:
        return is_exact
    count = len(next(iter(batch.values())))
    donor = next(at for at in range(count) if at not in bad)
    order = [donor if at in bad else at for at in range(count)]
    for parts in itertools.islice(itertools.product(*choices.values()), _MOST_REBUILDS):
        rebuilt = {at: table[order] for at, table in batch.items()}
        for table, part in zip(rebuilt.values(), parts, strict=True):
            table[row] = table[row] if part is None else part
        if faulty(rebuilt):
            return True
    return False


def homes_of(batch: Batch, row: int, arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """Return this row's index in each of the program's longer arrays that holds it exactly once."""
    found = {}
    for (name, whole), table in itertools.product(arrays.items(), batch.values()):
        fits = whole.shape[1:] == table.shape[1:] and len(whole) > len(table)
        is_float, sample = _is_float(table.dtype), table[row]
        if not fits or is_float != _is_float(whole.dtype) or (not is_float and sample.size < _FEWEST_INTEGERS):
            continue
        with np.errstate(all="ignore"):
            indices = matches(whole, sample)
            # One number proves little, unless the rest of the batch is in that array too.
            is_sure = sample.size > 1 or np.isin(table[table == table], whole.astype(table.dtype, copy=False)).all()
        if len(indices) == 1 and is_sure:
            found[name] = indices[0]
    return found


def matches(whole: Any, sample: np.ndarray) -> list[int]:
    """Return the indices of the rows that equal the sample, NaN included. It compares a chunk at a time."""
    wanted, found = sample.reshape(-1), []
    if not len(whole) or whole[0].size != wanted.size:
        return []
    for start in range(0, len(whole), length := max(1, _CHUNK // max(wanted.size, 1))):
        part = whole[start : start + length]
        same = _equal(part.astype(wanted.dtype, copy=False).reshape(len(part), -1), wanted)
        found += (start + np.flatnonzero(same.all(axis=1))).tolist()
    return found


def program_spaces() -> list[Mapping[str, Any]]:
    """Return the namespaces of the program's frames, innermost first, and then that of its main module."""
    spaces = [space for frame in source.program_frames() for space in (frame.f_locals, frame.f_globals)]
    return [*spaces, getattr(sys.modules.get("__main__"), "__dict__", {})]


def named_values(space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values of a namespace with their names, and the items of its dicts and tuples."""
    for name, value in list(space.items()):
        yield name, value
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) is tuple else ()
        yield from ((f"{name}[{key!r}]", part) for key, part in parts)


def _program_arrays(is_array: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, array in itertools.chain.from_iterable(map(named_values, program_spaces())):
        if not (type(array) is np.ndarray or is_array(array)) or id(array) in seen or not array.ndim:
            continue
        seen.add(id(array))
        dtype = getattr(array.dtype, "as_numpy_dtype", array.dtype)
        dtype = np.dtype(dtype) if isinstance(dtype, type) else dtype
        is_plain = getattr(dtype, "kind", "") in ("f", "i", "u")
        if is_plain and math.prod(array.shape) * dtype.itemsize <= _LARGEST_DATASET:
            yield name, np.asarray(array)


def _equal(one: Any, other: Any) -> Any:
    return (one == other) | ((one != one) & (other != other))


def _is_float(dtype: Any) -> bool:
    return "float" in dtype.name or dtype.kind == "c"
