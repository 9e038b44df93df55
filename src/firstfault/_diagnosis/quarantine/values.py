"""Finds the values inside a sample, whatever containers hold them."""

from __future__ import annotations

import ast
import cmath
import dataclasses
import enum
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from firstfault._base import debug, source
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

_DEEPEST = 32


def leaves(
    value: Any, path: str = "", enclosing: tuple[int, ...] = (), shared: Collection[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each array, number and other plain value, with the expression that reaches it.

    With `shared`, which is what `shared_by` gives, objects of the user's own classes are searched too.
    """
    if (parts := members(value, shared)) is None:
        yield path, _as_array(value)
    elif id(value) not in enclosing and len(enclosing) < _DEEPEST:
        for step, part in parts:
            yield from leaves(part, path + step, (*enclosing, id(value)), shared)


def members(value: Any, shared: Collection[int] | None) -> Iterable[tuple[str, Any]] | None:
    """Return what a container holds, each with the step that reaches it, or None for a single value."""
    parts = _parts(value)
    return _attributes(value, shared) if parts is None and shared is not None else parts


def getter(path: str) -> Callable[[Any], Any]:
    """Return a function that takes the field at this path from a sample. Raise ValueError if it is no path."""
    steps: list[Callable[[Any], Any]] = []
    try:
        node = ast.parse(f"sample{path}", mode="eval").body
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                steps.insert(0, operator.attrgetter(node.attr))
            else:
                steps.insert(0, operator.itemgetter(ast.literal_eval(node.slice)))
            node = node.value
        if isinstance(node, ast.Name) and node.id == "sample":
            return lambda sample: functools.reduce(lambda value, step: step(value), steps, sample)
    except (SyntaxError, ValueError):
        pass
    raise ValueError(f"sample{path[:80]} is not a field such as sample['label'] or sample[1]")


def as_numpy(value: Any) -> Any:
    """Return numbers, an image or an array of any framework as a NumPy array, and None for anything else."""
    import numpy

    with debug.tolerate():  # a ragged list, or a tensor with no memory
        if is_a(value, "torch", "Tensor"):
            value = value.detach().cpu().to_dense()
            value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
        if (array := numpy.asarray(_as_array(value))).dtype.kind != "O":
            return array
    return None


def shared_by(dataset: object) -> set[int]:
    """Return the ids of a dataset, the datasets inside it and their attributes, which belong to no one sample."""
    found, waiting = set[int](), [dataset]
    while waiting:
        if id(holder := waiting.pop()) not in found:
            found.add(id(holder))
            held = getattr(holder, "__dict__", {})
            waiting += [held["dataset"]] if "dataset" in held else []
            waiting += held["datasets"] if type(held.get("datasets")) is list else []
            found.update(id(part) for name, part in held.items() if name != "dataset" and type(part) is not float)
    return found


def first_bad(sample: object, allow: Collection[str], shared: Collection[int]) -> tuple[str, Stats] | None:
    """Return the path and the statistics of the first value with a NaN or an Inf that is not allowed."""
    return next(all_bad(sample, allow, shared), None)


def all_bad(sample: object, allow: Collection[str], shared: Collection[int]) -> Iterator[tuple[str, Stats]]:
    """Yield the path and the statistics of each value with a NaN or an Inf that is not allowed."""
    for path, leaf in leaves(sample, shared=shared):
        stats = _stats(leaf)
        if (stats.nan and "nan" not in allow) or (stats.inf and "inf" not in allow):
            yield path, stats


def _attributes(value: Any, shared: Collection[int]) -> Iterable[tuple[str, Any]] | None:
    """Return the attributes of an object of the user's own class. A library's may keep NaN to mean "not set"."""
    kind: type = type(value)
    if not _is_sample_class(kind):
        return None
    slots = [name for base in kind.__mro__ for name, part in vars(base).items() if type(part) is MemberDescriptorType]
    held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return ((f".{name}", part) for name, part in held.items() if id(part) not in shared)


@functools.cache
def _is_sample_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_array = hasattr(kind, "__array__") or issubclass(kind, int | float | complex | str | bytes | enum.Enum | type)
    return isinstance(file, str) and source.is_users(file) and not is_array


def _parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    """Return the members of a container, or None for any other object."""
    if isinstance(value, Mapping) or is_a(value, "pandas", "DataFrame"):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{name}", getattr(value, name)) for name in value._fields)
    if is_a(value, "pandas", "Series"):
        return _parts(value.to_numpy()) if value.dtype == object else None
    if isinstance(value, list | tuple | deque):
        return ((f"[{position}]", part) for position, part in enumerate(value))
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "void"):
        if value.dtype.names:
            return ((f"[{name!r}]", value[name]) for name in value.dtype.names)
        return _parts(value.ravel().tolist()) if value.dtype == object else None
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    if isinstance(value, SimpleNamespace):
        return ((f".{name}", part) for name, part in vars(value).items())
    if hasattr(type(value), "to_dict") and hasattr(type(value), "keys"):  # a graph, or a dictionary of tensors
        return _parts(value.to_dict())
    return None


def _as_array(leaf: Any) -> Any:
    if is_a(leaf, "numpy.ma", "MaskedArray"):
        return leaf.compressed()
    if is_a(leaf, "scipy.sparse", "spmatrix") or is_a(leaf, "scipy.sparse", "sparray"):
        return leaf.tocoo().data
    if is_a(leaf, "pandas", "Series"):
        return leaf.to_numpy()
    if is_a(leaf, "PIL.Image", "Image"):
        leaf.load()  # an image is decoded only now, which is when a damaged one fails
        return sys.modules["numpy"].asarray(leaf) if "numpy" in sys.modules else leaf.tobytes()
    return leaf


def _stats(leaf: Any) -> Stats:
    if isinstance(leaf, float | complex):
        return Stats(1, nan=int(cmath.isnan(leaf)), inf=int(cmath.isinf(leaf)))
    if leaf is None or isinstance(leaf, int | str | bytes):
        return Stats()
    try:
        return scan(leaf, threads=1)
    except TypeError:  # it holds no numbers
        return Stats()


def is_a(value: object, module: str, name: str) -> bool:
    """Return whether a value is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
