"""Compares a framework's tensors with the global model's, which may have other types or come from another library."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.roles import is_statistic
from firstfault._numeric.aggregation.round import inspect_update

Tensors = dict[str, Any]
# A client that trains in bfloat16 takes its difference from a rounded copy of the model.
_ROUNDING = 1 + 2**-7


def read(params: Mapping[Any, Any]) -> Tensors:
    """Turn numbers and lists of them into arrays, and leave all else as it is."""
    return {name: _read(value) for name, value in params.items()}


def _read(value: Any) -> Any:
    if callable(getattr(value, "materialize", None)):  # NVFlare can keep a tensor on disk until it is needed
        value = value.materialize()
    if isinstance(value, int | float | list | tuple | np.generic):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            return np.asarray(value)
    return value


def is_tensor(value: Any) -> bool:
    """Return whether the value is a NumPy array or a PyTorch tensor of a type that can be aggregated."""
    return (_is_torch(value) or isinstance(value, np.ndarray)) and _can_aggregate(value.dtype)


@functools.lru_cache(maxsize=64)
def _can_aggregate(dtype: Any) -> bool:
    library = np if isinstance(dtype, np.dtype) else sys.modules["torch"]
    return inspect_update([library.empty(0, dtype=dtype)]).reason is None


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_name(tensor: Any) -> str:
    """Return the name of a tensor's element type, which is the same in both libraries."""
    return str(tensor.dtype).removeprefix("torch.")


def _as_numpy(tensor: Any) -> Any:
    if not _is_torch(tensor):
        return tensor
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _like(tensor: Any, other: Any) -> Any:
    """Return the values of `tensor` in the type of `other`."""
    if type_name(tensor) == type_name(other):
        return tensor
    if _is_torch(other):
        return sys.modules["torch"].tensor(_as_numpy(tensor)).to(other.dtype)
    with np.errstate(all="ignore"):
        return _as_numpy(tensor).astype(other.dtype)


def _zeros(other: Any) -> Any:
    if _is_torch(other):
        return other.new_zeros(()).expand(other.shape)
    return np.broadcast_to(np.zeros((), other.dtype), other.shape)


def context(update: Tensors, model: Tensors, *, difference: bool) -> dict[str, Any]:
    """Return the `like` and `roles` with which to check and aggregate an update.

    `like` is the model in the update's own form, by which its masks are told from new infinities. A difference has no
    variances, as those may shrink.
    """
    like = {
        name: _like(model[name], tensor) if name in model and model[name].shape == tensor.shape else _zeros(tensor)
        for name, tensor in (update.items() if model else ())
    }
    return {"like": like or None, "roles": dict.fromkeys(update, "statistic") if difference else None}


def misfit(update: Tensors, model: Tensors) -> Reason | None:
    """Return the reason if a tensor has another shape than in the model."""
    for name, tensor in update.items():
        if name in model and model[name].shape != tensor.shape:
            shapes = f"{tuple(tensor.shape)}, against {tuple(model[name].shape)}"
            return Reason(f"{name} has shape {shapes} in the model", "shape", name)
    return None


def invalid_state(difference: Tensors, model: Tensors) -> Reason | None:
    """Return the reason if a difference takes a variance of the model below 0."""
    with np.errstate(all="ignore"):
        sums = {
            name: _as_numpy(model[name]) * _ROUNDING + _as_numpy(tensor)
            for name, tensor in difference.items()
            if is_statistic(str(name)) and name in model and model[name].shape == tensor.shape
        }
    reason = inspect_update(sums).reason if sums else None
    return reason if reason is not None and reason.kind == "state" else None


def in_common_types(updates: list[Tensors]) -> list[Tensors]:
    """Widen the updates to the same types, as the frameworks do when clients differ in precision."""
    widest = {name: _widest(update[name] for update in updates) for name in updates[0]}
    return [{name: _like(tensor, widest[name]) for name, tensor in update.items()} for update in updates]


def _widest(tensors: Iterable[Any]) -> Any:
    first, *others = {type_name(tensor): tensor for tensor in tensors}.values()
    if not others:
        return first
    dtypes = [_as_numpy(tensor[None][:0]).dtype for tensor in (first, *others)]
    empty = np.empty(0, np.result_type(*(np.float32 if dtype.kind == "V" else dtype for dtype in dtypes)))
    return sys.modules["torch"].from_numpy(empty) if _is_torch(first) else empty
