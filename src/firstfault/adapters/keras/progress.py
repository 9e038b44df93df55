"""The history of one model's steps, and what it says about a run that blows up."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keras

from firstfault import _native
from firstfault.adapters.keras import checks
from firstfault.adapters.keras.backends.base import Backend, Snapshot
from firstfault.adapters.keras.stretch import Taken
from firstfault.arrays import scan
from firstfault.findings import Finding
from firstfault.source import Place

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
        self.has_stalled = False
        self.has_room: bool | None = None
        self._last = -1
        self._peaks = _native.History()
        self._run: tuple[int, float, Observation] | None = None  # since the weights were set: its step, rate and peak
        self._is_restarted = False
        self._due: _native.Divergence | None = None

    def was_set(self) -> None:
        """The program has replaced the weights, as a federation does for each client."""
        self._is_restarted = self.history.steps > 0
        self._close_run()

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
            if self.history.add(step, each.loss, rate, each.scale, each.shape, b""):
                found = self.history.diverged([])
            if self._run is None:
                self._run = (step, rate, each)
            elif abs(each.loss) > abs(self._run[2].loss):
                self._run = (*self._run[:2], self._run[2]._replace(loss=each.loss))
        due, self._due = self._due, None
        return due if self._is_restarted else found

    def _close_run(self) -> None:
        """A loss that climbs and is set back, again and again, shows its onset only in the peak of each run."""
        if self._run is not None:
            (step, rate, peak), self._run = self._run, None
            if self._peaks.add(step, peak.loss, rate, peak.scale, peak.shape, b""):
                self._due = self._peaks.diverged([])

    def divergence(self, fault: Finding, place: Place) -> Finding | None:
        """The finding to give in place of this one, if the run was already blowing up."""
        if self._is_restarted:
            self._close_run()
        climbs = filter(None, (each.diverged([]) for each in (self.history, self._peaks) if each.steps))
        if (found := min(climbs, key=lambda each: each.onset, default=None)) is None:
            return None
        ending = f"it ended at step {fault.step}" + (f", at {Place([fault.location])}" if fault.location else "")
        finding = Finding(found.code, "divergence", found.cause, found.fix, "observed", found.onset, "optimizer")
        finding.location, finding.stack, finding.notes = place.location, place.stack, [f"{ending}: {fault.cause}"]
        return finding


def observe(backend: Backend, start: Snapshot, taken: list[Taken]) -> list[Observation]:
    counts = [backend.count(each.given) for each in taken]
    inputs = [_input_of(backend, each.given) for each in taken]
    rows = [count * (shape[0] if shape else 1) for count, (_, shape) in zip(counts, inputs, strict=True)]
    losses = _losses(backend, start, taken, rows)
    return [Observation(count, loss, *seen) for count, loss, seen in zip(counts, losses, inputs, strict=True)]


def _losses(backend: Backend, start: Snapshot, taken: list[Taken], rows: list[int]) -> list[float]:
    """Each call's own, from the running means in its logs."""
    name = next(iter(checks.losses_in(taken[0].logs)), "") if taken else ""
    means = [checks.number(backend, each.logs[name]) if name and name in each.logs else math.nan for each in taken]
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
