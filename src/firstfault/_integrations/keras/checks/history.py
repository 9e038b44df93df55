"""The history of one model's steps, and what it says about a run that blows up."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keras

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.zero_gradients import ClipReplays
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.step_window import Taken
from firstfault._numeric.arrays import scan

_MOST_MEASURED = 4096


class Observation(NamedTuple):
    """Of one call."""

    batches: int
    loss: float
    scale: float
    shape: tuple[int, ...] | None


class Progress:
    def __init__(self) -> None:
        self.history = _native.History()
        self.cost = math.inf  # of a snapshot, in seconds
        self.wasted = 0  # steps in a row that changed no weight
        self.probes = 0  # diagnoses that may have shown nothing
        self.last_checked = 0  # the steps between the last two checks
        self.clip_replays = ClipReplays()
        self.has_stalled = self.has_updated = False
        self.training: int | None = None  # its number in the session's `DamageLog`
        self.has_room: bool | None = None
        self._last = -1
        # A federation's loss is set back for each client. Its first client in each round gives an unbroken line.
        self._lineage = _native.History()
        self._last_set: list[float] = []
        self._is_repeat = False  # an earlier client has begun from the same weights
        self._is_fresh = True  # no step has been taken since they were set

    def was_set(self, norms: list[float]) -> None:
        """The program has replaced the weights by ones with these norms."""
        self._is_repeat = norms == self._last_set and (self._is_repeat or not self._is_fresh)
        self._last_set, self._is_fresh, self.training = norms, True, None

    def restart(self) -> None:
        """Forget the steps so far, which led to damage: a later fault is not their doing."""
        self.history, self._lineage, self.training = _native.History(), _native.History(), None

    def add(
        self, backend: Backend, start: Snapshot, taken: list[Taken], first: int, updates: int
    ) -> _native.Divergence | None:
        """The warning, if the run has just been found to be blowing up."""
        rate, done, found = _rate_of(backend, start), 0, None
        seen = observe(backend, start, taken)
        batches = sum(each.batches for each in seen)
        for each in seen:
            step, done = first + done * updates // batches, done + each.batches
            if step <= self._last or not math.isfinite(each.loss):
                continue
            self._last = step
            for history in (self.history,) if self._is_repeat else (self.history, self._lineage):
                if history.add(step, each.loss, rate, each.scale, each.shape, b""):
                    found = history.diverged([]) or found
        self._is_fresh = False
        return found

    def divergence(self, fault: Finding, place: Place) -> Finding | None:
        """The finding to give in place of this one, if the run was already blowing up."""
        found = run_context.first_divergence((self.history, self._lineage))
        return None if found is None else run_context.as_divergence(found, fault, place)


def observe(backend: Backend, start: Snapshot, taken: list[Taken]) -> list[Observation]:
    counts = [backend.count(each.given) for each in taken]
    inputs = [_input_of(backend, each.given) for each in taken]
    rows = [count * (shape[0] if shape else 1) for count, (_, shape) in zip(counts, inputs, strict=True)]
    losses = _losses(backend, start, taken, rows)
    return [Observation(count, loss, *seen) for count, loss, seen in zip(counts, losses, inputs, strict=True)]


def _losses(backend: Backend, start: Snapshot, taken: list[Taken], rows: list[int]) -> list[float]:
    """Each call's own, from the running means in its logs."""
    name = next(iter(state.losses_in(taken[0].logs)), "") if taken else ""
    means = [state.number(backend, each.logs[name]) if name and name in each.logs else math.nan for each in taken]
    if (tracker := backend.variables.tracker(name)) is None:
        return means
    total, count = (float(start.values[id(each)]) for each in (tracker.total, tracker.count))
    weights = [1] * len(rows) if tracker is not backend.model._loss_tracker else rows
    losses = []
    for mean, weight in zip(means, weights, strict=True):
        count += weight
        own, total = (mean * count - total) / max(weight, 1), mean * count
        # After a huge loss, float32 has no digits left for an ordinary one.
        losses.append(math.nan if abs(own) * weight < 1e-5 * abs(total) else own)
    return losses


def _rate_of(backend: Backend, start: Snapshot) -> float:
    """Unknown for a schedule, which is the program's code and is not run for our sake."""
    rate = getattr(next(iter(backend.variables.optimizers), None), "_learning_rate", None)
    return float(start.values[id(rate)]) if id(rate) in start.values else math.nan


def _input_of(backend: Backend, given: Any) -> tuple[float, tuple[int, ...] | None]:
    """The size of a typical value of the first input, and its shape."""
    first = next((each for each in keras.tree.flatten(given) if each is not None), None)
    values = None if first is None else backend.glimpse(first)
    shape = tuple(each or 0 for each in getattr(first, "shape", ()))[1 if backend.is_stacked(given) else 0 :]
    if values is None or values.dtype.kind != "f" or not values.size:
        return math.nan, shape or None
    values = values.ravel()[:_MOST_MEASURED]
    return scan(values, threads=1).norm / math.sqrt(values.size), shape or None
