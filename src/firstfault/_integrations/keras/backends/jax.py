"""On JAX the state is not in the variables: `fit` hands it from one call to the next."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax
import keras
import numpy as np
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers.data_adapters import data_adapter_utils

from firstfault._integrations.jax import arrays, integration
from firstfault._integrations.keras.backends.base import Backend, Hear, Logs, NotReproduced, Replace, Take

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._base.source import Place
    from firstfault._diagnosis.search.symptom import Symptom

_PARTS = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")
_Several: Any = getattr(data_adapter_utils, "PartialBatchList", None)
_lately: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=8)  # called with their state as arguments


class Steps(Backend):
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self.runs_python |= not model.jit_compile
        self.state: Any = ()
        self._is_on_cpu = jax.default_backend() == "cpu"  # where no guard forbids a transfer to the host
        self._parts: list[list[Any]] = [
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables if model.optimizer else [],
            model.metrics_variables,
        ]
        self._homes = {id(each): (part, at) for part, held in enumerate(self._parts) for at, each in enumerate(held)}

    @staticmethod
    def install(replace: Replace) -> None:
        replace(keras.Layer, "stateless_call", _noting)
        replace(BaseOptimizer, "stateless_apply", _noting)
        replace(keras.optimizers.LossScaleOptimizer, "stateless_apply", _noting)
        integration.namers.append(_names_for)

    @staticmethod
    def takes(model: Any) -> bool:
        is_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
        return Backend.takes(model) and not is_nnx and (model.steps_per_execution == 1 or _Several is not None)

    @staticmethod
    def unwatched() -> AbstractContextManager[object]:
        return integration.paused()

    @staticmethod
    def credit(updates: int) -> None:
        integration.add_steps(updates)

    def train(self, take: Take, *args: Any) -> Any:
        self.state, iterator = args
        logs = take(next(iterator))
        return logs, self.state

    def execute(self, given: Any) -> Logs:
        logs, self.state = self.function(self.state, iter([given]))
        return logs

    def split(self, given: Any) -> list[Any]:
        if self.model.steps_per_execution == 1:
            return [given]
        if isinstance(given, _Several):
            return list(given)
        leaves, structure = jax.tree.flatten(given)
        return [jax.tree.unflatten(structure, parts) for parts in zip(*map(arrays.on_host, leaves), strict=True)]

    def count(self, given: Any) -> int:
        if self.model.steps_per_execution == 1:
            return 1
        return len(given if isinstance(given, _Several) else jax.tree.leaves(given)[0])

    def is_stacked(self, given: Any) -> bool:
        return self.model.steps_per_execution > 1 and not isinstance(given, _Several)

    def join(self, batch: Any) -> Any:
        return batch if self.model.steps_per_execution == 1 else _Several([batch])

    def step(self, batch: Any) -> Logs:
        return self.execute(self.join(jax.device_put(batch)))

    def try_step(self, batch: Any) -> Logs:
        with self.unwatched(), jax.debug_nans(False), jax.debug_infs(False):
            return self.step(batch)

    def plain_step(self, batch: Any) -> None:
        with jax.disable_jit(), jax.debug_nans(False), jax.debug_infs(False):
            self.model.train_step(self.state, jax.device_put(batch))

    def hearing_gradients(self, hear: Hear) -> AbstractContextManager[None]:
        return integration.listening(hear)

    def value(self, variable: Any) -> Any:
        home = self._homes.get(id(variable))
        return variable.value if home is None else self.state[home[0]][home[1]]

    def on_host(self, value: Any) -> Any:
        return np.asarray(value) if self._is_on_cpu else arrays.on_host(value)

    def glimpse(self, value: Any) -> Any:
        return np.asarray(value) if isinstance(value, jax.Array) and arrays.is_on_host(value) else None

    def write(self, values: dict[int, np.ndarray]) -> None:
        self.state = tuple([jax.numpy.array(values[id(each)]) for each in part] for part in self._parts)

    def read_from_model(self) -> None:
        self.state = tuple([each.value for each in part] for part in self._parts)

    def write_to_model(self) -> None:
        self.model._jax_state, self.model._jax_state_synced = dict(zip(_PARTS, self.state, strict=True)), False
        self.model.jax_state_sync()

    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        from firstfault._integrations.jax.diagnose.investigation import explain_step

        def step(state: Any, data: Any) -> Any:
            logs, state = self.model.train_step(state, data)
            return logs[symptom.name] if symptom.variable is None else state[home[0]][home[1]]

        home = self._homes.get(id(symptom.variable), (0, 0))
        held = [each for part in self._parts for each in part]
        roles = [self.variables.roles.get(id(each), "other") for each in held]
        try:
            with self.unwatched():
                yield explain_step(
                    step, self.state, batch, [each.path for each in held], roles, symptom, place, self.keep_evidence
                )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise NotReproduced(f"its code cannot be traced ({type(error).__name__})") from None


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _lately.append(weakref.ref(self))
        return method(self, *args, **kwargs)

    return wrapper


def _names_for(shapes: list[tuple[int, ...]]) -> list[str] | None:
    """A step has just been traced, and the newest owner of such a list is the one that it used."""
    for owner in (each() for each in reversed(list(_lately))):
        for part in ("trainable_variables", "non_trainable_variables") if hasattr(owner, "layers") else ("variables",):
            if [each.shape for each in getattr(owner, part, ())] == shapes:
                return [each.path for each in getattr(owner, part)]
    return None
