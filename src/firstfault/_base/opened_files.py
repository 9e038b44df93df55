"""The files that a piece of Python opens."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_listening = threading.local()


def files_opened_by(action: Callable[[], object]) -> list[str]:
    _install()
    _listening.paths = paths = list[str]()
    try:
        with contextlib.suppress(Exception):
            action()
    finally:
        del _listening.paths
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path) and not path.endswith((".py", ".pyc"))]


@functools.cache
def _install() -> None:
    """An audit hook cannot be removed, so none is added until a fault calls for one."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and hasattr(_listening, "paths") and not isinstance(arguments[0], int):
        _listening.paths.append(os.fsdecode(arguments[0]))
