"""Provides the safe clip as an Optax transformation."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

__all__ = ["clip_by_global_norm"]


def clip_by_global_norm(max_norm: Any) -> optax.GradientTransformation:
    """Clip as `optax.clip_by_global_norm` does, but correctly for every finite gradient, however large.

    Updates whose norm is within `max_norm` pass unchanged. So do all of them if one holds a NaN or an Inf, so that the
    bad value stays where it was made. Raises ValueError if `max_norm` is a negative number or NaN.
    """
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(updates)
        floats = {at: jnp.asarray(leaf) for at, leaf in enumerate(leaves) if _has_floats(leaf)}
        if floats:
            clipped = dict(zip(floats, _clipped(list(floats.values()), max_norm), strict=True))
            leaves = [clipped.get(at, leaf) for at, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, leaves), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def _has_floats(leaf: Any) -> bool:
    return jnp.size(leaf) > 0 and bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def _clipped(arrays: list[Any], max_norm: Any) -> list[Any]:
    wide = [array if array.dtype.itemsize >= 4 else array.astype(jnp.float32) for array in arrays]
    peaks = [jnp.maximum(jnp.abs(array.real), jnp.abs(array.imag)).max() for array in wide]
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks))
    # A power of two scales exactly. It is kept well inside the range, as XLA flushes subnormal numbers to 0.
    reach = jnp.finfo(peak.dtype).maxexp - 8
    unit = jnp.ldexp(jnp.ones_like(peak), jnp.clip(-jnp.frexp(peak)[1], -reach, reach))
    # The barrier keeps XLA from multiplying the two factors first, which would underflow.
    scaled = jax.lax.optimization_barrier([array * unit for array in wide])
    squares = sum(jnp.sum(jnp.real(array * jnp.conj(array))) for array in scaled)
    norm = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    exceeds = jnp.isfinite(squares) & (squares > 0) & (norm / unit > max_norm)
    factor = jnp.where(exceeds, max_norm / norm, 1)
    pairs = zip(arrays, scaled, strict=True)
    return [jnp.where(exceeds, (small * factor).astype(array.dtype), array) for array, small in pairs]
