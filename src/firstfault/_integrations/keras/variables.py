"""All that a training step may change, and the part that each variable plays."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from firstfault import _native

_NEGATIVE = _native.Stats(1, min=-1.0, max=-1.0)


class Variables:
    """`born` are those that the first step made, wherever they belong."""

    def __init__(self, model: Any, born: Iterable[Any] = ()) -> None:
        owners = [model, *_attributes(model), *_named_by(type(model).train_step)]
        layers = _distinct(each for each in owners if isinstance(each, keras.Layer))
        outer = _distinct(each for each in owners if isinstance(each, BaseOptimizer))
        self.scalers = [each for each in outer if hasattr(each, "inner_optimizer")]
        self.optimizers = _distinct(getattr(each, "inner_optimizer", each) for each in outer)
        self.metrics = _distinct([*model.metrics, *(each for each in owners if isinstance(each, keras.Metric))])
        weights = _distinct(variable for layer in layers for variable in layer.variables)
        state = _distinct(variable for optimizer in outer for variable in optimizer.variables)
        measured = [variable for metric in self.metrics for variable in metric.variables]
        self.all = _distinct([*weights, *state, *measured, *born])
        self.parameters = [each for each in weights if each.trainable and is_float(each)]
        self.roles = {id(each): "optimizer" for each in state if each.shape}
        self.roles |= {id(each): "parameter" if each.trainable else "buffer" for each in weights}
        self.checked = [each for each in self.all if id(each) in self.roles and is_float(each)]
        self._witnesses: dict[int, list[Any]] = {}

    def witnesses(self, optimizer: Any) -> list[Any]:
        """Return what each weight's gradient reaches first: one of the optimizer's moments, or the weight itself."""
        if not self._witnesses.get(id(optimizer)):
            sums = [*getattr(optimizer, "_accumulated_gradients", ())]
            others = set(map(id, [*sums, *getattr(optimizer, "_model_variables_moving_average", ())]))
            slots = [each for each in optimizer.variables if id(each) not in others and each.shape]
            self._witnesses[id(optimizer)] = [
                next((slot for slot in slots if _is_slot_of(slot, weight)), weight)
                for weight in getattr(optimizer, "_trainable_variables", ())
            ]
        return self._witnesses[id(optimizer)]

    def tracker(self, name: str) -> Any:
        """The running mean behind this entry of the logs, if it is one."""
        means = (each for each in self.metrics if isinstance(each, keras.metrics.Mean))
        return next((each for each in means if each.name == name), None)


def is_float(variable: Any) -> bool:
    return "float" in variable._dtype


@functools.lru_cache(maxsize=4096)
def is_squares(path: str) -> bool:
    """Whether a variable of this name may not be negative."""
    return _native.check_state(path, _NEGATIVE) is not None


def has_own_step(model: Any) -> bool:
    return not type(model).train_step.__module__.startswith("keras.") or "train_step" in vars(model)


def _is_slot_of(slot: Any, weight: Any) -> bool:
    return bool(slot.shape == weight.shape and slot.name.startswith(weight.path.replace("/", "_") + "_"))


def _attributes(model: Any) -> Iterator[Any]:
    yield getattr(model, "optimizer", None)
    for value in list(vars(model).values()) if has_own_step(model) else ():
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for part in parts:
            yield part
            if isinstance(part, keras.Model):
                yield getattr(part, "optimizer", None)


def _named_by(step: Any) -> list[Any]:
    """An overridden step may use an optimizer, a metric or a second model that is a global variable."""
    if not getattr(step, "__module__", "").startswith("keras."):
        with contextlib.suppress(TypeError, ValueError):
            found = inspect.getclosurevars(inspect.unwrap(step))
            return [*found.globals.values(), *found.nonlocals.values()]
    return []


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in items}.values())
