"""TensorFlow's kernels and tensors, reached in a way that no gradient tape and no callback hears."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault import _native
from firstfault._integrations.tensorflow.compat import context, execute, ops, pywrap_tfe
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


def run(kind: str, inputs: Sequence[Any], attrs: tuple[Any, ...] | None = None, count: int = 1) -> list[Any]:
    """`attrs` alternates names and values."""
    return execute.quick_execute(kind, count, list(inputs), attrs, context.context()) or []


def run_on_host(kind: str, inputs: Sequence[Any], attrs: tuple[Any, ...], count: int) -> list[Any]:
    """Whatever device the program has chosen."""
    return pywrap_tfe.TFE_Py_Execute(context.context()._handle, HOST, kind, list(inputs), attrs, count) or []


def tensor_of(array: Any, dtype: Any = None) -> Any:
    return ops.EagerTensor(array, context.context().device_name, None if dtype is None else dtype.as_datatype_enum)


def is_tensor(value: object) -> bool:
    return isinstance(value, ops.EagerTensor)


def is_numeric(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool or tensor.dtype.is_complex)


def is_on_host(device: str) -> bool:
    return device == HOST


def on_host(tensor: Any) -> np.ndarray:
    """It may share the tensor's memory."""
    return np.asarray(tensor._numpy())


def number_in(tensor: Any) -> float:
    return float(on_host(tensor).item())


def stats_of(tensor: Any) -> Stats:
    if tensor.dtype.is_complex:
        return scan(np.stack([on_host(tensor).real, on_host(tensor).imag]), threads=1)
    if not tensor.dtype.is_floating:
        return Stats()
    try:
        return _native.scan(tensor)
    except TypeError:
        return scan(on_host(tensor), threads=1)


def stats_of_all(floats: Sequence[Any]) -> list[Stats]:
    """Of one device's tensors. Values leave an accelerator only if they are not finite."""
    if not floats or is_on_host(floats[0].device):
        return list(map(_native.scan, floats))
    if any(each.device != floats[0].device for each in floats):
        return list(map(stats_of, floats))
    summaries = on_host(_summarizer()(list(floats))).tolist()
    return [
        Stats(each._num_elements(), min=least, max=most, norm=norm) if math.isfinite(norm) else stats_of(each)
        for each, (least, most, norm) in zip(floats, summaries, strict=True)
    ]


@functools.cache
def _summarizer() -> Any:
    def summarize(floats: list[Any]) -> Any:
        wide = [each if each.dtype == tf.float64 else tf.cast(each, tf.float32) for each in floats]
        rows = (tf.stack([tf.reduce_min(each), tf.reduce_max(each), tf.norm(each)]) for each in wide)
        return tf.stack([tf.cast(each, tf.float64) for each in rows])

    return tf.function(summarize, autograph=False, reduce_retracing=True)


def read(handles: Sequence[Any], dtypes: Sequence[int]) -> list[Any]:
    """One device's variables. Nothing is copied until one of them is written, and then the value read stays intact."""
    return run("_ReadVariablesOp", handles, ("N", len(handles), "dtypes", dtypes), len(handles)) if handles else []


def assign(handle: Any, value: Any) -> None:
    run("AssignVariableOp", [handle, value], ("dtype", value.dtype.as_datatype_enum), 0)
