"""Equations in float64, which tell a fault of range from a fault of mathematics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.compat import core

# They read or make the bits of a float, as a random draw does.
_EXACT = ("bitcast_convert_type", "nextafter")


@contextlib.contextmanager
def widely() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def bound(equation: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    made = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
    return list(made) if equation.primitive.multiple_results else [made]


def in_float64(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Inside `widely`. Raises OverflowError if it can be run only in a type that its operands do not fit."""
    if equation.primitive.name in _EXACT or next(core.jaxprs_in_params(equation.params), None) is not None:
        narrow = [_cast(each, atom.aval.dtype) for each, atom in zip(operands, equation.invars, strict=True)]
        if any(_is_bad(one) and not _is_bad(other) for one, other in zip(narrow, operands, strict=True)):
            raise OverflowError
        return [_cast(each, np.float64) for each in bound(equation, narrow, equation.params)]
    params = {name: np.dtype(np.float64) if _is_real_type(each) else each for name, each in equation.params.items()}
    return bound(equation, [_cast(each, np.float64) for each in operands], params)


def _is_real_type(value: Any) -> bool:
    return isinstance(value, np.dtype) and bool(jnp.issubdtype(value, jnp.floating))


def _cast(array: Any, dtype: Any) -> Any:
    return np.asarray(array).astype(dtype, copy=False) if _is_real_type(array.dtype) else array


def _is_bad(array: Any) -> bool:
    return _is_real_type(array.dtype) and arrays.stats_of(array).bad
