"""The arrays and weights in Flower's messages, read in place."""

from __future__ import annotations

import collections
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy

from firstfault._diagnosis.federation.screening import Update, guess_names
from firstfault._integrations.flower.errors import shortened
from firstfault._store.rounds import Arrays, Stage

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_WEIGHT_KEYS = ("num-examples", "num_examples")
_ROUND_KEYS = ("server-round", "server_round")


def view(data: bytes) -> Any | None:
    """None unless these are the .npy bytes of an array."""
    stream = io.BytesIO(data)
    try:
        shape, fortran, dtype = _HEADERS[npy.read_magic(stream)](stream)
        return np.frombuffer(data, dtype, math.prod(shape), stream.tell()).reshape(shape, order="F" if fortran else "C")
    except (KeyError, ValueError):
        return None


def views(items: Iterable[tuple[str, bytes]]) -> Arrays | None:
    """Those that hold numbers. None if any cannot be read, as when they are compressed or encrypted."""
    arrays = {name: view(data) for name, data in items}
    if any(array is None for array in arrays.values()):
        return None
    return {name: array for name, array in arrays.items() if array is not None and array.dtype.kind in "biufc"}


def of_record(record: Mapping[str, Any]) -> Arrays | None:
    return views((name, array.data) for name, array in record.items() if array.data)


def of_parameters(parameters: Any) -> Arrays | None:
    return views((str(position), data) for position, data in enumerate(parameters.tensors))


def of_model(model: Any) -> Arrays | None:
    """Of an ArrayRecord, or of the older API's Parameters."""
    if model is None:
        return None
    return of_parameters(model) if hasattr(model, "tensors") else of_record(model)


def of_message(message: Any) -> Arrays | None:
    """Names in any record but the first carry that record's key."""
    if not message.has_content():
        return None
    found: Arrays = {}
    for position, (key, record) in enumerate(message.content.array_records.items()):
        if (arrays := of_record(record)) is None:
            return None
        found |= {f"{key}/{name}" if position else name: array for name, array in arrays.items()}
    return found


def update_of(reply: Any, strategy: Any = None) -> Update | None:
    """Of a Message, or of the older API's pair of a proxy and a FitRes. None for an error, or if it cannot be read."""
    if isinstance(reply, tuple):
        arrays, weight = of_parameters(reply[1].parameters), reply[1].num_examples
    else:
        arrays = of_message(reply)
        weight = None if arrays is None else _weight(reply, strategy)
    return (
        None if arrays is None else Update(node_of(reply), arrays, weight if isinstance(weight, int | float) else None)
    )


def paired(replies: Iterable[Any], strategy: Any = None) -> list[tuple[Any, Update | None]]:
    """Each reply with its update. A reply with no tensors is an update only beside one that has some."""
    pairs = [(reply, update_of(reply, strategy)) for reply in replies]
    return pairs if any(update and update.arrays for _, update in pairs) else [(reply, None) for reply, _ in pairs]


def is_unreadable(reply: Any) -> bool:
    return (isinstance(reply, tuple) or reply.has_content()) and update_of(reply) is None


def refusal_in(reply: Any) -> str | None:
    """The older API's clients can answer with a status in place of an error."""
    status = reply.content.config_records.get("fitres.status")
    return shortened(f"it gave the status {status['code']}, {status['message']}") if status and status["code"] else None


def node_of(reply: Any) -> str:
    return str(reply[0].cid if isinstance(reply, tuple) else reply.metadata.src_node_id)


def layers(strategy: Any) -> list[Any]:
    """A strategy, and those that it wraps."""
    found: list[Any] = []
    while strategy is not None and not any(strategy is each for each in found):
        found.append(strategy)
        strategy = getattr(strategy, "strategy", None)
    return found


def _weight(reply: Any, strategy: Any) -> Any:
    keys = [each.weighted_by_key for each in layers(strategy) if hasattr(each, "weighted_by_key")] or _WEIGHT_KEYS
    return next((each[key] for each in reply.content.metric_records.values() for key in keys if key in each), None)


def names_for(updates: Sequence[Update]) -> dict[str, str]:
    """Better names for tensors that have only positions, if most of the updates suggest them."""
    listed = [each.arrays for each in updates if list(each.arrays) == list(map(str, range(len(each.arrays))))]
    guesses = collections.Counter(tuple(guess_names(list(arrays.values()))) for arrays in listed)
    names = next((guess for guess, count in guesses.items() if 2 * count > len(updates)), ())
    return {str(position): name for position, name in enumerate(names) if name != str(position)}


def renamed(arrays: Arrays, names: Mapping[str, str]) -> Arrays:
    return {names.get(name, name): array for name, array in arrays.items()}


def stage_of(message: Any) -> Stage | None:
    category = message.metadata.message_type.partition(".")[0]
    return "train" if category == "train" else "evaluate" if category == "evaluate" else None


def round_of(message: Any) -> int | None:
    configs = message.content.config_records.values() if message.has_content() else ()
    stated = [config[key] for config in configs for key in _ROUND_KEYS if key in config]
    return next((int(each) for each in map(str, [message.metadata.group_id, *stated]) if each.isdecimal()), None)
