"""Takes an environment's last step again, in a child process, to see at which of the user's lines a value goes bad."""

from __future__ import annotations

import contextlib
import random
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firstfault._base import isolation, source

if TYPE_CHECKING:
    from firstfault._diagnosis.line_trace import Origin

_MOST_DRAWS = 128
_SECONDS = 10


class Rerun:
    """Takes one environment's step again. A healthy step pays only for a shallow copy of each layer's attributes."""

    def __init__(self, env: Any) -> None:
        layers = [env]
        while hasattr(inner := vars(layers[-1]).get("env"), "step") and inner not in layers:
            layers.append(inner)
        self.name = type(layers[-1]).__name__
        first = next((at for at, layer in enumerate(layers) if _is_users(layer)), len(layers))
        self._layers = [weakref.ref(layer) for layer in layers[first:]]
        self._attributes: list[dict[str, Any]] = []

    def remember(self) -> None:
        """Copy the attributes as they are before a step."""
        if self._layers:
            self._attributes = [vars(layer()).copy() for layer in self._layers]

    def find_origin(self, action: Any, bad_part: Callable[[Any, Any], Any]) -> Origin | None:
        """Return the line at which a step, or with no action a reset, makes the value that `bad_part` picks."""
        if not self._layers or not isolation.can_fork():
            return None
        try:
            return isolation.in_child(lambda: self._search(action, bad_part))
        except isolation.ChildFailed:
            return None

    def _search(self, action: Any, bad_part: Callable[[Any, Any], Any]) -> Origin | None:
        from firstfault._diagnosis.line_trace import LineTracer

        layers: list[Any] = [reference() for reference in self._layers]
        rewind, began = _rewinder(self._attributes), time.monotonic()
        for draws in range(_MOST_DRAWS):
            for layer, attributes in zip(layers, self._attributes, strict=True):
                vars(layer).update({name: _as_before(value) for name, value in attributes.items()})
            rewind(draws)
            tracer = LineTracer(layers, lambda result: bad_part(result[0], None if action is None else result[1]))
            result: Any = tracer.run(layers[0].reset if action is None else lambda: layers[0].step(action))
            if bad_part(result[0], None if action is None else result[1]) is not None:
                return tracer.origin
            if time.monotonic() - began > _SECONDS:
                break
        return None


def _is_users(layer: object) -> bool:
    methods: Any = (getattr(type(layer), name, None) for name in ("step", "reset", "observation", "reward"))
    return any(hasattr(method, "__code__") and source.is_users(method.__code__.co_filename) for method in methods)


def _as_before(value: Any) -> Any:
    """Return a stand-in for an attribute's earlier value, as an array that the step wrote into has changed."""
    numpy = sys.modules["numpy"]
    if type(value) is numpy.ndarray and value.dtype.kind == "f":
        return numpy.nan_to_num(value, nan=0.5, posinf=numpy.inf, neginf=-numpy.inf)
    return value


def _rewinder(attributes: list[dict[str, Any]]) -> Callable[[int], None]:
    """Return a function that sets the generators back by some draws. Saving them before each step costs too much."""
    numpy = sys.modules["numpy"]
    owned = [value for layer in attributes for value in layer.values() if isinstance(value, numpy.random.Generator)]
    states = [(generator.bit_generator, generator.bit_generator.state) for generator in owned]
    legacy, (version, words, gauss) = numpy.random.get_state(), random.getstate()

    def rewind(draws: int) -> None:
        for generator, state in states:
            generator.state = state
            with contextlib.suppress(AttributeError):
                generator.advance(-draws % 2**128)
        numpy.random.set_state((*legacy[:2], max(legacy[2] - draws, 0), *legacy[3:]))
        random.setstate((version, (*words[:-1], max(words[-1] - draws, 0)), gauss))

    return rewind
