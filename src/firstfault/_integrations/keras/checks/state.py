"""Compares a model's state with an earlier one, and says what is wrong with it."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from firstfault._diagnosis.search.symptom import Symptom, is_unusual, is_worse, most_urgent
from firstfault._integrations.keras.backends.base import Backend, Logs, Snapshot
from firstfault._integrations.keras.variables import is_squares
from firstfault._native import Stats, check_state
from firstfault._numeric.arrays import scan

_URGENCY = ("parameter", "loss", "buffer", "optimizer")


def losses_in(logs: Logs) -> list[str]:
    """Return the keys of the losses. A GAN has several, and a model with several outputs has their sum."""
    names = [name for name in logs if "loss" in str(name)] if isinstance(logs, dict) else []
    return ["loss"] if "loss" in names else names


def bad_loss(backend: Backend, before: Snapshot, logs: Logs) -> Symptom | None:
    """Return the symptom of a loss that is not finite, unless it is a running mean that was bad already."""
    for name in losses_in(logs):
        if not math.isfinite(value := backend.number(logs[name])):
            tracker = backend.variables.tracker(name)
            if tracker is None or np.isfinite(before.values[id(tracker.total)]).all():
                return Symptom(name, "loss", scan(np.array([value], np.float64)))
    return None


def symptom_of(backend: Backend, before: Snapshot, logs: Logs) -> Symptom | None:
    """Return the most urgent thing that has gone wrong with the variables or the loss since `before`."""
    variables, loss, found = backend.variables, bad_loss(backend, before, logs), []
    for variable in itertools.filterfalse(backend.is_followed, variables.checked):
        stats = scan(backend.read(variable), threads=1)
        if is_unusual(stats, is_squares(variable.path)):
            was = scan(before.values[id(variable)], threads=1)
            found.append(_symptom_in(variable, variables.roles[id(variable)], stats, was, loss is not None))
    # A step may test for NaN itself, and leave the weights as they were.
    unchanged = (np.array_equal(backend.read(weight), before.values[id(weight)]) for weight in variables.parameters)
    if loss is not None and not variables.scalers and not all(unchanged):
        loss.harmless = not any(found)
        found.append(loss)
    return most_urgent(found, _URGENCY)


def symptom_of_error(error: Exception) -> Symptom:
    """Return the symptom of a step that has raised."""
    return Symptom("loss", "error", Stats(1, nan=1), error=type(error).__name__)


def updates_between(backend: Backend, before: Snapshot, after: Snapshot | None, batches: int) -> int:
    """Count updates as the optimizers do, without accumulated gradients and steps that a loss scaler refused."""
    variables = backend.variables
    total = sum(updates_of(optimizer, backend, before, after) for optimizer in variables.optimizers)
    may_skip = variables.scalers or any(optimizer.gradient_accumulation_steps for optimizer in variables.optimizers)
    return total if total or may_skip else batches


def updates_of(optimizer: Any, backend: Backend, before: Snapshot, after: Snapshot | None) -> int:
    """Return the updates that one optimizer has made between two snapshots, or since the first."""
    counter, period = optimizer._iterations, optimizer.gradient_accumulation_steps or 1
    now = backend.read(counter) if after is None else after.values[id(counter)]
    return max(int(now) // period - int(before.values[id(counter)]) // period, 0)


def _symptom_in(variable: Any, role: str, stats: Stats, was: Stats, is_loss_bad: bool) -> Symptom | None:
    """Check one variable. As many bad values as it held before are there on purpose, unless the loss is bad too."""
    symptom = Symptom(variable.path, role, stats, variable)
    if role == "parameter" and (stats.bad or not is_squares(variable.path)):
        return symptom if is_worse(stats, was) or (stats.nan and is_loss_bad) else None
    if is_worse(stats, was) or not stats.bad:
        symptom.invalid = check_state(variable.path, stats, "unknown" if was.bad else "finite")
    return None if symptom.invalid is None else symptom
