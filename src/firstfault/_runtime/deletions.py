"""Calls an integration before a `with` or `finally` block deletes the data that an exception may be about."""

from __future__ import annotations

import shutil
import sys
import traceback
from collections.abc import Callable
from typing import Any

from firstfault._base import source
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, patch

MOST_EXAMINED = 2  # in a run, as a program that catches these exceptions has to wait for each


def before_deleting(examine: Callable[[Exception], object]) -> None:
    """Have `shutil.rmtree`, which a TemporaryDirectory also calls, first pass on the exception that is in flight."""

    def wrap(remove: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if isinstance(error := sys.exc_info()[1], Exception):
                frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
                with guard(), source.as_called_from(reversed(frames)):
                    examine(error)
            return remove(*args, **kwargs)

        return wrapper

    patch(shutil, "rmtree", wrap)
