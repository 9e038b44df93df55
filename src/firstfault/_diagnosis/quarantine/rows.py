"""Treats arrays, tensors and tables of one length as a dataset of their rows, and takes rows out of them."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from firstfault._diagnosis.quarantine import values


class Rows:
    """Gives row `index` of each array, by the array's name."""

    def __init__(self, arrays: dict[Any, Any]) -> None:
        self._arrays = arrays

    @classmethod
    def of(cls, nested: Any) -> Rows | None:
        """Return the rows of arrays in any nesting, or None if it holds anything else or their lengths differ."""
        arrays = [part for part in _flat(nested) if part is not None]
        is_even = all(getattr(part, "shape", ())[:1] for part in arrays) and len(set(map(len, arrays))) == 1
        return cls(dict(enumerate(arrays))) if is_even else None

    def in_numpy(self) -> Rows:
        """Return the same rows in a form that a forked process can read, which no framework's own arrays are."""
        held = {name: values.as_numpy(it) if _is_frameworks(it) else it for name, it in self._arrays.items()}
        return Rows(held)

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return {name: getattr(array, "iloc", array)[index] for name, array in self._arrays.items()}


def _is_frameworks(array: Any) -> bool:
    return any(values.is_a(array, *kind) for kind in (("torch", "Tensor"), ("jax", "Array"), ("tensorflow", "Tensor")))


def without(array: Any, left_out: Collection[int]) -> Any:
    """Return a copy of a list, an array, a tensor or a table without these rows."""
    if isinstance(array, list | tuple):
        return [row for index, row in enumerate(array) if index not in left_out]
    numpy = sys.modules["numpy"]
    kept = numpy.delete(numpy.arange(len(array)), sorted(left_out))
    if values.is_a(array, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].gather(array, kept)
    return getattr(array, "iloc", array)[kept]


def _flat(nested: Any) -> list[Any]:
    if not isinstance(nested, dict | list | tuple):
        return [nested]
    parts = [nested[key] for key in sorted(nested, key=str)] if isinstance(nested, dict) else nested
    return [leaf for part in parts for leaf in _flat(part)]
