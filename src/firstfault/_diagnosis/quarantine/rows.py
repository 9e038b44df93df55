"""Treats arrays, tensors and tables of one length as a dataset of their rows, and takes rows out of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import Any

from firstfault._diagnosis.quarantine import values

_MOST_INPUTS = 16


class Rows:
    """Gives row `index` of each array, in the same nesting as the arrays."""

    def __init__(self, arrays: dict[str, Any], length: int) -> None:
        self._arrays, self._length = arrays, length

    @classmethod
    def of_fit(cls, x: Any, y: Any) -> Rows | None:
        """Return the rows of what Keras's `fit` is given, or None unless that is arrays of one length."""
        lengths: set[int | None] = set()
        given = {"x": x} if y is None else {"x": x, "y": y}
        mapped(lambda part: lengths.add(next(iter(getattr(part, "shape", ())), None)), given)
        return cls(given, length) if len(lengths) == 1 and (length := lengths.pop()) else None

    def in_numpy(self) -> Rows:
        """Return the same rows in a form that a forked process can read, which no framework's own arrays are."""
        kinds = ("torch", "Tensor"), ("jax", "Array"), ("tensorflow", "Tensor")

        def convert(array: Any) -> Any:
            return values.as_numpy(array) if any(values.is_a(array, *kind) for kind in kinds) else array

        return Rows(mapped(convert, self._arrays), self._length)

    def copies_of(self, index: int) -> set[int]:
        """Return the rows that equal this one in every array. A fault names only the first of them."""
        from firstfault._diagnosis.search.rows import matches

        arrays: list[Any] = []
        mapped(lambda array: arrays.append(values.as_numpy(array)), self._arrays)
        if any(array is None or array.dtype.kind not in "biuf" for array in arrays):
            return {index}
        return set.intersection(*(set(matches(array, array[index])) for array in arrays))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return mapped(lambda array: _row(array, index), self._arrays)


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Apply a function to each array in dictionaries, tuples and short lists of arrays. A long list is one of rows."""
    if isinstance(nested, dict):
        return {key: mapped(function, part) for key, part in nested.items()}
    if type(nested) in (list, tuple) and len(nested) <= _MOST_INPUTS and all(hasattr(it, "shape") for it in nested):
        return type(nested)(map(function, nested))
    return function(nested)


def _row(array: Any, index: int) -> Any:
    row = getattr(array, "iloc", array)[index]
    return row.to_dict() if values.is_a(array, "pandas", "DataFrame") else row


def without(array: Any, left_out: Collection[int]) -> Any:
    """Return a copy of a list, an array, a tensor or a table without these rows."""
    if isinstance(array, list | tuple):
        return [row for index, row in enumerate(array) if index not in left_out]
    numpy = sys.modules["numpy"]
    kept = numpy.delete(numpy.arange(len(array)), sorted(left_out))
    if values.is_a(array, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].gather(array, kept)
    return getattr(array, "iloc", array)[kept]
