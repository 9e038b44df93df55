"""Clips the gradients of Keras optimizers without overflowing, on every backend."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
from keras import ops

__all__ = ["clip_by_global_norm", "clip_safely"]

Optimizer = TypeVar("Optimizer")


def clip_safely(optimizer: Optimizer) -> Optimizer:
    """Make the optimizer's `global_clipnorm` or `clipnorm` right for every finite gradient, and return the optimizer.

    Call it before the first step. It is not saved with a model, so call it again after loading one.
    Raises ValueError if the optimizer has neither setting.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"clip_safely takes a Keras optimizer, not {type(optimizer).__name__}")
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not (inner.global_clipnorm or inner.clipnorm):
        raise ValueError("the optimizer has no norm to clip to: give it a global_clipnorm or a clipnorm")
    inner._clip_gradients = types.MethodType(_clip_gradients, inner)
    return optimizer


def clip_by_global_norm(gradients: Sequence[Any], max_norm: Any) -> list[Any]:
    """Scale the gradients so that their joint norm is at most `max_norm`, however large it was. None stays None.

    Gradients whose norm is within the limit pass unchanged. So do all of them if one holds a NaN or an Inf, so that the
    bad value stays where it was made. Raises ValueError if `max_norm` is a negative number or NaN.
    """
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    result = list(gradients)
    present = {at: _coalesced(part) for at, part in enumerate(result) if part is not None}
    values = {at: ops.convert_to_tensor(part.values if _is_slices(part) else part) for at, part in present.items()}
    values = {at: part for at, part in values.items() if 0 not in tuple(part.shape)}
    for at, clipped in zip(values, _clipped(list(values.values()), max_norm) if values else (), strict=True):
        like = present[at]
        result[at] = type(like)(clipped, like.indices, like.dense_shape) if _is_slices(like) else clipped
    return result


def _clip_gradients(optimizer: Any, gradients: Sequence[Any]) -> Any:  # stored capsules name this function
    if optimizer.clipnorm and optimizer.clipnorm > 0:
        return [clip_by_global_norm([part], optimizer.clipnorm)[0] for part in gradients]
    if optimizer.global_clipnorm and optimizer.global_clipnorm > 0:
        return clip_by_global_norm(gradients, optimizer.global_clipnorm)
    return type(optimizer)._clip_gradients(optimizer, gradients)


def _clipped(tensors: list[Any], max_norm: Any) -> list[Any]:
    dtypes = [keras.backend.standardize_dtype(part.dtype) for part in tensors]
    dtype, reach = ("float64", 2.0**900) if "float64" in dtypes else ("float32", 2.0**100)
    wide = [ops.cast(part, dtype) for part in tensors]
    limit, one = ops.cast(ops.convert_to_tensor(max_norm, dtype), dtype), ops.convert_to_tensor(1.0, dtype)
    peak = ops.stop_gradient(functools.reduce(ops.maximum, [ops.max(ops.abs(part)) for part in wide]))
    # The unit is kept well inside the range, as XLA flushes subnormal numbers to 0.
    unit = one / ops.minimum(ops.maximum(peak, one / reach), one * reach)
    scaled = [part * unit for part in wide]
    norm = ops.sqrt(functools.reduce(ops.add, [ops.sum(ops.square(part)) for part in scaled]))
    exceeds = ops.logical_and(ops.isfinite(norm), norm > limit * unit)
    factor = ops.where(exceeds, limit / norm, one)
    # The selection keeps a compiler from multiplying the two factors first, which would underflow.
    results = [ops.where(exceeds, small, part) * factor for part, small in zip(wide, scaled, strict=True)]
    return [ops.cast(part, own) for part, own in zip(results, dtypes, strict=True)]


def _is_slices(gradient: Any) -> bool:
    return type(gradient).__name__ == "IndexedSlices"


def _coalesced(gradient: Any) -> Any:
    """Add up the repeated rows of an embedding's gradient, which TensorFlow gives once for each use."""
    if not _is_slices(gradient):
        return gradient
    import tensorflow as tf

    rows, places = tf.unique(gradient.indices)
    summed = tf.math.unsorted_segment_sum(gradient.values, places, tf.shape(rows)[0])
    return tf.IndexedSlices(summed, rows, gradient.dense_shape)
