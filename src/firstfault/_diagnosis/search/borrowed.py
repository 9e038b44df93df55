"""Remembers which JAX or TensorFlow arrays only borrow their memory, which neither framework can be asked.

The owner refuses to close or resize while such an array is alive, so an integration keeps a copy in its place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

_borrowers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note(array: object) -> None:
    """Remember that this array borrows its memory."""
    _borrowers[id(array)] = array


def borrows(array: object) -> bool:
    """Return whether this array was noted."""
    return id(array) in _borrowers


def any_borrows() -> bool:
    """Return whether any array that was noted is alive."""
    return bool(_borrowers)


def noting(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose result always borrows its memory, such as `from_dlpack`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        note(array := make(*args, **kwargs))
        return array

    return wrapper
