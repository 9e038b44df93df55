"""Finds the files that a piece of Python opens."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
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


@functools.cache
def _install() -> None:
    """Add the audit hook. It cannot be removed, so it waits until a fault calls for it."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listening and not isinstance(arguments[0], int):
        _listening.get(threading.get_ident(), _listening.get(None, [])).append(os.fsdecode(arguments[0]))
