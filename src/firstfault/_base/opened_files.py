"""Finds the files that a piece of Python opens."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from firstfault._base.debug import tolerate

_listening = threading.local()


def files_opened_by(action: Callable[[], object]) -> list[str]:
    """Run the action, and return the data files that it opened, even if it then failed."""
    _install()
    _listening.paths = paths = list[str]()
    try:
        with tolerate():
            action()
    finally:
        del _listening.paths
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path) and not path.endswith((".py", ".pyc"))]


@functools.cache
def _install() -> None:
    """Add the audit hook. It cannot be removed, so it waits until a fault calls for it."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and hasattr(_listening, "paths") and not isinstance(arguments[0], int):
        _listening.paths.append(os.fsdecode(arguments[0]))
