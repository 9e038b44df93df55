"""Reads the arrays and weights in Flower's messages and records, in place."""

from __future__ import annotations

import collections
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy

from firstfault._diagnosis.federation.screening import Update, guess_names
from firstfault._store.rounds import Arrays, Stage

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_WEIGHT_KEYS = ("num-examples", "num_examples")
_ROUND_KEYS = ("server-round", "server_round")


def _view(data: bytes) -> Any | None:
    """Return the array that these .npy bytes hold, or None if they are something else."""
    stream = io.BytesIO(data)
    try:
        shape, fortran, dtype = _HEADERS[npy.read_magic(stream)](stream)
        return np.frombuffer(data, dtype, math.prod(shape), stream.tell()).reshape(shape, order="F" if fortran else "C")
    except (KeyError, ValueError):
        return None


def _views(items: Iterable[tuple[str, bytes]]) -> Arrays | None:
    """Return the arrays of numbers, or None if any cannot be read, as when it is compressed or encrypted."""
    arrays = {name: _view(data) for name, data in items}
    if any(array is None for array in arrays.values()):
        return None
    return {name: array for name, array in arrays.items() if array is not None and array.dtype.kind in "biufc"}


def of_model(model: Any) -> Arrays | None:
    """Return the arrays of an ArrayRecord, or of the older API's Parameters."""
    if hasattr(model, "tensors"):
        return _views((str(position), data) for position, data in enumerate(model.tensors))
    return None if model is None else _views((name, array.data) for name, array in model.items() if array.data)


def of_message(message: Any) -> Arrays | None:
    """Return the arrays of a message. Names in any record but the first carry that record's key."""
    if not message.has_content():
        return None
    found: Arrays = {}
    for position, (key, record) in enumerate(message.content.array_records.items()):
        if (arrays := of_model(record)) is None:
            return None
        found |= {f"{key}/{name}" if position else name: array for name, array in arrays.items()}
    return found


def update_of(reply: Any, strategy: Any = None) -> Update | None:
    """Return the update in a Message, or in the older API's (proxy, FitRes). None if it has none to read."""
    if isinstance(reply, tuple):
        arrays, weight = of_model(reply[1].parameters), reply[1].num_examples
    else:
        arrays = of_message(reply)
        weight = None if arrays is None else _weight(reply, strategy)
    node = str(reply[0].cid if isinstance(reply, tuple) else reply.metadata.src_node_id)
    return None if arrays is None else Update(node, arrays, weight if isinstance(weight, int | float) else None)


class Replies:
    """Holds a round's replies with their updates, whose tensors are under `names` or else the best that are known."""

    def __init__(self, replies: Iterable[Any], strategy: Any = None, names: Mapping[str, str] | None = None) -> None:
        self._pairs = [(reply, update_of(reply, strategy)) for reply in replies]
        self.all_read = all(update or not (isinstance(r, tuple) or r.has_content()) for r, update in self._pairs)
        if not any(update and update.arrays for _, update in self._pairs):  # then the round is not about tensors
            self._pairs = [(reply, None) for reply, _ in self._pairs]
        self.updates = [update for _, update in self._pairs if update is not None]
        self.names = _names_for(self.updates) if names is None else names
        for update in self.updates:
            update.arrays = renamed(update.arrays, self.names)

    def keeping(self, updates: Iterable[Update]) -> list[Any]:
        """Return the replies that hold these updates, and those that hold none."""
        nodes = {update.node for update in updates}
        return [reply for reply, update in self._pairs if update is None or update.node in nodes]


def layers(strategy: Any) -> list[Any]:
    """Return a strategy, and those that it wraps."""
    found: list[Any] = []
    while strategy is not None and not any(strategy is layer for layer in found):
        found.append(strategy)
        strategy = getattr(strategy, "strategy", None)
    return found


def _weight(reply: Any, strategy: Any) -> Any:
    keys = [layer.weighted_by_key for layer in layers(strategy) if hasattr(layer, "weighted_by_key")] or _WEIGHT_KEYS
    records = reply.content.metric_records.values()
    return next((metrics[key] for metrics in records for key in keys if key in metrics), None)


def _names_for(updates: Sequence[Update]) -> dict[str, str]:
    """Return better names for tensors that have only positions, if most of the updates suggest them."""
    listed = [one.arrays for one in updates if list(one.arrays) == list(map(str, range(len(one.arrays))))]
    guesses = collections.Counter(tuple(guess_names(list(arrays.values()))) for arrays in listed)
    names = next((guess for guess, count in guesses.items() if 2 * count > len(updates)), ())
    return {str(position): name for position, name in enumerate(names) if name != str(position)}


def renamed(arrays: Arrays, names: Mapping[str, str]) -> Arrays:
    """Return the arrays under their new names."""
    return {names.get(name, name): array for name, array in arrays.items()}


def stage_of(message: Any) -> Stage | None:
    """Return whether a message is for training or for evaluation, or None if it is for neither."""
    category = message.metadata.message_type.partition(".")[0]
    return "train" if category == "train" else "evaluate" if category == "evaluate" else None


def round_of(message: Any) -> int | None:
    """Return the round that a message states, if it does."""
    configs = message.content.config_records.values() if message.has_content() else ()
    stated = [config[key] for config in configs for key in _ROUND_KEYS if key in config]
    return next((int(text) for text in map(str, [message.metadata.group_id, *stated]) if text.isdecimal()), None)
