"""Putting tensors back into a taped call's arguments."""

from __future__ import annotations

import copy
import copyreg
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault._integrations.torch.diagnose.plan import Call, Hole
from firstfault._native import tensors_in

_DEEPEST = 12


def arguments_of(call: Call, inputs: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    holes = iter(inputs[: call.holes])
    enclosed = {each.original: tensor for each, tensor in zip(call.inputs, inputs, strict=True) if each.original}
    return _filled(call.args, holes, enclosed, 0), _filled(call.kwargs or {}, holes, enclosed, 0)


def _filled(item: Any, holes: Iterator[Tensor], enclosed: dict[int, Tensor], depth: int) -> Any:
    """Plain containers are always new; any other object is copied only if it holds one of the tensors."""
    if item is Hole:
        return next(holes)
    if isinstance(item, Tensor):
        return enclosed.get(id(item), item)
    if depth == _DEEPEST or isinstance(item, type | types.ModuleType | types.FunctionType | torch.nn.Module):
        return item

    def fill(part: Any) -> Any:
        return _filled(part, holes, enclosed, depth + 1)

    if type(item) in (tuple, list):
        return type(item)([fill(part) for part in item])
    if type(item) is dict:
        return {key: fill(part) for key, part in item.items()}
    if not enclosed or not any(id(tensor) in enclosed for tensor in tensors_in(item)):
        return item
    if isinstance(item, tuple | list):
        parts = [fill(part) for part in item]
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    clone = copy.copy(item)
    if isinstance(item, dict):
        for key, part in item.items():
            clone[key] = fill(part)
    if hasattr(item, "__dict__"):
        vars(clone).update(fill(dict(vars(item))))
    for name in copyreg._slotnames(type(item)):  # type: ignore[attr-defined]
        if hasattr(item, name):
            object.__setattr__(clone, name, fill(getattr(item, name)))
    return clone
