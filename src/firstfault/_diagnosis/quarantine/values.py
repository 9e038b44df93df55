"""Finds the values inside a sample, whatever containers hold them."""

from __future__ import annotations

import cmath
import dataclasses
import enum
import functools
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from firstfault._base import source
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

_DEEPEST = 32


def leaves(
    value: Any, path: str = "", enclosing: tuple[int, ...] = (), shared: Collection[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each array, number and other plain value, with the expression that reaches it.

    With `shared`, which is what `shared_by` gives, objects of the user's own classes are searched too.
    """
    if (parts := _parts(value)) is None and (shared is None or (parts := _attributes(value, shared)) is None):
        yield path, _as_array(value)
    elif id(value) not in enclosing and len(enclosing) < _DEEPEST:
        for step, part in parts:
            yield from leaves(part, path + step, (*enclosing, id(value)), shared)


def shared_by(dataset: object) -> set[int]:
    """Return the ids of a dataset, the datasets inside it and their attributes, which belong to no one sample."""
    found, waiting = set[int](), [dataset]
    while waiting:
        if id(holder := waiting.pop()) not in found:
            found.add(id(holder))
            members = getattr(holder, "__dict__", {})
            waiting += [members["dataset"]] if "dataset" in members else []
            waiting += members["datasets"] if type(members.get("datasets")) is list else []
            found.update(id(part) for name, part in members.items() if name != "dataset" and type(part) is not float)
    return found


def first_bad(sample: object, allow: Collection[str], shared: Collection[int]) -> tuple[str, Stats] | None:
    """Return the path and the statistics of the first value with a NaN or an Inf that is not allowed."""
    for path, leaf in leaves(sample, shared=shared):
        stats = _stats(leaf)
        if (stats.nan and "nan" not in allow) or (stats.inf and "inf" not in allow):
            return path, stats
    return None


def _attributes(value: Any, shared: Collection[int]) -> Iterable[tuple[str, Any]] | None:
    """Return the attributes of an object of the user's own class. A library's may keep NaN to mean "not set"."""
    kind: type = type(value)
    if not _is_sample_class(kind):
        return None
    slots = [name for base in kind.__mro__ for name, part in vars(base).items() if type(part) is MemberDescriptorType]
    members = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return ((f".{name}", part) for name, part in members.items() if id(part) not in shared)


@functools.cache
def _is_sample_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_array = hasattr(kind, "__array__") or issubclass(kind, int | float | complex | str | bytes | enum.Enum | type)
    return isinstance(file, str) and source.is_users(file) and not is_array


def _parts(value: Any) -> Iterable[tuple[str, Any]] | None:
    """Return the members of a container, or None for any other object."""
    if isinstance(value, Mapping) or _is(value, "pandas", "DataFrame"):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{name}", getattr(value, name)) for name in value._fields)
    if _is(value, "pandas", "Series"):
        return _parts(value.to_numpy()) if value.dtype == object else None
    if isinstance(value, list | tuple | deque):
        return ((f"[{position}]", part) for position, part in enumerate(value))
    if _is(value, "numpy", "ndarray") or _is(value, "numpy", "void"):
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
    if _is(leaf, "numpy.ma", "MaskedArray"):
        return leaf.compressed()
    if _is(leaf, "scipy.sparse", "spmatrix") or _is(leaf, "scipy.sparse", "sparray"):
        return leaf.tocoo().data
    if _is(leaf, "pandas", "Series"):
        return leaf.to_numpy()
    if _is(leaf, "PIL.Image", "Image"):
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


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
