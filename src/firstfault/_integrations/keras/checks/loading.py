"""Weights that the program sets or loads. This is where the server of a hand-written federation shows its work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._diagnosis.search import loaded
from firstfault._integrations.keras.variables import is_float, is_squares
from firstfault._native import Stats
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.keras.diagnoser import Diagnoser

Damage = dict[int, tuple[int, int]]  # the NaN and the Inf that each variable holds, by its id


def is_refused(judge: Diagnoser, layer: Any, values: Sequence[Any]) -> bool:
    """Before `set_weights`, when the model is still as it was. True if the call is to be left out."""
    judge.landmarks.add(judge.steps)
    weights = layer.weights
    if len(weights) != len(values):
        return False
    given = [
        (variable, value, stats_of(value, variable))
        for variable, value in zip(weights, values, strict=True)
        if is_float(variable) and getattr(value, "shape", None) == variable.shape
    ]
    if isinstance(layer, keras.Model):
        judge.progress_of(layer).was_set([stats.norm for _, _, stats in given])
    invalid = [
        (variable, value, stats)
        for variable, value, stats in given
        if _is_invalid(variable, stats) and damage_of([variable]).get(id(variable)) != (stats.nan, stats.inf)
    ]
    if not invalid:
        return False
    variable, _, stats = invalid[0]
    seen = _of_loaded(judge, variable, stats)
    seen.weights_intact = judge.session.policy != "warn"
    finding = loaded.with_origin(seen, [value for _, value, _ in invalid], stats)
    return judge.sentence_state(loaded.phased(finding or seen), droppable=True, copied_to=layer)


def damage_of(variables: Iterable[Any]) -> Damage:
    """What a model held in the same number before, it holds on purpose."""
    found = ((each, stats_of(each)) for each in variables if is_float(each) and each._value is not None)
    return {id(each): (stats.nan, stats.inf) for each, stats in found if stats.bad}


def stored_in(model: Any) -> list[Any]:
    return [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]


def after_load(judge: Diagnoser, model: Any, before: Damage) -> None:
    for variable in filter(is_float, stored_in(model)):
        if _is_invalid(variable, stats := stats_of(variable)) and before.get(id(variable)) != (stats.nan, stats.inf):
            judge.sentence_state(loaded.phased(_of_loaded(judge, variable, stats)), droppable=False, copied_to=model)
            return


def stats_of(value: Any, home: Any = None) -> Stats:
    values = value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value)
    stats = scan(values, threads=1)
    if home is not None and values.dtype == np.float64 and max(-stats.min, stats.max) > np.finfo(np.float16).max:
        with np.errstate(all="ignore"):  # an average in float64 may not fit the variable
            return scan(values.astype(home._dtype), threads=1)
    return stats


def _is_invalid(variable: Any, stats: Stats) -> bool:
    is_unusual = stats.bad or (stats.min < 0 and is_squares(variable.path))
    return is_unusual and _native.check_state(variable.path, stats) is not None


def _of_loaded(judge: Diagnoser, variable: Any, stats: Stats) -> Finding:
    return loaded.seen_here(variable.path, stats, judge.steps, trainable=variable.trainable)
