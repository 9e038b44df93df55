"""Tells whose a class, an attribute or a function is: the user's, a framework's or another library's."""

from __future__ import annotations

import argparse
import contextlib
import dis
import enum
import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from firstfault._base import source

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_FRAMEWORKS = ("torch", "keras", "jax", "jaxlib", "flax", "optax", "optree", "equinox", "tensorflow", "numpy")
_NUMERIC = (*_FRAMEWORKS, "ml_dtypes", "scipy", "sklearn", "builtins", "typing", "collections", "functools")


@functools.cache
def inherited_attributes(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attributes that a class's bases use: those from frameworks, and those from other libraries."""
    of_framework, of_library = set[str](), set[str]()
    for base in kind.__mro__:
        if not is_users(base) and base not in NAMESPACES and _package(base) not in ("builtins", "abc", "typing"):
            (of_framework if _package(base) in _FRAMEWORKS else of_library).update(_attributes_used(base))
    return frozenset(of_framework), frozenset(of_library)


@functools.cache
def is_users(kind: type) -> bool:
    """Return whether the user's code defines this class."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (isinstance(file, str) and source.is_users(file))


def is_numeric(kind: type) -> bool:
    """Return whether this class is one of Python's containers, or comes from a framework or a numerical library."""
    return _package(kind) in _NUMERIC


def is_opaque(value: Any) -> bool:
    """Return whether this is a library's object that may hold text in a form of its own, as a database client does."""
    kind: type = type(value)
    if _package(kind) == "numpy":
        return getattr(getattr(value, "dtype", None), "kind", "f") in ("O", "S", "U", "T")
    if is_users(kind) or issubclass(kind, (*NAMESPACES, Mapping, enum.Enum, type)) or hasattr(kind, "to_dict"):
        return _package(kind) == "pandas"
    return not any(map(is_numeric, kind.__mro__[:-1]))


def may_read_settings(code: types.CodeType) -> bool:
    """Return whether this is a library's function. Python and the frameworks know none of the user's keys."""
    homes = [getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS]
    is_frameworks = code.co_filename.startswith(tuple(os.path.dirname(home) + os.sep for home in homes if home))
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not is_frameworks and not source.is_internal(code.co_filename)


def code_of(value: Any) -> types.CodeType | None:
    """Return the code of a function or a property, without its decorators."""
    value = value.fget if type(value) is property else value
    with contextlib.suppress(ValueError):
        if type(value) in (types.FunctionType, staticmethod, classmethod):
            value = inspect.unwrap(getattr(value, "__func__", value))
            return value.__code__ if type(value) is types.FunctionType else None
    return None


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.cache
def _attributes_used(kind: type) -> frozenset[str]:
    """Return the members and fields of a class, and whatever its methods take from `self`."""
    codes = filter(None, map(code_of, vars(kind).values()))
    fields = vars(kind).get("__annotations__", ())
    return frozenset([*vars(kind), *(fields if type(fields) is dict else ()), *itertools.chain(*map(_of_self, codes))])


def _of_self(code: types.CodeType) -> Iterator[str]:
    instructions = (step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "COPY"))
    for first, second in itertools.pairwise(instructions):
        loaded = first.argval[-1] if type(first.argval) is tuple and first.argval else first.argval
        if type(loaded) is str and loaded == "self" and type(second.argval) is str:
            yield from [second.argval] * second.opname.endswith(("_ATTR", "_METHOD", "_CONST"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _of_self(inner)
