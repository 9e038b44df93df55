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
Batch = dict[Any, np.ndarray]
# Replays the step with these arrays as its batch. True if the fault comes, None if something else does.
Trial = Callable[[Batch], bool | None]


def batch_in(arguments: Mapping[Any, Any]) -> Batch:
    """Those that have the commonest number of rows. Unsigned pairs are random keys."""
    tables = {
        at: np.asarray(each)
        for at, each in arguments.items()
        if each.ndim
        and len(each) > 1
        and not str(each.dtype).startswith("key<")
        and (each.shape, each.dtype) != ((2,), np.uint32)
    }
    lengths = collections.Counter(len(each) for each in tables.values()).most_common(1)
    return {at: each for at, each in tables.items() if len(each) == lengths[0][0]}


def bad_rows(batch: Batch, faulty: Trial) -> list[int]:
    if not batch:
        return []
    count = len(next(iter(batch.values())))
    floats = [each.reshape(count, -1) for each in batch.values() if _is_float(each.dtype)]
    hints = sorted({int(row) for each in floats for row in np.flatnonzero(~np.isfinite(each).all(axis=1))})
    return _native.find_bad_samples(
        count, 0, hints, lambda rows: faulty({at: each[rows] for at, each in batch.items()})
    )


def name_samples(
    finding: Finding, batch: Batch, rows: list[int], is_array: Callable[[Any], bool], faulty: Trial
) -> None:
    """Look for the bad rows in the program's own arrays. `is_array` knows the framework's that NumPy can read."""
    arrays = dict(_program_arrays(is_array))
    homes = [_homes(batch, row, arrays) for row in rows]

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
        with np.errstate(all="ignore"):
            alike = [
                each[index].astype(table.dtype).reshape(table.shape[1:])
                for each in stored
                if each[index].size == table[row].size
            ]
        exact = [each for each in alike if ((each == table[row]) | ((each != each) & (table[row] != table[row]))).all()]
        choices[at], is_exact = exact[:1] or alike or [None], is_exact and bool(exact)
    if is_exact or faulty is None:
        return is_exact
    count = len(next(iter(batch.values())))
    donor = next(each for each in range(count) if each not in bad)
    order = [donor if each in bad else each for each in range(count)]
    for parts in itertools.islice(itertools.product(*choices.values()), _MOST_REBUILDS):
        rebuilt = {at: table[order] for at, table in batch.items()}
        for table, part in zip(rebuilt.values(), parts, strict=True):
            table[row] = table[row] if part is None else part
        if faulty(rebuilt):
            return True
    return False


def _homes(batch: Batch, row: int, arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """The program's longer arrays that hold this row exactly once, and where."""
    found = {}
    for name, whole in arrays.items():
        for table in batch.values():
            if whole.shape[1:] != table.shape[1:] or len(whole) <= len(table):
                continue
            sample = table[row].reshape(-1)
            is_float = _is_float(table.dtype)
            if is_float != _is_float(whole.dtype) or (not is_float and sample.size < _FEWEST_INTEGERS):
                continue
            with np.errstate(all="ignore"):
                values = whole.astype(table.dtype, copy=False).reshape(len(whole), -1)
                same = (values == sample) | ((values != values) & (sample != sample))
            # One number proves little, unless the rest of the batch is in that array too.
            if len(matches := np.flatnonzero(same.all(axis=1))) == 1 and (
                sample.size > 1 or np.isin(table[table == table], values).all()
            ):
                found[name] = int(matches[0])
    return found


def _program_arrays(is_array: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    spaces = [space for frame in source.users_frames(sys._getframe()) for space in (frame.f_locals, frame.f_globals)]
    spaces.append(getattr(sys.modules.get("__main__"), "__dict__", {}))
    seen = set()
    for name, value in (each for space in spaces for each in list(space.items())):
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) is tuple else ()
        for label, each in ((name, value), *((f"{name}[{key!r}]", part) for key, part in parts)):
            if not (type(each) is np.ndarray or is_array(each)) or id(each) in seen or not each.ndim:
                continue
            seen.add(id(each))
            dtype = getattr(each.dtype, "as_numpy_dtype", each.dtype)
            dtype = np.dtype(dtype) if isinstance(dtype, type) else dtype
            is_plain = getattr(dtype, "kind", "") in ("f", "i", "u")
            if is_plain and math.prod(each.shape) * dtype.itemsize <= _LARGEST_DATASET:
                yield label, np.asarray(each)


def _is_float(dtype: Any) -> bool:
    return "float" in dtype.name or dtype.kind == "c"
