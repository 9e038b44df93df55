"""Reads rows of arrays, tensors, memory maps, pandas tables and lists in one way, and never more than is asked for."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

Rows = Any  # a 2-D array, or a list of 1-D arrays if their lengths differ
Path = tuple[Any, ...]

_ARRAY_TYPES = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("tensorflow", "Tensor"))
_CHUNK = 1 << 22  # values read at once
_ARROW_ROWS = 4096  # read at once, as each becomes Python objects
_MOST_FIELDS, _DEEPEST_FIELD = 16, 3


def is_a(value: object, module: str, *names: str) -> bool:
    """Return whether a value is of one of a library's classes, without importing that or running the value's code."""
    return any(getattr(sys.modules.get(module), "__dict__", {}).get(name) in type(value).__mro__ for name in names)


def is_array(value: object) -> bool:
    """Return whether this is an array or a tensor of any framework."""
    return any(is_a(value, *kind) for kind in _ARRAY_TYPES) or type(value).__name__ == "ArrayImpl"


def is_pandas(value: object) -> bool:
    """Return whether this is a DataFrame or a Series."""
    return is_a(value, "pandas", "DataFrame", "Series")


def is_arrow(value: object) -> bool:
    """Return whether this is a map-style dataset of Hugging Face's."""
    return is_a(value, "datasets", "Dataset")


def is_list(value: object) -> bool:
    """Return whether this is a list, a tuple or a deque."""
    return issubclass(type(value), list | tuple | collections.deque)


def on_host(value: Any) -> np.ndarray:
    """Return an array or a tensor as a NumPy array. Floats that NumPy lacks become float32."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        is_narrow = value.is_floating_point() and value.element_size() < 4 and "torch.float16" not in str(value.dtype)
        return np.asarray((value.float() if is_narrow else value).numpy())
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "V" and "float" in array.dtype.name else array


def numeric_columns(table: Any) -> Any:
    """Return the columns of a DataFrame or a Series that hold numbers, as a DataFrame."""
    frame = table if table.ndim == 2 else table.to_frame()
    return frame.iloc[:, [at for at, dtype in enumerate(frame.dtypes) if getattr(dtype, "kind", "O") in "biuf"]]


def flat(array: np.ndarray) -> np.ndarray:
    """Return an array with each of its rows flattened."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


