"""Clips PyTorch gradients and NumPy arrays by a norm that is right for every finite input."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from types import GeneratorType
from typing import TYPE_CHECKING, Any

import numpy as np

from firstfault import _native
from firstfault._native import Magnitude

if TYPE_CHECKING:
    import torch

# A name, or the position at which it was passed, and the array.
_Labelled = tuple[object, Any]


def clip_grad_norm_(
    parameters: torch.Tensor | torch.nn.Module | Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scale gradients in place so that their norm is at most `max_norm`, and return the norm that they had.

    A replacement for `torch.nn.utils.clip_grad_norm_` whose norm neither overflows nor underflows. If a gradient
    holds a NaN or an Inf, nothing is changed and the norm is not finite; with `error_if_nonfinite`, a RuntimeError
    names the parameter. Pass a module or its `named_parameters()` to have it named as the model names it.
    """
    import torch

    from firstfault._numeric import gradients

    max_norm, p = _checked_settings(max_norm, norm_type)
    source = parameters.named_parameters() if isinstance(parameters, torch.nn.Module) else parameters
    labelled = _label([source] if isinstance(source, torch.Tensor) else source)
    if not labelled and isinstance(parameters, GeneratorType):
        warnings.warn("`parameters` is an empty or used-up generator, so nothing is clipped", stacklevel=2)
    found = []
    for label, parameter in labelled:
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"parameter {label!r} is a {type(parameter).__name__}, not a tensor")
        if (grad := parameter.grad) is not None and grad.numel():
            found.append((label, grad))
    grads = [grad for _, grad in found]
    with torch.no_grad():
        if not error_if_nonfinite and gradients.can_queue(grads, max_norm, p):
            return gradients.queue_clip(grads, max_norm, p, foreach)
        norms = gradients.norms(grads, p, foreach)
        if error_if_nonfinite:
            _require_finite("the gradient of parameter", found, norms)
        norm = _native.total_norm(norms, p)
        if (factor := _native.clip_factor(norm, max_norm)) is not None:
            gradients.scale(grads, factor, foreach)
        return gradients.norm_as_tensor(float(norm), grads)


def clip_norm_(
    arrays: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False, *, threads: int = 0
) -> float:
    """Scale NumPy arrays in place so that their joint norm is at most `max_norm`, and return the norm that they had.

    `arrays` is one array, a mapping of names to arrays or an iterable of arrays, in which None is passed over. The
    rest is as for `clip_grad_norm_`, and `threads` as for `scan`.
    """
    max_norm, p = _checked_settings(max_norm, norm_type)
    if threads < 0:
        raise ValueError(f"threads must be 0 or more, not {threads}")
    found = []
    for label, array in _label([arrays] if isinstance(arrays, np.ndarray) else arrays):
        if array is None:
            continue
        _require_clippable(label, array)
        if array.size:
            found.append((label, np.asarray(array)))
    native = [array.astype(array.dtype.newbyteorder("="), copy=False) for _, array in found]
    measured = [_sizes(array, p) for array in native]
    norms = _native.p_norms([values for values, _ in measured], p, threads)
    norms = [Magnitude(norm.fraction, norm.exponent + shift) for norm, (_, shift) in zip(norms, measured, strict=True)]
    if error_if_nonfinite:
        _require_finite("array", found, norms)
    norm = _native.total_norm(norms, p)
    if (factor := _native.clip_factor(norm, max_norm)) is not None:
        _native.scale([_real_view(array) for array in native], factor, threads)
        for (_, array), scaled in zip(found, native, strict=True):
            if not array.dtype.isnative:
                array[...] = scaled
    return float(norm)


def _checked_settings(max_norm: float, norm_type: float) -> tuple[float, float]:
    max_norm, p = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    if math.isnan(p):
        raise ValueError("norm_type must not be NaN")
    return max_norm, p


def _label(items: Iterable[Any]) -> list[_Labelled]:
    """Return each item once, with its label. One that was passed twice would be counted twice and scaled twice."""
    unique: dict[int, _Labelled] = {}
    pairs: Iterable[_Labelled] = items.items() if isinstance(items, Mapping) else enumerate(items)
    for label, value in pairs:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
            label, value = value
        unique.setdefault(id(value), (label, value))
    return list(unique.values())


def _require_finite(noun: str, arrays: list[_Labelled], norms: list[Magnitude]) -> None:
    bad = [(label, array, norm) for (label, array), norm in zip(arrays, norms, strict=True) if not norm.finite]
    if not bad:
        return
    label, array, norm = bad[0]
    value = "NaN" if math.isnan(norm.fraction) else "Inf"
    others = f", and {len(bad) - 1} more of the {len(arrays)} are not finite either" if len(bad) > 1 else ""
    raise RuntimeError(
        f"The total norm is non-finite, so it cannot be clipped: {noun} {label!r}, "
        f"of shape {tuple(array.shape)}, holds {value}{others}. Nothing was changed."
    )


def _require_clippable(label: object, array: Any) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"array {label!r} is a {type(array).__name__}, and only NumPy arrays can be clipped in place")
    known = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128")
    if array.dtype.name not in known:
        raise TypeError(f"array {label!r} holds {array.dtype.name}, which cannot be clipped")
    if not array.flags.writeable:
        raise ValueError(f"array {label!r} is read-only, so it cannot be clipped in place")


def _real_view(array: Any) -> Any:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def _sizes(array: Any, p: float) -> tuple[Any, int]:
    """Return real values whose p-norm, times 2 to the power of the second result, is that of the array."""
    if array.dtype.kind != "c" or p == 2:
        return _real_view(array), 0
    stats = _native.scan(_real_view(array))
    if stats.bad:
        return _real_view(array), 0
    shift = int(stats.norm > 2.0**1023)
    with np.errstate(under="ignore"):
        return np.hypot(*(np.ldexp(part.astype("float64"), -shift) for part in (array.real, array.imag))), shift
