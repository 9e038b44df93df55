"""Stores whatever NumPy can read in a safetensors file."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from firstfault._diagnosis.capsule.blocks import DTYPES, Block, write_blocks


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Return whether arrays of this dtype can be stored as bytes."""
    return dtype.isnative and (dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes")


def block_name(number: int, names: Mapping[int, str], taken: Container[str]) -> str:
    """Return the name in the file for the array at this position: its own if it has one, made unique."""
    name = names.get(number, "tensor")
    return name if number in names and name not in taken else f"{name}#{number}"


class Layout:
    """Writes arrays to a file. Its `size` is known before any value is copied."""

    def __init__(self, dense: Sequence[Any]) -> None:
        self._dense = dense
        self.size = sum(array.nbytes for array in dense)

    def write(self, path: Path, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """Write the file, and return how to make each array from it. `names` are by position."""
        stored: dict[str, Block] = {}
        views = []
        for number, array in enumerate(self._dense):
            dtype, name = array.dtype.name, block_name(number, names, stored)
            is_portable = dtype in DTYPES and dtype != "bfloat16"  # which NumPy's reader does not know
            pieces = _bytes(array)
            stored[name] = Block(dtype, array.shape, pieces) if is_portable else Block("uint8", [array.nbytes], pieces)
            views.append({"block": name, "dtype": dtype, "shape": list(array.shape)})
        write_blocks(path, stored)
        return views


def _bytes(array: Any) -> Iterator[np.ndarray]:
    yield np.asarray(array, order="C").reshape(-1).view(np.uint8)


class Arrays:
    """Reads the file that a `Layout` wrote."""

    def __init__(self, path: Path, views: list[dict[str, Any]]) -> None:
        self._file: Any = safe_open(str(path), "np")
        self._views = views

    def get(self, number: int) -> np.ndarray:
        """Return a copy of the array at this position."""
        view = self._views[number]
        dtype = getattr(sys.modules.get("ml_dtypes"), view["dtype"], view["dtype"])
        values: np.ndarray = np.array(self._file.get_tensor(view["block"])).reshape(-1).view(dtype)
        return values.reshape(tuple(view["shape"]))
