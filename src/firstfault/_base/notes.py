"""Keeps the values that the program adds to the context of a fault."""

from __future__ import annotations

import _thread
import os

LONGEST_TEXT = 200

# Replaced, never mutated, so that a reference to it is a snapshot.
current: dict[str, int | float | str | bool] = {}
_lock = _thread.RLock()


def note(**values: object) -> None:
    """Add values to the `context` of any later fault, as in `note(round=3, client="site-a")`. None removes one."""
    global current
    with _lock:
        merged = dict(current)
        for name, value in values.items():
            if value is None:
                merged.pop(name, None)
            else:
                merged[name] = plain_value(value)
        current = merged


def plain_value(value: object) -> int | float | str | bool:
    """Convert a value to a number or a short string. Keeping the object could keep an autograd graph alive."""
    if type(value) not in (int, float, str, bool) and getattr(value, "shape", None) == ():
        value = getattr(value, "item", lambda: value)()
    if isinstance(value, int | float):
        return value
    return str(value)[:LONGEST_TEXT]


def _unlock_in_child() -> None:
    global _lock
    _lock = _thread.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)
