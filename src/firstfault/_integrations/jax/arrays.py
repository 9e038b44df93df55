"""Reads and copies JAX's arrays, on the host or on devices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from firstfault import _native
from firstfault._base import linux
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

_MARGIN = 4


def is_float(dtype: Any) -> bool:
    """Return whether this is a real or complex floating type."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_opaque(dtype: Any) -> bool:
    """Return whether this is a type that NumPy cannot hold, such as a random key's."""
    return bool(jnp.issubdtype(dtype, jax.dtypes.extended))


def is_gone(value: Any) -> bool:
    """Return whether this is an array that has been donated or deleted."""
    return isinstance(value, jax.Array) and value.is_deleted()


def is_on_host(array: Any) -> bool:
    """Return whether the whole array is on one CPU device."""
    devices = array.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def on_host(value: Any) -> Any:
    """Return the value as a NumPy array. Do not keep it: JAX cannot donate a buffer that NumPy is looking at."""
    with jax.transfer_guard("allow"):
        return np.asarray(value)


def stats_of(value: Any) -> Stats:
    """Scan an array, which is copied to the host if the engine cannot read it in place."""
    try:
        return _native.scan(value)
    except TypeError:
        return scan(on_host(value), threads=1)


def any_bad(values: Sequence[Any]) -> bool:
    """Return whether any of these float arrays holds NaN or Inf. Only the answer leaves a device."""
    if all(map(is_on_host, values)):
        return any(stats_of(value).bad for value in values)
    return not all(on_host(extremes([value]))[0, 0] for value in values)


def has_room_for(arrays: Sequence[Any]) -> bool:
    """Return whether two more copies of these arrays fit with ease."""
    arrays = [array for array in arrays if isinstance(array, jax.Array) and is_float(array.dtype)]
    if not arrays:
        return True
    if not all(array.is_fully_addressable for array in arrays):  # the other hosts might decide otherwise
        return False
    needed = sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)
    memory = next(iter(arrays[0].sharding.addressable_devices)).memory_stats() or {}
    if "bytes_limit" in memory:
        return bool(_MARGIN * needed <= memory["bytes_limit"] - memory.get("peak_bytes_in_use", 0))
    return bool(_MARGIN * needed <= linux.available_bytes())


# The hooks leave alone what this package jits.
@jax.jit
def copies(arrays: list[Any]) -> list[Any]:
    """Copy the arrays on their devices."""
    return [jnp.copy(array) for array in arrays]


@jax.jit
def extremes(arrays: list[Any]) -> Any:
    """Return two flags for each array: whether it is finite, and whether it has a negative value."""
    return jnp.stack([jnp.stack([jnp.isfinite(array).all(), (array.real < 0).any()]) for array in arrays])
