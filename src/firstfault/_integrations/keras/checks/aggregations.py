"""Reads a model's weights after `set_weights` and after its training, to judge a hand-written aggregation."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras

from firstfault._base.findings import Finding
from firstfault._diagnosis.federation.growth import Weights, position_to_sample
from firstfault._diagnosis.handwritten.trainings import TrainingLog
from firstfault._integrations.keras.variables import is_float
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.keras.diagnoser import Diagnoser


@dataclass
class _Training:
    weights_norm: float
    steps: int = 0  # the times that the norm was found to have changed


class AggregationWatch:
    def __init__(self, judge: Diagnoser) -> None:
        self._judge = judge
        self._log = TrainingLog(judge.session)
        self._trainings: weakref.WeakKeyDictionary[Any, _Training] = weakref.WeakKeyDictionary()

    def loaded(self, model: Any) -> None:
        """Call after `set_weights`."""
        if isinstance(model, keras.Model) and (read := _read(model)) is not None:
            self._trainings[model] = training = _Training(read[1].norm)
            self._log.started(*read, self._judge.steps, training)

    def measure(self, model: Any) -> None:
        """Call where a model may have ended its training: after `fit`, and before its weights are read or set."""
        training = self._trainings.get(model) if isinstance(model, keras.Model) else None
        if training is not None and (read := _read(model)) is not None and read[1].norm != training.weights_norm:
            training.weights_norm, training.steps = read[1].norm, training.steps + 1

    def blame(self, fault: Finding) -> Finding:
        """Return the aggregation's fault in place of one that it caused, or else the same fault."""
        return self._log.blame(fault)


def _read(model: Any) -> tuple[int, Weights] | None:
    """Return the number of trained values, and their `Weights`."""
    variables = [variable for variable in model.trainable_weights if is_float(variable)]
    if not variables or any(variable._value is None for variable in variables):
        return None
    norm = math.hypot(*(scan(keras.ops.convert_to_numpy(variable), threads=1).norm for variable in variables))
    sampled = keras.ops.convert_to_numpy(variables[position_to_sample(variables)])
    return sum(math.prod(variable.shape) for variable in variables), Weights.of(norm, sampled)
