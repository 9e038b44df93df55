"""Follows the models that a program was left to repair, and tells the fault handler what becomes of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from firstfault._integrations.keras.checks import loading
from firstfault._integrations.keras.variables import is_float, is_squares
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.keras.backends.base import Snapshot
    from firstfault._integrations.keras.diagnoser import Diagnoser
    from firstfault._integrations.keras.training import Training
    from firstfault._native import Stats
    from firstfault._runtime.damage import Damage


class DamagedModel:
    def __init__(self, model: Any, steps: int, *, needs_load: bool) -> None:
        self.model = weakref.ref(model)
        self.optimizer = id(getattr(model, "optimizer", None))
        self.needs_load = needs_load  # its values are finite, so they cannot show that it has been repaired
        self.was_sound = False  # when it was last loaded
        self.counted = steps

    def is_repaired(self) -> bool:
        return self.was_sound


def before_steps(judge: Diagnoser, training: Training, start: Snapshot) -> None:
    """Tell the handler whether the model that is about to be trained is sound. It may stop the run."""
    handler, known, variables = judge.handler, _damage_of(judge, training.model), training.backend.variables
    is_sound = not _any_invalid((each, scan(start.values[id(each)], threads=1)) for each in variables.checked)
    if known is None:
        if is_sound or not (judge.session.damage.is_muted and handler.copied()):
            handler.sound_step()
    elif is_sound and not known.model.needs_load:
        handler.sound_step(known)
    else:
        steps, known.model.counted, known.model.was_sound = judge.steps - known.model.counted, judge.steps, False
        handler.damaged_step(known, steps, carried=id(training.model.optimizer) != known.model.optimizer)


def loaded(judge: Diagnoser, model: Any) -> None:
    """Judge the weights that were just loaded: they may repair a damaged model, or damage another."""
    weights = [each for each in model.weights if is_float(each) and each._value is not None]
    is_sound = not _any_invalid((each, loading.stats_of(each)) for each in weights)
    if (known := _damage_of(judge, model)) is not None:
        known.model.needs_load, known.model.was_sound = False, is_sound
        known.is_carried |= not is_sound
    elif not is_sound and judge.session.damage.is_muted:
        judge.handler.copied()


def _any_invalid(variables: Iterable[tuple[Any, Stats]]) -> bool:
    """A weight of -inf may be a mask."""
    return any(
        stats.nan or stats.inf > stats.negative_inf or (stats.min < 0 and is_squares(variable.path))
        for variable, stats in variables
    )


def _damage_of(judge: Diagnoser, model: Any) -> Damage | None:
    return next((known for known in judge.handler.damages(DamagedModel) if known.model.model() is model), None)
