"""Keeps the history of one model's steps, which shows when a run began to blow up."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from firstfault import _native
from firstfault._diagnosis.handwritten.trainings import LocalTraining
from firstfault._diagnosis.search.zero_gradients import ClipReplays
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.step_window import StepCall
from firstfault._native import Divergence, History
from firstfault._numeric.arrays import scan

_MOST_MEASURED = 4096
_UNKNOWN = np.array(math.nan)


class Observations(NamedTuple):
    """Describes some calls, with an item for each: its loss, and the typical size and the shape of its first input."""

    batches: list[int]
    losses: list[float]
    scales: list[float]
    shapes: list[tuple[int, ...]]


class ModelProgress:
    """Holds what is known of one model's training, across calls of `fit`."""

    def __init__(self) -> None:
        self.cost = self.check_cost = math.inf  # of a snapshot and of a window's check, in seconds
        self.wasted = 0  # steps in a row that changed no weight
        self.probes = 0  # diagnoses that may have shown nothing
        self.last_checked = 0  # the steps between the last two checks
        self.clip_replays = ClipReplays()
        self.has_stalled = self.has_updated = False
        self.has_room: bool | None = None
        self.local_training: LocalTraining | None = None
        self._last = -1
        self._last_set: list[float] = []
        self._is_repeat = False  # an earlier client has begun from the same weights
        self._is_fresh = True  # no step has been taken since they were set
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far, as when they have led to damage: a later fault is not their doing."""
        self.history = History()
        # A federation's loss is set back for each client. The second has only each round's first: an unbroken line.
        self.histories = [self.history, History()]
        self.training: int | None = None  # its number in the session's `DamageLog`

    def note_new_weights(self, norms: list[float]) -> None:
        """Note that the program has replaced the weights by ones with these norms."""
        self._is_repeat = norms == self._last_set and (self._is_repeat or not self._is_fresh)
        self._last_set, self._is_fresh, self.training = norms, True, None

    def add(
        self, backend: Backend, start: Snapshot, calls: list[StepCall], first: int, updates: int
    ) -> Divergence | None:
        """Add the calls to the history. Return the divergence, if they are the first to show one."""
        # A schedule's rate stays unknown: it is the program's code, and is not run for our sake.
        variable = getattr(next(iter(backend.variables.optimizers), None), "_learning_rate", None)
        rate = float(start.values[id(variable)]) if id(variable) in start.values else math.nan
        observed, done, found = observe(backend, start, calls), 0, None
        batches, histories = sum(observed.batches), [self.history] if self._is_repeat else self.histories
        for count, loss, scale, shape in zip(*observed, strict=True):
            step, done = first + done * updates // batches, done + count
            if step <= self._last or not math.isfinite(loss):
                continue
            self._last = step
            for history in histories:
                if history.add(step, loss, rate, scale, shape, b""):
                    found = history.diverged([]) or found
        self._is_fresh = False
        return found


def observe(backend: Backend, start: Snapshot, calls: list[StepCall]) -> Observations:
    """Describe each of the calls that followed `start`."""
    counts, inputs = [1] * len(calls), [_first_input(call.given) for call in calls]
    describe = functools.partial(_scale_and_shape, backend)
    if inputs and inputs[0] is not None and backend.free_view(inputs[0]) is not None:
        described = _native.scales_and_shapes(inputs, _MOST_MEASURED, describe)
    else:
        described = list(map(describe, inputs))
    shapes = [shape for _, shape in described]
    if backend.model.steps_per_execution > 1:
        counts = [backend.count(call.given) for call in calls]
        shapes = [shape[backend.is_stacked(call.given) :] for call, shape in zip(calls, shapes, strict=True)]
    rows = [count * shape[0] if shape else count for count, shape in zip(counts, shapes, strict=True)]
    return Observations(counts, _losses(backend, start, calls, rows), [scale for scale, _ in described], shapes)


def _losses(backend: Backend, start: Snapshot, calls: list[StepCall], rows: list[int]) -> list[float]:
    """Recover each call's own loss from the running means in the logs."""
    if not calls or not (name := next(iter(state.losses_in(calls[0].logs)), "")):
        return [math.nan] * len(calls)
    logged = [call.logs.get(name, _UNKNOWN) for call in calls]
    is_in_place = backend.free_view(logged[0]) is not None
    means = _native.numbers_in(logged, backend.number) if is_in_place else list(map(backend.number, logged))
    if (tracker := backend.variables.tracker(name)) is None:
        return means
    total, count = float(start.values[id(tracker.total)]), float(start.values[id(tracker.count)])
    weights = [1] * len(rows) if tracker is not backend.model._loss_tracker else rows
    losses = []
    for mean, weight in zip(means, weights, strict=True):
        count += weight
        own, total = (mean * count - total) / max(weight, 1), mean * count
        # After a huge loss, float32 has no digits left for an ordinary one.
        losses.append(math.nan if abs(own) * weight < 1e-5 * abs(total) else own)
    return losses


def _first_input(given: Any) -> Any:
    if type(given) is tuple and given and hasattr(given[0], "shape"):
        return given[0]
    return next((leaf for leaf in keras.tree.flatten(given) if leaf is not None), None)


def _scale_and_shape(backend: Backend, first: Any) -> tuple[float, tuple[int, ...]]:
    """Return the size of a typical value of an input, and its shape."""
    values = None if first is None else backend.free_view(first)
    shape = tuple(size or 0 for size in getattr(first, "shape", ()))
    if values is None or values.dtype.kind != "f" or not values.size:
        return math.nan, shape
    values = values.ravel()[:_MOST_MEASURED]
    return scan(values, threads=1).norm / math.sqrt(values.size), shape
