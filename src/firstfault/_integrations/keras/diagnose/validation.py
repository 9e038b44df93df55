"""Finds the batch behind an exception in a step of `fit`'s validation, of which nothing was kept."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import time
from typing import Any

import keras

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.records import SECONDS_TO_SEARCH
from firstfault._integrations.keras import compat
from firstfault._integrations.keras.diagnose import exceptions
from firstfault._integrations.keras.training import Raised, Training


def explain(training: Training, error: BaseException) -> Finding | None:
    """Return the finding, if the batch is the cause. This may leave the backend in any state."""
    is_once = inspect.isgenerator(training.arguments.get("validation_data"))
    if is_once or keras.backend.backend() == "jax":  # which refuses no value
        return None
    evaluating = _evaluating(training)
    with debug.tolerate():  # the program's own data is read here
        search = functools.partial(_up_to_failure, evaluating, _batches(training))
        if batches := isolation.guarded(search):
            evaluating.last_given = batches[0] if batches[1:] else None
            answer = exceptions.explain(evaluating, Raised(id(error), batches[-1:]), error)
            return answer[0] if answer else None
    return None


def _evaluating(training: Training) -> Training:
    """Return a stand-in whose steps are those of the validation, and whose data is the validation's."""
    other, backend, model = copy.copy(training), copy.copy(training.backend), training.model

    def plain_step(batch: Any) -> None:
        model.test_step(_as_tensors(batch))

    def try_step(batch: Any) -> None:
        model.test_function([_as_tensors(batch)])

    vars(backend).update(plain_step=plain_step, try_step=plain_step if backend.has_own_code() else try_step)
    other.backend, other.batches = backend, 0
    if (given := training.arguments.get("validation_data")) is not None:
        other.data, other.is_data_for_training = keras.utils.unpack_x_y_sample_weight(given), False
    return other


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else keras.ops.convert_to_tensor(leaf), batch)


def _batches(training: Training) -> Any:
    """Return an iterator over the batches that the validation takes."""
    given = training.arguments
    if (data := given.get("validation_data")) is None:
        data = compat.train_validation_split(training.data, validation_split=given["validation_split"])[1]
    size = given.get("validation_batch_size") or given.get("batch_size")
    adapter = compat.get_data_adapter(*keras.utils.unpack_x_y_sample_weight(data), batch_size=size)
    return itertools.islice(adapter.get_numpy_iterator(), given.get("validation_steps"))


def _up_to_failure(evaluating: Training, batches: Any) -> list[Any]:
    """Return the first batch that raises, after the one before it."""
    deadline, earlier = time.monotonic() + SECONDS_TO_SEARCH, list[Any]()
    for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, batches):
        try:
            with evaluating.backend.unwatched():
                evaluating.backend.try_step(batch)
        except Exception:
            return [*earlier, batch]
        earlier = [batch]
    return []
