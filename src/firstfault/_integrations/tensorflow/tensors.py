"""Runs TensorFlow's kernels and reads its tensors, unseen by any gradient tape or callback."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault import _native
from firstfault._base import debug
from firstfault._integrations.tensorflow.compat import context, execute, ops, pywrap_tfe
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


def note_slow_path(reason: str) -> None:
    """Log why the native watcher has to read tensors through this module."""
    debug.log(f"TensorFlow's tensors are read through Python: {reason}")


def run(kind: str, inputs: Sequence[Any], attrs: tuple[Any, ...] | None = None, count: int = 1) -> list[Any]:
    """Run a kernel that has `count` results. `attrs` alternates names and values."""
    return execute.quick_execute(kind, count, list(inputs), attrs, context.context()) or []


def run_on_host(kind: str, inputs: Sequence[Any], attrs: tuple[Any, ...], count: int) -> list[Any]:
    """Run a kernel on the CPU, whatever device the program has chosen."""
    return pywrap_tfe.TFE_Py_Execute(context.context()._handle, HOST, kind, list(inputs), attrs, count) or []


def tensor_of(array: Any, dtype: Any = None) -> Any:
    """Make an eager tensor on the current device."""
    return ops.EagerTensor(array, context.context().device_name, None if dtype is None else dtype.as_datatype_enum)


def is_tensor(value: object) -> bool:
    """Return whether this is an eager tensor."""
    return isinstance(value, ops.EagerTensor)


def is_numeric(tensor: Any) -> bool:
    """Return whether the tensor holds numbers or flags, and not strings, handles or containers."""
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool or tensor.dtype.is_complex)


def is_on_host(device: str) -> bool:
    """Return whether this device is the first CPU."""
    return device == HOST


def on_host(tensor: Any) -> np.ndarray:
    """Return the tensor as a NumPy array, which may share its memory."""
    return np.asarray(tensor._numpy())


def number_in(tensor: Any) -> float:
    """Return the one value of a tensor."""
    return float(on_host(tensor).item())


def stats_of(tensor: Any) -> Stats:
    """Scan a tensor. The result is empty unless it holds floats."""
    if tensor.dtype.is_complex:
        return scan(np.stack([on_host(tensor).real, on_host(tensor).imag]), threads=1)
    if not tensor.dtype.is_floating:
        return Stats()
    try:
        return _native.scan(tensor)
    except TypeError:
        return scan(on_host(tensor), threads=1)


def stats_on_device(floats: Sequence[Any]) -> list[Stats]:
    """Scan the float tensors of one accelerator. Their values leave it only if they are not finite."""
    summaries = on_host(_summarizer()(list(floats))).tolist()
    return [
        Stats(tensor._num_elements(), min=least, max=most, norm=norm) if math.isfinite(norm) else stats_of(tensor)
        for tensor, (least, most, norm) in zip(floats, summaries, strict=True)
    ]


@functools.cache
def _summarizer() -> Any:
    def summarize(floats: list[Any]) -> Any:
        wide = [tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32) for tensor in floats]
        rows = (tf.stack([tf.reduce_min(tensor), tf.reduce_max(tensor), tf.norm(tensor)]) for tensor in wide)
        return tf.stack([tf.cast(row, tf.float64) for row in rows])

    return tf.function(summarize, autograph=False, reduce_retracing=True)


def read(handles: Sequence[Any], dtypes: Sequence[int]) -> list[Any]:
    """Read one device's variables."""
    return run("_ReadVariablesOp", handles, ("N", len(handles), "dtypes", dtypes), len(handles)) if handles else []


def assign(handle: Any, value: Any) -> None:
    """Write a value to the variable of this handle."""
    run("AssignVariableOp", [handle, value], ("dtype", value.dtype.as_datatype_enum), 0)
