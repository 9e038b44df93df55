"""Whatever NumPy can read, in a safetensors file."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

_PORTABLE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes")


class Layout:
    def __init__(self, dense: Sequence[Any]) -> None:
        self._dense = dense
        self.size = sum(each.nbytes for each in dense)

    def write(self, path: Path, names: Mapping[int, str]) -> list[dict[str, Any]]:
        stored: dict[str, np.ndarray] = {}
        views = []
        for number, each in enumerate(self._dense):
            values, name = np.asarray(each, order="C"), names.get(number, "tensor")
            name = name if number in names and name not in stored else f"{name}#{number}"
            stored[name] = values if values.dtype.name in _PORTABLE else values.reshape(-1).view(np.uint8)
            views.append({"block": name, "dtype": values.dtype.name, "shape": list(values.shape)})
        save_file(stored, str(path))
        return views


class Arrays:
    def __init__(self, path: Path, views: list[dict[str, Any]]) -> None:
        self._file: Any = safe_open(str(path), "np")
        self._views = views

    def get(self, number: int) -> np.ndarray:
        view = self._views[number]
        dtype = getattr(sys.modules.get("ml_dtypes"), view["dtype"], view["dtype"])
        values: np.ndarray = np.array(self._file.get_tensor(view["block"])).reshape(-1).view(dtype)
        return values.reshape(tuple(view["shape"]))
