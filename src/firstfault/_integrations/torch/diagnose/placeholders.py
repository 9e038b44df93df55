"""What the tape puts into a call's arguments in place of the objects that it must not keep alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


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
