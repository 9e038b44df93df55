"""Copies a sample into a flat list of fields that hold only NumPy arrays, text and bytes."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import numbers
import os
import reprlib
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from firstfault._base import source
from firstfault._base.debug import tolerate

MOST_FIELDS = 2000
_MOST_BYTES = 64 << 20  # of all arrays together. One that does not fit keeps only its shape and type
_LONGEST_TEXT = 1 << 20
_DEEPEST = 12
_MOST_WORDS = 8  # a longer list of strings is one field


@dataclass
class Field:
    """Holds one value of a sample."""

    path: str  # the expression that reaches it, such as "['image']", or "" for the whole sample
    type: str
    dtype: str | None = None
    shape: list[int] | None = None
    value: Any = None  # an array of numbers, a str or bytes. None if it was not copied
    is_repr: bool = False  # `value` is the repr of an object of another sort
    is_image: bool = False  # known from its type. An array may turn out to be one by its shape


def copy_fields(sample: object, dataset: object = None, name: str = "") -> list[Field]:
    """Return a sample's fields, with paths that begin with `name`. What it shares with its dataset is left out."""
    shared = {id(dataset), *(id(part) for part in getattr(dataset, "__dict__", {}).values() if _is_object(part))}
    fields, room = [], _MOST_BYTES
    for path, leaf in itertools.islice(_leaves(sample, name, (), shared - {id(None)}), MOST_FIELDS):
        fields.append(field := Field(path, type(leaf).__name__))
        with tolerate():  # a tensor may have no memory, and an image may be damaged
            _fill(field, leaf, room)
        room -= getattr(field.value, "nbytes", 0)
    return fields


def _leaves(value: Any, path: str, enclosing: tuple[int, ...], shared: Collection[int]) -> Iterator[tuple[str, Any]]:
    parts = None
    if id(value) not in enclosing and len(enclosing) < _DEEPEST:
        with tolerate():
            parts = list(itertools.islice(_parts(value, shared), MOST_FIELDS))
    if not parts:
        yield path, value
    for step, part in parts or ():
        yield from _leaves(part, path + step, (*enclosing, id(value)), shared)


def _parts(value: Any, shared: Collection[int]) -> Iterable[tuple[str, Any]]:
    """Return the members of a container, and none for a single value or a list of numbers."""
    if _is(value, "pandas", "DataFrame"):
        columns = ((key, part.iloc[0] if len(part) == 1 else part.to_numpy()) for key, part in value.items())
        return ((f"[{key!r}]", part) for key, part in columns)
    if isinstance(value, Mapping) or _is(value, "pandas", "Series"):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{name}", getattr(value, name)) for name in value._fields)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return ((f"[{name!r}]", value[name]) for name in value.dtype.names)
    if isinstance(value, list) and len(value) > _MOST_WORDS and all(type(item) is str for item in value):
        return ()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.ndim:
        return ((f"[{position}]", part) for position, part in enumerate(value))
    if isinstance(value, tuple) or (isinstance(value, list | deque) and not _holds_numbers(value)):
        return ((f"[{position}]", part) for position, part in enumerate(value))
    if isinstance(value, type):
        return ()
    if dataclasses.is_dataclass(value):
        return ((f".{entry.name}", getattr(value, entry.name, None)) for entry in dataclasses.fields(value))
    if hasattr(type(value), "to_dict") and hasattr(type(value), "keys"):  # a graph, or a dictionary of tensors
        return _parts(value.to_dict(), shared)
    if isinstance(value, SimpleNamespace) or (_is_object(value) and _is_users(type(value))):
        kinds = type(value).__mro__
        slots = [name for base in kinds for name, part in vars(base).items() if type(part) is MemberDescriptorType]
        members = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        return ((f".{name}", part) for name, part in members.items() if id(part) not in shared and name[:2] != "__")
    return ()


def _holds_numbers(items: Any) -> bool:
    """Return whether a list holds only numbers, or only lists of numbers that are of one length."""
    if all(isinstance(item, numbers.Real) for item in items):
        return len(items) > 0
    is_even = all(type(item) is list and len(item) == len(items[0]) for item in items)
    return is_even and all(map(_holds_numbers, items))


def _fill(field: Field, leaf: Any, room: int) -> None:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU" and not leaf.ndim:
        leaf = leaf.item()
    if isinstance(leaf, os.PathLike):
        leaf = os.fspath(leaf)
    if isinstance(leaf, str | bytes | bytearray) and not isinstance(leaf, enum.Enum):
        start = leaf[:_LONGEST_TEXT]
        field.shape, field.value = [len(leaf)], "".join(start) if isinstance(start, str) else bytes(start)
    elif _is(leaf, "PIL.Image", "Image"):
        field.type, field.dtype, field.shape, field.is_image = "Image", leaf.mode, [leaf.height, leaf.width], True
        field.shape += [bands] if (bands := len(leaf.getbands())) > 1 else []
        if leaf.height * leaf.width * 4 <= room:
            is_direct = leaf.mode in ("L", "RGB", "RGBA", "F") or leaf.mode.startswith("I")
            field.value = np.array(leaf if is_direct else leaf.convert("RGB"))
    elif not (_is_numeric(leaf) and _fill_array(field, leaf, room)):
        shortener = reprlib.Repr()
        shortener.maxother = shortener.maxlong = shortener.maxlist = 200
        field.value, field.is_repr, field.shape = shortener.repr(leaf), True, None


def _is_numeric(leaf: Any) -> bool:
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array or (isinstance(leaf, int | float | complex | list | deque) and not isinstance(leaf, enum.Enum))


def _fill_array(field: Field, leaf: Any, room: int) -> bool:
    """Copy an array of any framework, a number or a list of numbers. Return False if it holds something else."""
    if isinstance(leaf, list | deque) and not _holds_numbers(leaf):
        return False
    if hasattr(leaf, "dtype"):
        field.dtype = str(getattr(leaf.dtype, "name", leaf.dtype)).removeprefix("torch.")
        field.shape = [int(length) for length in leaf.shape]
        if np.prod(field.shape, dtype=float) * getattr(leaf.dtype, "itemsize", 4) > room:
            return True
    if _is(leaf, "torch", "Tensor"):
        leaf = leaf.detach().cpu()
        leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_dense().resolve_conj().resolve_neg()
        leaf = (leaf.float() if leaf.is_floating_point() and leaf.element_size() < 4 else leaf).numpy()
    array = np.array(leaf.toarray() if hasattr(leaf, "toarray") else leaf)
    if "float" in array.dtype.name and (array.dtype.kind != "f" or array.dtype.itemsize == 1):  # as bfloat16 is
        array = array.astype(np.float32)
    if array.dtype.kind == "O" and not array.ndim and isinstance(text := array.item(), bytes):  # a tf.string
        field.shape, field.value = [len(text)], text[:_LONGEST_TEXT]
        return True
    if array.dtype.kind not in "biufc":
        return False
    field.shape, field.value = list(array.shape), array if array.nbytes <= room else None
    return True


def _is_object(value: object) -> bool:
    plain = int | float | complex | str | bytes | enum.Enum | type
    return not isinstance(value, plain) and not hasattr(type(value), "__array__")


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (isinstance(file, str) and source.is_users(file))


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