class Reader:
    """Reads an array or a tensor."""

    columns: list[Any] | None = None  # their names, if they have any
    most_rows = _CHUNK  # that are read at once

    def __init__(self, value: Any, width: int) -> None:
        self.value, self.length, self.width = value, len(value), width

    def rows(self, indices: np.ndarray) -> Rows:
        """Return these rows, flattened."""
        return np.stack([on_host(self.value[index]).reshape(-1) for index in indices.tolist()])

    def between(self, start: int, stop: int) -> Rows:
        """Return a run of rows, flattened."""
        return flat(on_host(self.value[start:stop]))

    def chunks(self, overlap: int = 0) -> Iterator[tuple[int, Rows]]:
        """Yield all the rows in runs, each with the index of its first."""
        length = min(self.most_rows, max(1, _CHUNK // max(self.width, 1)))
        starts = range(0, self.length, length)
        return ((start, self.between(start, start + length + overlap)) for start in starts)

    def sample(self, index: int) -> Any:
        """Return a row as the program holds it."""
        return self.value[index]


class PandasReader(Reader):
    """Reads the numeric columns of a DataFrame or a Series."""

    def __init__(self, value: Any) -> None:
        self._numbers = numeric_columns(value)
        self.columns = list(self._numbers.columns)
        super().__init__(value, len(self.columns))

    def rows(self, indices: np.ndarray) -> Rows:
        return self._numbers.iloc[indices].to_numpy(np.float64, na_value=np.nan)

    def between(self, start: int, stop: int) -> Rows:
        return self._numbers.iloc[start:stop].to_numpy(np.float64, na_value=np.nan)

    def sample(self, index: int) -> Any:
        if self.value.ndim == 1:
            return self.value.iloc[index]
        return {str(name): self.value.iat[index, at] for at, name in enumerate(self.value.columns)}


class ListReader(Reader):
    """Reads one field of each item of a list or a deque, or of each cell of a column of objects."""

    def __init__(self, value: Any, items: list[Any], path: Path, width: int) -> None:
        super().__init__(value, width)
        self.items, self._path = items, path
        self._between = functools.lru_cache(maxsize=4)(self._read)

    def rows(self, indices: np.ndarray) -> Rows:
        return _joined([_field(self.items[index], self._path) for index in indices])

    def between(self, start: int, stop: int) -> Rows:
        return self._between(start, stop)

    def sample(self, index: int) -> Any:
        return PandasReader(self.value).sample(index) if is_pandas(self.value) else self.items[index]

    def _read(self, start: int, stop: int) -> Rows:
        return _joined([_field(item, self._path) for item in self.items[start:stop]])


class ArrowReader(Reader):
    """Reads one field of a Hugging Face Dataset, in the format and through the transform that it has."""

    most_rows = _ARROW_ROWS

    def __init__(self, value: Any, path: Path, width: int) -> None:
        super().__init__(value, width)
        self._path = path

    def rows(self, indices: np.ndarray) -> Rows:
        return self._fields(indices.tolist())

    def between(self, start: int, stop: int) -> Rows:
        return self._fields(slice(start, stop))

    def _fields(self, key: list[int] | slice) -> Rows:
        return _joined([_field(cell, self._path[1:]) for cell in self.value[key][self._path[0]]])


def readers_of(value: Any) -> list[Reader]:
    """Return a reader for each field of a value that has rows of numbers."""
    if is_arrow(value):
        return [ArrowReader(value, path, size) for path, size in [*_paths(dict(value[0]), ())][:_MOST_FIELDS]]
    if is_pandas(value):
        columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
        cells = [column for column in columns if column.dtype == object and not isinstance(column.iloc[0], str)]
        readers = [PandasReader(value), *(reader for column in cells for reader in _of_items(value, list(column)))]
        return [reader for reader in readers if reader.width]
    if is_list(value) or (is_a(value, "numpy", "ndarray") and (value.dtype == object or value.dtype.names)):
        return _of_items(value, list(value))
    first = on_host(value[:1])
    return [Reader(value, first.size)] if first.size and first.dtype.kind in "biuf" else []


def _of_items(value: Any, items: list[Any]) -> list[Reader]:
    first = next((item for item in items if item is not None), None)
    return [ListReader(value, items, *found) for found in itertools.islice(_paths(first, ()), _MOST_FIELDS)]


def _is_number(value: object) -> bool:
    return issubclass(type(value), int | float | np.number | np.bool_)


def _parts(item: Any) -> dict[Any, Any]:
    if issubclass(type(item), dict):
        return dict(item)
    if is_list(item):
        return dict(enumerate(item))
    if type(item) is np.void:
        return {name: item[name] for name in item.dtype.names or ()}
    if dataclasses.is_dataclass(type(item)):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return dict(getattr(item, "__dict__", {})) if not callable(item) else {}


def _paths(item: Any, path: Path) -> Iterator[tuple[Path, int]]:
    """Yield the way to each number, array and list of numbers in an item, with its size."""
    if _is_number(item):
        yield path, 1
    elif is_array(item):
        yield path, math.prod(item.shape)
    elif is_list(item) and len(item) and all(map(_is_number, item)):
        yield path, len(item)
    elif len(path) < _DEEPEST_FIELD:
        for key, part in list(_parts(item).items())[:_MOST_FIELDS]:
            yield from _paths(part, (*path, key))


def _field(item: Any, path: Path) -> np.ndarray:
    """Return one field of an item, flattened. It is empty if the item lacks it, as a terminal state may."""
    try:
        for key in path:
            item = item[key] if type(item) in (tuple, list) else _parts(item)[key]
        values = on_host(item).reshape(-1)
    except (LookupError, TypeError, ValueError):
        return np.empty(0)
    return values if values.dtype.kind in "biuf" else np.empty(0)


def _joined(rows: list[np.ndarray]) -> Rows:
    return np.stack(rows) if len({row.size for row in rows}) == 1 else rows
