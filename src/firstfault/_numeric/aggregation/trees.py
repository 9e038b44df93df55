"""Flattens nested mappings and lists into named leaves, and back. The parts of a name are joined by slashes."""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._numeric.aggregation import leaves as _leaves
from firstfault._numeric.aggregation.outcome import Reason

Form = tuple[_leaves.Shape, str]


def is_module(value: object) -> bool:
    """Return whether the value is a PyTorch module."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_model(value: object) -> bool:
    """Return whether the value is a PyTorch module, or a Keras model or layer."""
    layers = getattr(sys.modules.get("keras"), "layers", None)  # any folder named keras can be imported
    return is_module(value) or isinstance(value, getattr(layers, "Layer", ()))


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(tree, list | tuple):
        return zip(tree._fields, tree, strict=True) if hasattr(tree, "_fields") else enumerate(tree)
    return tree.items() if not hasattr(type(tree), "shape") and isinstance(tree, Mapping) else None


def _collect(children: Iterable[tuple[Any, Any]], prefix: str, found: list[tuple[str, Any]]) -> None:
    for key, child in children:
        below = _children(child)
        if below is None:
            found.append((f"{prefix}{key}", child))
        else:
            _collect(below, f"{prefix}{key}/", found)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Return each leaf with its name. A lone array is named as the first of a list."""
    found: list[tuple[str, Any]] = []
    children = _children(tree)
    _collect([(0, tree)] if children is None else children, "", found)
    return found


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Return the same containers with each leaf changed, in the order of `named_leaves`."""
    children = _children(tree)
    if children is None:
        return change(tree)
    items = {key: mapped(child, change) for key, child in children}
    if isinstance(tree, list):
        return list(items.values())
    if isinstance(tree, tuple):
        return type(tree)(*items.values()) if hasattr(tree, "_fields") else tuple(items.values())
    if isinstance(tree, OrderedDict):
        ordered = OrderedDict(items)
        # PyTorch keeps each layer's version here, and reads a state without it as an old one.
        vars(ordered).update({name: value for name, value in vars(tree).items() if name == "_metadata"})
        return ordered
    try:
        return type(tree)(items)
    except (TypeError, ValueError):
        return items


def label(name: str) -> str:
    """Return a tensor's name as a sentence gives it."""
    return f"tensor {name}" if name.replace("/", "").isdigit() else name


@dataclass
class Flat:
    """Holds an update, or a model, in arrays that the engine can read."""

    tree: Any
    arrays: dict[str, Any]
    forms: dict[str, Form]


def flatten(update: Any) -> Flat | Reason:
    """Return the update's arrays by name, or why they cannot be read."""
    tree = update.state_dict() if is_module(update) else update.get_weights() if is_model(update) else update
    if type(tree) in (dict, OrderedDict, list):
        named = {f"{key}": leaf for key, leaf in _children(tree) or ()}
        if len(named) == len(tree) and (plain := _leaves.forms_if_plain(named)):
            return Flat(tree, named, plain)
    try:
        leaves = named_leaves(tree)
    except RecursionError:
        return Reason("it is nested without end", "names")
    arrays, forms = {}, {}
    for name, leaf in leaves:
        try:
            arrays[name], shape, dtype = _leaves.read(leaf)
        except _leaves.UnreadableError as error:
            return Reason(f"it {error}", "type") if leaf is tree else Reason(f"{label(name)} {error}", "type", name)
        forms[name] = shape, dtype
    if len(arrays) < len(leaves):
        ((name, _),) = Counter(name for name, _ in leaves).most_common(1)
        return Reason(f"two of its tensors are named {name}", "names", name)
    return Flat(tree, arrays, forms) if arrays else Reason("it holds no tensor", "names")


class Template:
    """Remembers an update's containers and array types, but none of its arrays, to give them to a result."""

    def __init__(self, flat: Flat, order: list[str]) -> None:
        """Take the update's own names in the `order` in which the engine takes its arrays."""
        leaves = dict(named_leaves(flat.tree))
        self.moulds = [_leaves.Mould.of(leaves[name], flat.arrays[name]) for name in order]
        places = {name: place for place, name in enumerate(order)}
        in_tree_order = (places[name] for name in leaves)
        self._skeleton = mapped(flat.tree, lambda _: next(in_tree_order))

    def empty(self) -> list[Any]:
        """Return new arrays for the engine to write."""
        return [mould.empty() for mould in self.moulds]

    def copies(self, arrays: list[Any]) -> list[Any]:
        """Return such arrays, filled from these."""
        filled = self.empty()
        for source, target in zip(arrays, filled, strict=True):
            _native.copy_array(source, target)
        return filled

    def fill(self, arrays: list[Any]) -> Any:
        """Return the result, which takes over the arrays that `empty` or `copies` gave."""
        return mapped(self._skeleton, lambda place: self.moulds[place].cast(arrays[place]))
