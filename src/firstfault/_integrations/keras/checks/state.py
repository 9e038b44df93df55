"""Compares a model's state with an earlier one, and says what is wrong with it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend, Logs, Snapshot
from firstfault._integrations.keras.variables import is_squares
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

_URGENCY = ("parameter", "loss", "buffer", "optimizer")


def losses_in(logs: Logs) -> list[str]:
    """The keys. A GAN has several, and a model with several outputs has their sum."""
    names = [each for each in logs if "loss" in str(each)] if isinstance(logs, dict) else []
    return ["loss"] if "loss" in names else names


def number(backend: Backend, value: Any) -> float:
    values = backend.on_host(value)
    return float(values) if values.ndim == 0 else float(values.astype(np.float64).sum()) / max(values.size, 1)


def bad_loss(backend: Backend, before: Snapshot, logs: Logs) -> Symptom | None:
    """The logs hold running means, and one that was bad already says nothing of these steps."""
    for name in losses_in(logs):
        if not math.isfinite(value := number(backend, logs[name])):
            tracker = backend.variables.tracker(name)
            if tracker is None or np.isfinite(before.values[id(tracker.total)]).all():
                return Symptom(name, "loss", scan(np.array([value], np.float64)))
    return None


def symptom_of(backend: Backend, before: Snapshot, logs: Logs) -> Symptom | None:
    variables, loss, found = backend.variables, bad_loss(backend, before, logs), []
    for variable in variables.checked:
        stats = scan(backend.read(variable), threads=1)
        if stats.bad or (stats.min < 0 and is_squares(variable.path)):
            was = scan(before.values[id(variable)], threads=1)
            found.append(_judged(variable, variables.roles[id(variable)], stats, was, loss is not None))
    if loss is not None and not variables.scalers and has_moved(backend, before):
        loss.harmless = not any(found)
        found.append(loss)
    return min(filter(None, found), key=lambda each: _URGENCY.index(each.role), default=None)


def raised(error: Exception) -> Symptom:
    return Symptom("loss", "error", Stats(1, nan=1), error=type(error).__name__)


def has_moved(backend: Backend, before: Snapshot) -> bool:
    """A step may have a guard in it, which leaves the weights as they were."""
    return not all(np.array_equal(backend.read(each), before.values[id(each)]) for each in backend.variables.parameters)


def updates_between(backend: Backend, before: Snapshot, after: Snapshot | None, batches: int) -> int:
    """By the optimizers' own counts, which leave out accumulated gradients and what a loss scaler refused."""
    variables = backend.variables
    total = sum(updates_of(each, backend, before, after) for each in variables.optimizers)
    may_rest = variables.scalers or any(each.gradient_accumulation_steps for each in variables.optimizers)
    return total if total or may_rest else batches


def updates_of(optimizer: Any, backend: Backend, before: Snapshot, after: Snapshot | None) -> int:
    """Return the updates that one optimizer has made between two snapshots, or since the first."""
    counter, period = optimizer._iterations, optimizer.gradient_accumulation_steps or 1
    now = backend.read(counter) if after is None else after.values[id(counter)]
    return max(int(now) // period - int(before.values[id(counter)]) // period, 0)


def _judged(variable: Any, role: str, stats: Stats, was: Stats, is_loss_bad: bool) -> Symptom | None:
    """What a variable held in the same number before, it holds on purpose, unless the loss shows otherwise."""
    symptom = Symptom(variable.path, role, stats, variable)
    has_grown = stats.nan > was.nan or stats.nan + stats.inf > was.nan + was.inf
    if role == "parameter" and (stats.bad or not is_squares(variable.path)):
        return symptom if has_grown or (stats.nan and is_loss_bad) else None
    if has_grown or not stats.bad:
        symptom.invalid = _native.check_state(variable.path, stats, "unknown" if was.bad else "finite")
    return None if symptom.invalid is None else symptom
