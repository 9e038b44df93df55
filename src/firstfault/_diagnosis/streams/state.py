"""Saves the little state that decides the order of a stream's records, so that a pass can be repeated."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from typing import Any

_LONGEST_LIST = 4096
_Restore = Callable[[Any], Any]  # takes an attribute's present value, and returns the one to put in its place


class Attributes:
    """Holds the counters, random states and short lists of paths or indices among an object's attributes.

    It refers to nothing else, and so keeps none of the program's data alive.
    """

    def __init__(self, owner: object) -> None:
        saved = {name: _saved(value) for name, value in list(getattr(owner, "__dict__", {}).items())}
        self._saved = {name: restore for name, restore in saved.items() if restore is not None}

    def restore(self, owner: object) -> None:
        """Give the object these values again. Only for an isolated child."""
        for name, restore in self._saved.items():
            vars(owner)[name] = restore(vars(owner).get(name))


def _saved(value: Any) -> _Restore | None:
    kind, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
    if value is None or kind in (bool, int, float):
        return lambda _: value
    if kind is list and len(value) <= _LONGEST_LIST:
        items = value.copy()
        is_plain = all(issubclass(other, str | int | os.PathLike) for other in set(map(type, items)))
        return (lambda _: items.copy()) if is_plain else None
    if kind is random.Random:
        return _through("setstate", value.getstate())
    if torch is not None and kind is torch.Generator and value.device.type == "cpu":
        return _through("set_state", value.get_state())
    if numpy is not None and kind is numpy.ndarray:
        order = value.copy() if value.ndim == 1 and value.dtype.kind in "iu" and len(value) <= _LONGEST_LIST else None
        return None if order is None else lambda _: order.copy()
    if (generators := sys.modules.get("numpy.random")) is not None and kind is generators.RandomState:
        return _through("set_state", value.get_state(legacy=False))
    if generators is not None and kind is generators.Generator:
        return _of_bit_generator(value.bit_generator.state)
    return None


def _through(method: str, state: object) -> _Restore:
    def restore(generator: Any) -> Any:
        getattr(generator, method, bool)(state)
        return generator

    return restore


def _of_bit_generator(state: object) -> _Restore:
    def restore(generator: Any) -> Any:
        if hasattr(generator, "bit_generator"):
            generator.bit_generator.state = state
        return generator

    return restore
