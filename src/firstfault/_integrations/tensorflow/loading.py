"""Weights that the program sets in tf_keras. This is where the server of a hand-written federation shows its work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from firstfault import _native
from firstfault._diagnosis.policy.handler import Action, Incident
from firstfault._integrations.tensorflow import tensors, variables
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.tensorflow.judge import Diagnoser


def is_refused(judge: Diagnoser, layer: Any, values: Sequence[Any]) -> bool:
    """Before `set_weights`, when the model is still as it was. True if the call is to be left out."""
    for damage in judge.session.damage.open:
        if hasattr(damage.model, "needs_load"):
            damage.model.needs_load = False
    if judge.resting or not hasattr(values, "__len__") or len(values) != len(weights := layer.weights):
        return False
    found = (_invalid(variables.notice(each), value) for each, value in zip(weights, values, strict=True))
    if not (invalid := list(filter(None, found))):
        return False
    from firstfault._diagnosis.search import loaded
    from firstfault._integrations.tensorflow.diagnose.wording import in_tensorflow

    variable, _, stats = invalid[0]
    seen = loaded.seen_here(variable.name, stats, judge.steps, trainable=variable.trainable, dialect=in_tensorflow)
    seen.weights_intact = judge.session.policy != "warn"
    finding = loaded.phased(loaded.with_origin(seen, [each[1] for each in invalid], stats) or seen)
    return judge.handle(Incident(finding, droppable=True, copied=True)) is Action.SKIP


def _invalid(variable: Variable | None, value: Any) -> tuple[Variable, Any, Stats] | None:
    is_array = type(value) is np.ndarray or tensors.is_tensor(value)
    if variable is None or not variable.is_float or not is_array or variable.shape != value.shape:
        return None
    with np.errstate(all="ignore"):  # an average in float64 may not fit the variable
        stats = scan(np.asarray(value).astype(variable.dtype.as_numpy_dtype, copy=False), threads=1)
    if not (stats.bad or (stats.min < 0 and variable.squares)) or _native.check_state(variable.name, stats) is None:
        return None
    held = tensors.stats_of(variable.read(variable.handle()))  # what it holds in the same number, it holds on purpose
    return None if stats.bad and (held.nan, held.inf) == (stats.nan, stats.inf) else (variable, value, stats)
