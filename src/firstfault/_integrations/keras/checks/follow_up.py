"""Follows the models that a program was left to repair, and tells the fault handler what becomes of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from firstfault._diagnosis.search.symptom import is_invalid
from firstfault._integrations.keras.checks.loading import stats_of
from firstfault._integrations.keras.variables import is_float, is_squares

if TYPE_CHECKING:
    from firstfault._integrations.keras.backends.base import Backend, Snapshot
    from firstfault._integrations.keras.diagnoser import Diagnoser
    from firstfault._runtime.damage import Damage


class DamagedModel:
    """Refers to a model that a fault has damaged, without keeping it alive."""

    def __init__(self, model: Any, steps: int, *, needs_load: bool) -> None:
        self.model = weakref.ref(model)
        self.optimizer = id(getattr(model, "optimizer", None))
        self.needs_load = needs_load  # its values are finite, so they cannot show that it has been repaired
        self.was_sound = False  # when it was last loaded
        self.counted = steps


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


def _are_valid(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return not any(is_invalid(stats_of(values), is_squares(variable.path)) for variable, values in pairs)


def _damage_of(diagnoser: Diagnoser, model: Any) -> Damage | None:
    return next((known for known in diagnoser.handler.damages(DamagedModel) if known.model.model() is model), None)
