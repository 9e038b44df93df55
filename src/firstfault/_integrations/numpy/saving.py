"""Once a bad value has outlived its statement, what NumPy or pickle is about to save is checked first."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_SAVERS = {"numpy": ("save", "savez", "savez_compressed", "savetxt"), "pickle": ("dump",)}


class Savers:
    def __init__(self, check: Callable[[object], None]) -> None:
        self._check = check
        self._replaced: list[tuple[object, str, object, object]] = []

    def wrap(self) -> None:
        for module, names in _SAVERS.items() if not self._replaced else ():
            for name in names if module in sys.modules else ():
                original = getattr(sys.modules[module], name)
                self._replaced.append((sys.modules[module], name, original, wrapper := self._checking(original)))
                wrapper.__module__ = module  # where pickle will look for it
                setattr(sys.modules[module], name, wrapper)

    def unwrap(self) -> None:
        while self._replaced:
            owner, name, original, wrapper = self._replaced.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def _checking(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._check((args, kwargs))
            return save(*args, **kwargs)

        return wrapper
