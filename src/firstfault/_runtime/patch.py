"""Replaces a function of a framework with a wrapper, and reports it if that function is gone."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from firstfault._base import debug
from firstfault._base.import_hook import FrameworkImports
from firstfault._runtime.guard import guard

Function = Callable[..., Any]
Undo = Callable[[], None]


def patch(owner: object, name: str, wrap: Callable[[Any], Any], *, optional: bool = False) -> Undo:
    """Set `owner.name` to `wrap(original)`, and return a function that puts the original back.

    A wrapper that is a function takes the original's name, docstring and signature. A target that is missing is listed
    in `coverage.unwatched`, unless it is `optional`: one that some supported version is known to lack.
    """
    target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if (original := getattr(owner, name, None)) is None:
        debug.log(f"{target} is missing")
        if not optional:
            _report_missing(target)
        return lambda: None
    replacement = wrap(original)
    if isinstance(replacement, FunctionType) and replacement is not original:
        functools.update_wrapper(replacement, original)
    setattr(owner, name, replacement)
    debug.log(f"patched {target}")

    def undo() -> None:
        if getattr(owner, name, None) is replacement:  # else another library has wrapped ours
            setattr(owner, name, original)

    return undo


def when_imported(name: str, hook: Callable[[ModuleType], object]) -> None:
    """Call `hook` with the module as soon as the program has imported it, which may be now."""
    FrameworkImports(lambda _: guard(name).call(hook, sys.modules[name]), (name,)).install()


def _report_missing(target: str) -> None:
    from firstfault._runtime import process

    what = f"calls of {target} (the installed version has no such function)"
    if debug.raises():
        raise AttributeError(what)
    if (session := process.current()) is not None:
        session.unwatched(what, "missing-hook")
