"""Checks the weights that a program sets or loads, where the server of a hand-written federation shows its work.

A load may also repair a model that a fault has damaged, so such models are followed here.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault._diagnosis.federation.growth import Weights, position_to_sample
from firstfault._diagnosis.handwritten.trainings import LocalTraining
from firstfault._diagnosis.search import loaded
from firstfault._diagnosis.search.symptom import is_invalid, is_unusual
from firstfault._integrations.keras.variables import is_float, is_squares
from firstfault._native import Stats, check_state
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.keras.backends.base import Backend, Snapshot
    from firstfault._integrations.keras.diagnoser import Diagnoser
    from firstfault._runtime.damage import Damage

BadCounts = dict[int, tuple[int, int]]  # the NaN and the Inf that each variable holds, by its id


class DamagedModel:
    """Refers to a model that a fault has damaged, without keeping it alive."""

    def __init__(self, model: Any, steps: int, *, needs_load: bool) -> None:
        self.model = weakref.ref(model)
        self.optimizer = id(getattr(model, "optimizer", None))
        self.needs_load = needs_load  # its values are finite, so they cannot show that it has been repaired
        self.was_sound = False  # when it was last loaded
        self.counted = steps


def is_refused(diagnoser: Diagnoser, layer: Any, values: Sequence[Any]) -> bool:
    """Check the argument of `set_weights` before it changes the layer. Return whether to leave the call out."""
    diagnoser.loop_contexts.add(diagnoser.steps)
    if len(weights := layer.weights) != len(values):
        return False
    given = [
        (variable, value, stats_of(value, variable))
        for variable, value in zip(weights, values, strict=True)
        if is_float(variable) and getattr(value, "shape", None) == variable.shape
    ]
    if isinstance(layer, keras.Model):
        diagnoser.progress_of(layer).note_new_weights([stats.norm for _, _, stats in given])
    invalid = [
        (variable, value, stats)
        for variable, value, stats in given
        if _fails_check(variable, stats) and bad_counts([variable]).get(id(variable)) != (stats.nan, stats.inf)
    ]
    if not invalid:
        return False
    variable, _, stats = invalid[0]
    arrays = [value for _, value, _ in invalid]
    finding = loaded.explain(variable.path, stats, diagnoser.steps, arrays, trainable=variable.trainable)
    finding.weights_intact = diagnoser.session.policy != "warn"
    return diagnoser.handle_outside_fit(finding, droppable=True, copied_to=layer)


def check_loaded(diagnoser: Diagnoser, model: Any, before: BadCounts) -> None:
    """Report the first invalid variable that a load has left. One that is as bad as before is so on purpose."""
    for variable in filter(is_float, stored_in(model)):
        if _fails_check(variable, stats := stats_of(variable)) and before.get(id(variable)) != (stats.nan, stats.inf):
            seen = loaded.explain(variable.path, stats, diagnoser.steps, [], trainable=variable.trainable)
            diagnoser.handle_outside_fit(seen, droppable=False, copied_to=model)
            return


def begin_training(diagnoser: Diagnoser, model: Any) -> None:
    """Log the weights that `set_weights` has given a model, which may be a client's in a new round."""
    if isinstance(model, keras.Model) and (read := _read(model)) is not None:
        diagnoser.progress_of(model).local_training = training = LocalTraining(read[1].norm)
        diagnoser.trainings.started(*read, diagnoser.steps, training)


def measure_training(diagnoser: Diagnoser, model: Any) -> None:
    """Measure a model that may have ended its training: after `fit`, and where its weights are read or set."""
    training = diagnoser.progress_of(model).local_training if isinstance(model, keras.Model) else None
    if training is not None and (read := _read(model)) is not None and read[1].norm != training.weights_norm:
        training.weights_norm, training.steps = read[1].norm, training.steps + 1


def before_steps(diagnoser: Diagnoser, backend: Backend, start: Snapshot) -> None:
    """Tell the handler whether the model that is about to be trained is sound. This may stop the run."""
    is_sound = _are_valid((variable, start.values[id(variable)]) for variable in backend.variables.checked)
    if (known := _damage_of(diagnoser, backend.model)) is None or (is_sound and not known.model.needs_load):
        diagnoser.handler.follow_up(known, is_sound)
    else:
        steps, is_carried = diagnoser.steps - known.model.counted, id(backend.model.optimizer) != known.model.optimizer
        known.model.counted, known.model.was_sound = diagnoser.steps, False
        diagnoser.handler.follow_up(known, False, steps, carried=is_carried)


def after_load(diagnoser: Diagnoser, model: Any) -> None:
    """Check the weights that were just loaded: they may repair a damaged model, or damage another."""
    if not diagnoser.handler.is_following:
        return
    is_sound = _are_valid(
        (weight, weight) for weight in model.weights if is_float(weight) and weight._value is not None
    )
    if (known := _damage_of(diagnoser, model)) is not None:
        known.model.needs_load, known.model.was_sound = False, is_sound
        known.is_carried |= not is_sound
    elif not is_sound and diagnoser.session.damage.is_muted:
        diagnoser.handler.copied()


def bad_counts(variables: Iterable[Any]) -> BadCounts:
    """Count the NaN and the Inf in those of the variables that hold any."""
    found = ((id(part), stats_of(part)) for part in variables if is_float(part) and part._value is not None)
    return {key: (stats.nan, stats.inf) for key, stats in found if stats.bad}


def stored_in(model: Any) -> list[Any]:
    """Return the variables that a checkpoint of the model holds."""
    return [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]


def stats_of(value: Any, variable: Any = None) -> Stats:
    """Scan an array, a tensor or a variable, as it would be in the type of `variable`."""
    values = value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value)
    stats = scan(values, threads=1)
    if variable is not None and values.dtype == np.float64 and max(-stats.min, stats.max) > np.finfo(np.float16).max:
        with np.errstate(all="ignore"):  # an average in float64 may not fit the variable
            return scan(values.astype(variable._dtype), threads=1)
    return stats


def _fails_check(variable: Any, stats: Stats) -> bool:
    return is_unusual(stats, is_squares(variable.path)) and check_state(variable.path, stats) is not None


def _are_valid(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return not any(is_invalid(stats_of(values), is_squares(variable.path)) for variable, values in pairs)


def _damage_of(diagnoser: Diagnoser, model: Any) -> Damage | None:
    return next((known for known in diagnoser.handler.damages(DamagedModel) if known.model.model() is model), None)


def _read(model: Any) -> tuple[int, Weights] | None:
    """Return the number of trained values, and their `Weights`."""
    variables = [variable for variable in model.trainable_weights if is_float(variable)]
    if not variables or any(variable._value is None for variable in variables):
        return None
    norm = math.hypot(*(stats_of(variable).norm for variable in variables))
    sampled = keras.ops.convert_to_numpy(variables[position_to_sample(variables)])
    return sum(math.prod(variable.shape) for variable in variables), Weights.of(norm, sampled)
