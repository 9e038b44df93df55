"""Finds the files that a piece of Python opens, and has it read others in their place."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from firstfault._base.debug import tolerate

_listening: dict[int | None, list[str]] = {}  # by thread, or under None for all


def files_opened_by(action: Callable[[], object], *, every_thread: bool = False) -> list[str]:
    """Run the action, and return the data files that it opened, even if it then failed.

    `every_thread` is for an isolated child, in which any other thread is one that the action has started.
    """
    _install()
    thread = None if every_thread else threading.get_ident()
    _listening[thread] = paths = list[str]()
    try:
        with tolerate():
            action()
    finally:
        _listening.pop(thread, None)
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path) and not path.endswith((".py", ".pyc"))]


@contextlib.contextmanager
def redirected(target: Callable[[Any], Any]) -> Iterator[None]:
    """Make Python's `open` read `target(path)` in place of each path. Only for an isolated child."""
    original = builtins.open

    def redirecting(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read = isinstance(file, str | os.PathLike) and "r" in mode and "+" not in mode
        return original(target(file) if is_read else file, mode, *args, **kwargs)

    # Modules such as tarfile and bz2 have their own names for it, and so has the pathlib of Python 3.10.
    spaces = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
    names = [(space, name) for space in spaces for name, value in list(space.items()) if value is original]
    if sys.version_info < (3, 11):
        names.append((vars(pathlib._normal_accessor), "open"))
    for space, name in names:
        space[name] = redirecting
    try:
        yield
    finally:
        for space, name in names:
            space[name] = original


@functools.cache
def _install() -> None:
    """Add the audit hook. It cannot be removed, so it waits until a fault calls for it."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listening and not isinstance(arguments[0], int):
        _listening.get(threading.get_ident(), _listening.get(None, [])).append(os.fsdecode(arguments[0]))
