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
    if inspect.isgenerator(training.arguments.get("validation_data")):  # it cannot be read again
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
    other, backend = copy.copy(training), copy.copy(training.backend)
    try_step = functools.partial(backend.test_step, compiled=not backend.has_own_code())
    vars(backend).update(plain_step=backend.test_step, try_step=try_step, _takes_several=False)
    other.backend, other.batches = backend, 0
    if (given := training.arguments.get("validation_data")) is not None:
        other.data, other.is_data_for_training = keras.utils.unpack_x_y_sample_weight(given), False
    return other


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
