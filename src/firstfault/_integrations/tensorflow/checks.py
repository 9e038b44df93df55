"""Finds what is wrong with the variables that a step has written, or that the program is loading."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from firstfault._diagnosis.search.symptom import Symptom, is_invalid, is_unusual, is_worse
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import Stats, check_state
from firstfault._numeric.arrays import scan

# An "other" variable may be a metric, and is blamed only if it spoils a later step.
URGENCY = ("parameter", "loss", "statistic", "optimizer", "other")
BAD_LOSS = Symptom("loss", "loss", Stats(1, nan=1))


def symptom_in(tape: Tape, variable: Variable, stats: Stats) -> Symptom | None:
    """Return what is wrong with a variable that the step has just written, if anything."""
    if not is_unusual(stats, variable.squares):
        return None
    before = tensors.stats_of(tape.before[variable]) if variable in tape.before else Stats()
    symptom = Symptom(variable.name, "parameter", stats, variable, inherited=is_unusual(before, variable.squares))
    if variable.is_parameter:
        # A NaN that it already held is deliberate, unless the loss shows otherwise.
        shows = stats.nan == stats.count or any(loss.is_bad for loss in tape.losses)
        return symptom if is_worse(stats, before) or (stats.nan > 0 and shows) else None
    if variable.squares or variable.is_statistic:
        symptom.invalid = check_state(variable.name, stats, "unknown" if before.bad else "finite")
        symptom.role = "statistic" if variable.is_statistic else "optimizer"
        return None if symptom.invalid is None else symptom
    return Symptom(variable.name, "other", stats, variable) if stats.count > 1 and not before.bad else None


def invalid_load(variable: Variable | None, value: Any) -> tuple[Variable, Any, Stats] | None:
    """Return the variable, the value and its statistics, if the value may not be loaded into the variable."""
    is_array = type(value) is np.ndarray or tensors.is_tensor(value)
    if variable is None or not variable.is_float or not is_array or variable.shape != value.shape:
        return None
    with np.errstate(all="ignore"):  # an average in float64 may not fit the variable
        stats = scan(np.asarray(value).astype(variable.dtype.as_numpy_dtype, copy=False), threads=1)
    if not is_unusual(stats, variable.squares) or check_state(variable.name, stats) is None:
        return None
    held = tensors.stats_of(variable.read())  # as many bad values as it holds now are deliberate
    return None if stats.bad and (held.nan, held.inf) == (stats.nan, stats.inf) else (variable, value, stats)


def any_invalid(values: Iterable[tuple[Variable, Any]]) -> bool:
    """Return whether any weight, second moment or statistic is invalid. Any other variable may be a metric."""
    return any(
        is_invalid(tensors.stats_of(value), variable.squares)
        for variable, value in values
        if variable.is_float and (variable.is_parameter or variable.squares or variable.is_statistic)
    )
