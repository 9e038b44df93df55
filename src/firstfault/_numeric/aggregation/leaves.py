"""Converts each framework's arrays for the engine to read, and the engine's results back."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy

from firstfault import _native

Shape = tuple[int, ...]

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_NATIVE = frozenset((*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"))
# Types that the engine lacks, with one that holds their values. A complex number is two, and uint64 is moved down.
_STAND_INS = {"uint16": "int32", "uint32": "int64", "uint64": "int64", "complex64": "float32", "complex128": "float64"}
_NUMPY_NAMES = {numpy.dtype(name): name for name in _NATIVE if name in numpy.sctypeDict}
_TOP_BIT = -(1 << 63)
_MAX_RANK = 16


class UnreadableError(Exception):
    """Says why a tensor cannot be read, in words that follow its name."""


def read(leaf: Any) -> tuple[Any, Shape, str]:
    """Return an array for the engine, copied only if it has to be, with the leaf's own shape and type."""
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(leaf, torch.Tensor):
            return _read_tensor(torch, leaf)
        return _read_array(leaf)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnreadableError(f"cannot be read ({error})") from error


def forms_if_plain(leaves: dict[str, Any]) -> dict[str, tuple[Shape, str]] | None:
    """Return the shapes and types if every leaf is a NumPy array that `read` would leave as it is."""
    forms = {
        name: (leaf.shape, dtype)
        for name, leaf in leaves.items()
        if type(leaf) is numpy.ndarray and (dtype := _NUMPY_NAMES.get(leaf.dtype)) and leaf.ndim <= _MAX_RANK
    }
    return forms if len(forms) == len(leaves) else None


@functools.lru_cache(maxsize=64)
def _type_name(dtype: Any) -> str:
    name: str = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    if name not in _NATIVE and name not in _STAND_INS:
        raise UnreadableError(f"has type {name}, which cannot be aggregated")
    return name


def _read_tensor(torch: Any, tensor: Any) -> tuple[Any, Shape, str]:
    name, shape = _type_name(tensor.dtype), tuple(tensor.shape)
    if name in _NATIVE and _native.is_viewable(tensor):
        return tensor, shape, name
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if name.startswith("complex"):
        tensor = torch.view_as_real(tensor)
    elif name == "uint64":
        tensor = tensor.view(torch.int64) ^ _TOP_BIT
    elif name in _STAND_INS:
        tensor = tensor.to(getattr(torch, _STAND_INS[name]))
    if tensor.ndim > _MAX_RANK:
        tensor = tensor.reshape(-1)
    if not _native.is_viewable(tensor):
        raise UnreadableError("does not keep its values in plain memory")
    return tensor, shape, name


def _read_array(leaf: Any) -> tuple[Any, Shape, str]:
    if not hasattr(leaf, "__array__") and not isinstance(leaf, int | float | complex):
        raise UnreadableError(f"is of type {type(leaf).__name__}, not an array")
    array = numpy.asarray(leaf)
    name, shape = _type_name(array.dtype), array.shape
    if not array.dtype.isnative:
        array = array.astype(name)
    if name in _STAND_INS:
        if name.startswith("complex"):
            array = array[..., None].view(_STAND_INS[name])
        elif name == "uint64":
            array = numpy.asarray(array.view("int64") ^ _TOP_BIT)
        else:
            array = array.astype(_STAND_INS[name])
    return array.reshape(-1) if array.ndim > _MAX_RANK else array, shape, name


@dataclass(frozen=True)
class Mould:
    """Holds what is needed to make an array like a given one, without keeping that one alive."""

    family: Literal["numpy", "scalar", "number", "torch", "jax"]
    dtype: Any
    shape: Shape
    engine_dtype: Any
    engine_shape: Shape
    device: Any = None

    @classmethod
    def of(cls, leaf: Any, array: Any) -> Mould:
        """Describe a leaf, given the `array` that `read` returned for it."""
        engine = array.dtype, tuple(array.shape)
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        if torch is not None and isinstance(leaf, torch.Tensor):
            return cls("torch", leaf.dtype, tuple(leaf.shape), *engine, leaf.device)
        if jax is not None and isinstance(leaf, jax.Array):
            sharding = leaf.sharding if getattr(leaf, "committed", False) else None
            return cls("jax", leaf.dtype, leaf.shape, *engine, sharding)
        plain = numpy.asarray(leaf)
        if isinstance(leaf, numpy.generic):
            return cls("scalar", plain.dtype, (), *engine)
        return cls("numpy" if hasattr(leaf, "__array__") else "number", plain.dtype, plain.shape, *engine)

    def empty(self) -> Any:
        """Return a row-major array for the engine to write."""
        if self.family == "torch":
            return sys.modules["torch"].empty(self.engine_shape, dtype=self.engine_dtype, device="cpu")
        return numpy.empty(self.engine_shape, self.engine_dtype)

    def zeros(self, count: int) -> Any:
        """Return float64 zeros, in the framework that can store them beside this array."""
        if self.family == "torch":
            torch = sys.modules["torch"]
            return torch.zeros(count, dtype=torch.float64, device="cpu")
        return numpy.zeros(count)

    def cast(self, array: Any) -> Any:
        """Convert an array from `empty` to the framework, type and shape of the leaf."""
        name = _type_name(self.dtype)
        if name == "uint64":
            array ^= _TOP_BIT
        if self.family == "torch":
            if name.startswith("complex"):
                array = sys.modules["torch"].view_as_complex(array.reshape(*self.shape, 2))
            if array.shape != self.shape:
                array = array.reshape(self.shape)
            return (array.view(self.dtype) if name == "uint64" else array).to(self.device, self.dtype)
        if name.startswith("complex") or name == "uint64":
            array = array.reshape(-1).view(name)
        if array.shape != self.shape:
            array = array.reshape(self.shape)
        array = array.astype(self.dtype, copy=False)
        if self.family == "jax":
            return sys.modules["jax"].device_put(array, self.device)
        return array if self.family == "numpy" else array[()] if self.family == "scalar" else array.item()
