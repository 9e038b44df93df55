"""Finds all that a training step may change, and the part that each variable plays."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from firstfault._diagnosis.search.symptom import holds_squares
from firstfault._integrations.keras.compat import BaseOptimizer

is_squares = functools.lru_cache(maxsize=4096)(holds_squares)


class Variables:
    """Lists a model's variables by role. `made` are those that its first step made, wherever they belong."""

    def __init__(self, model: Any, made: Iterable[Any] = ()) -> None:
        owners = [model, *_attributes(model), *_named_by(type(model).train_step)]
        layers = _distinct(owner for owner in owners if isinstance(owner, keras.Layer))
        outer = _distinct(owner for owner in owners if isinstance(owner, BaseOptimizer))
        self.scalers = [optimizer for optimizer in outer if hasattr(optimizer, "inner_optimizer")]
        self.optimizers = _distinct(getattr(optimizer, "inner_optimizer", optimizer) for optimizer in outer)
        self.metrics = _distinct([*model.metrics, *(owner for owner in owners if isinstance(owner, keras.Metric))])
        weights = _distinct(variable for layer in layers for variable in layer.variables)
        state = _distinct(variable for optimizer in outer for variable in optimizer.variables)
        measured = [variable for metric in self.metrics for variable in metric.variables]
        self.all = _distinct([*weights, *state, *measured, *made])
        self.parameters = [weight for weight in weights if weight.trainable and is_float(weight)]
        self.roles = {id(slot): "optimizer" for slot in state if slot.shape}
        self.roles |= {id(weight): "parameter" if weight.trainable else "buffer" for weight in weights}
        self.checked = [variable for variable in self.all if id(variable) in self.roles and is_float(variable)]
        self._first_slots: dict[int, list[Any]] = {}

    def first_slots(self, optimizer: Any) -> list[Any]:
        """Return what each weight's gradient reaches first: one of the optimizer's moments, or the weight itself."""
        if not self._first_slots.get(id(optimizer)):
            sums = [*getattr(optimizer, "_accumulated_gradients", ())]
            others = set(map(id, [*sums, *getattr(optimizer, "_model_variables_moving_average", ())]))
            slots = [slot for slot in optimizer.variables if id(slot) not in others and slot.shape]
            self._first_slots[id(optimizer)] = [
                next((slot for _, slot in slots_of(weight, slots)), weight)
                for weight in getattr(optimizer, "_trainable_variables", ())
            ]
        return self._first_slots[id(optimizer)]

    def tracker(self, name: str) -> Any:
        """Return the running mean behind this entry of the logs, if it is one."""
        means = (metric for metric in self.metrics if isinstance(metric, keras.metrics.Mean))
        return next((mean for mean in means if mean.name == name), None)


def is_float(variable: Any) -> bool:
    """Return whether the variable holds floating-point numbers."""
    return "float" in variable._dtype


def has_own_step(model: Any) -> bool:
    """Return whether the program has replaced the model's `train_step`."""
    return not type(model).train_step.__module__.startswith("keras.") or "train_step" in vars(model)


def slots_of(weight: Any, slots: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield those of an optimizer's variables that belong to this weight, each with a name such as momentum."""
    prefix = weight.path.replace("/", "_") + "_"
    return ((s.name.removeprefix(prefix), s) for s in slots if s.name.startswith(prefix) and s.shape == weight.shape)


def _attributes(model: Any) -> Iterator[Any]:
    yield getattr(model, "optimizer", None)
    for value in list(vars(model).values()) if has_own_step(model) else ():
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for part in parts:
            yield part
            if isinstance(part, keras.Model):
                yield getattr(part, "optimizer", None)


def _named_by(step: Any) -> list[Any]:
    """Return the globals and closure of an overridden step, which may hold an optimizer, a metric or a model."""
    if not getattr(step, "__module__", "").startswith("keras."):
        with contextlib.suppress(TypeError, ValueError):
            found = inspect.getclosurevars(inspect.unwrap(step))
            return [*found.globals.values(), *found.nonlocals.values()]
    return []


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
