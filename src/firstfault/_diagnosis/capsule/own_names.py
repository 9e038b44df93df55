"""Keeps a capsule that holds firstfault's own functions and classes independent of the modules that define them."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from firstfault import _native

_PUBLIC = ("firstfault", "firstfault.aggregation")  # the modules that export names from private ones


def is_ours(module: str) -> bool:
    """Return whether this is the name of a module inside firstfault, in this release or another."""
    return module.startswith("firstfault.")


def is_wrapper(value: Any) -> bool:
    """Return whether this is one of our hooks around another function. A replay needs only that function."""
    is_function = type(value) is types.FunctionType
    return is_function and is_ours(value.__globals__.get("__name__", "")) and hasattr(value, "__wrapped__")


def public_module(value: Any, module: str, name: str) -> str:
    """Return the module to store a name under: for a public name of ours, the one that the user imports it from."""
    exporters = (home for home in _PUBLIC if is_ours(module) and getattr(sys.modules.get(home), name, None) is value)
    return next(exporters, module)


def locate(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    """Find an object of ours that may have moved since, or return None.

    The first release stored every name under the module that defined it, such as `firstfault.clip`.
    """
    module = _native.__name__ if module.endswith("._native") else module
    for home in (module, *_PUBLIC) if name else (module,):
        try:
            return find(home, name)
        except (ImportError, LookupError):
            continue
    return None
