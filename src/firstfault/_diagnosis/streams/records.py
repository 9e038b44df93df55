"""Compares the records of a stream, and takes apart those that are whole batches."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from firstfault._base.debug import tolerate
from firstfault._diagnosis.quarantine.values import leaves


def copied(record: Any) -> Any:
    """Return a copy of a record if it allows one. A stream may reuse its buffers, and collation may change them."""
    with tolerate():
        return copy.deepcopy(record)
    return record


def as_array(value: Any) -> np.ndarray | None:
    """Return a number, an array or a tensor as a NumPy array, and None for anything else."""
    with tolerate():  # a sparse tensor, or the program's own `__array__`
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            return np.asarray(value.float() if value.is_floating_point() and value.element_size() < 4 else value)
        if isinstance(value, numbers.Number) or hasattr(type(value), "__array__"):
            return np.asarray(value)
    return None


def bad_fields(record: Any) -> set[str]:
    """Return the paths of a record's values that are or hold NaN or Inf."""
    arrays = ((path, as_array(leaf)) for path, leaf in leaves(record, shared=()) if not isinstance(leaf, int | str))
    return {path for path, it in arrays if it is not None and it.dtype.kind in "fc" and not np.isfinite(it).all()}


def same(one: Any, other: Any) -> bool:
    """Return whether two records hold the same values, with NaN equal to NaN."""
    pairs = itertools.zip_longest(leaves(one, shared=()), leaves(other, shared=()))
    return all(a is not None and b is not None and a[0] == b[0] and same_value(a[1], b[1]) for a, b in pairs)


def same_value(one: Any, other: Any) -> bool:
    """Return whether two numbers, texts or arrays are equal. Of other objects, only the types are compared."""
    if isinstance(one, str | bytes | int | float) and type(one) is type(other):
        return one == other or (one != one and other != other)
    first, second = as_array(one), as_array(other)
    if first is None or second is None:
        return type(one) is type(other)
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc" and second.dtype.kind in "fc")


class Batches:
    """Knows where the rows are in a stream's items, from one item that is known to have `count` rows."""

    def __init__(self, item: Any, count: int) -> None:
        self._paths = list(_paths_with_rows(item, count, ()))

    def __bool__(self) -> bool:
        return bool(self._paths)

    def is_whole(self, item: Any) -> bool:
        """Return whether every array of an item has rows. Beside one that has none, they may be steps or features."""
        row, own = (dict(leaves(it, shared=())) for it in (self.row(item, 0), item))
        return not any(
            hasattr(leaf, "shape") and row.get(path) is leaf for path, leaf in own.items() if len(self._paths) < 2
        )

    def count(self, item: Any) -> int:
        """Return the number of rows of an item."""
        for step in self._paths[0]:
            item = item[step]
        return len(item)

    def row(self, item: Any, row: int, path: tuple[Any, ...] = ()) -> Any:
        """Return one row of an item, in containers like the item's."""
        if path in self._paths:
            return getattr(item, "iloc", item)[row]
        if isinstance(item, Mapping):
            return {key: self.row(part, row, (*path, key)) for key, part in item.items()}
        if isinstance(item, tuple | list):
            return tuple(self.row(part, row, (*path, at)) for at, part in enumerate(item))
        return item

    def column(self) -> str:
        """Return the path of one array that has the rows, as `leaves` writes it."""
        return "".join(f"[{step!r}]" for step in self._paths[0])

    def take(self, item: Any, rows: list[int], path: tuple[Any, ...] = ()) -> Any:
        """Return a copy of an item with only these rows."""
        if path in self._paths:
            is_sequence = isinstance(item, tuple | list)
            return type(item)(item[row] for row in rows) if is_sequence else getattr(item, "iloc", item)[rows]
        if isinstance(item, Mapping):
            taken: Any = copy.copy(item)
            taken.update({key: self.take(part, rows, (*path, key)) for key, part in item.items()})
            return taken
        if isinstance(item, tuple | list):
            return getattr(item, "_make", type(item))(self.take(it, rows, (*path, at)) for at, it in enumerate(item))
        return item

    def rows(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield each row of each item."""
        return (self.row(item, row) for item in items for row in range(self.count(item)))


def _paths_with_rows(item: Any, count: int, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(item, Mapping):
        for key, part in item.items():
            yield from _paths_with_rows(part, count, (*path, key))
    elif isinstance(item, tuple | list):
        is_column = isinstance(item, list) and (bool(path) or len(set(map(_layout, item))) == 1)
        if len(item) == count and is_column:
            yield path
        elif inner := [found for at, part in enumerate(item) for found in _paths_with_rows(part, count, (*path, at))]:
            yield from inner
        elif len(item) == count:
            yield path
    elif tuple(getattr(item, "shape", ()))[:1] == (count,):
        yield path


def _layout(value: Any) -> tuple[object, ...]:
    return type(value), str(getattr(value, "dtype", "")), getattr(value, "ndim", None)
