"""Defines what the tape stores in a call's arguments in place of objects that it must not keep alive, and undoes it."""

from __future__ import annotations

import copy
import copyreg
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firstfault._native import tensors_in

_DEEPEST = 12


class Hole:
    """Stands where a tensor was, in a call's arguments."""


@dataclass
class Enclosed:
    """Stands for a tensor inside `Parts`, by its position among the call's enclosed tensors."""

    position: int


@dataclass
class Parts:
    """Describes an object that held borrowed memory, such as a named tuple of tensors from `torch.from_numpy`."""

    kind: type
    base: Any  # the built-in class that `kind` derives from
    items: Any
    attributes: dict[str, Any]


def assembled(item: Any, enclosed: Sequence[Tensor | None]) -> Any:
    """Rebuild the objects that the tape took apart, without running any of their code. Holes stay."""
    if type(item) is Enclosed:
        return enclosed[item.position]
    if type(item) in (tuple, list):
        return type(item)([assembled(part, enclosed) for part in item])
    if type(item) is dict:
        return {key: assembled(part, enclosed) for key, part in item.items()}
    if type(item) is not Parts:
        return item
    items = assembled(item.items, enclosed)
    made = item.base.__new__(item.kind, *([items] if item.base is tuple else []))
    if item.base is list:
        list.extend(made, items)
    for key, value in items.items() if isinstance(items, dict) else ():
        item.base.__setitem__(made, key, value)
    for name, value in assembled(item.attributes, enclosed).items():
        object.__setattr__(made, name, value)
    return made


def filled(item: Any, holes: Iterator[Tensor], enclosed: dict[int, Tensor], depth: int = 0) -> Any:
    """Return `item` with tensors in its holes. Plain containers are new; another object is copied if it holds one."""
    if item is Hole:
        return next(holes)
    if isinstance(item, Tensor):
        return enclosed.get(id(item), item)
    if depth == _DEEPEST or isinstance(item, type | types.ModuleType | types.FunctionType | torch.nn.Module):
        return item

    def fill(part: Any) -> Any:
        return filled(part, holes, enclosed, depth + 1)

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
