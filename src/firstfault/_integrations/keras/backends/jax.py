"""Runs Keras steps on JAX, where the state is not in the variables: `fit` hands it from one call to the next."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.recording import CannotReplay
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.jax import arrays, integration
from firstfault._integrations.keras.backends.base import Backend, Logs, Take, Values
from firstfault._integrations.keras.compat import BaseOptimizer, PartialBatchList
from firstfault._runtime.patch import Function, patch

_PARTS = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")


class JaxBackend(Backend):
    """Holds the state that `fit` passes to the compiled step."""

    unwatched, credit = staticmethod(integration.paused), staticmethod(integration.add_steps)
    observing_gradients = staticmethod(integration.listening)

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self.runs_python |= not model.jit_compile
        self.state: Any = ()
        self._takes_several = model.steps_per_execution > 1 and PartialBatchList is not None  # batches, as one item
        self._is_on_cpu = jax.default_backend() == "cpu"  # where no guard forbids a transfer to the host
        moments = model.optimizer.variables if model.optimizer else []
        self._parts = [model.trainable_variables, model.non_trainable_variables, moments, model.metrics_variables]
        self._homes = {id(held): (n, at) for n, part in enumerate(self._parts) for at, held in enumerate(part)}

    @staticmethod
    def install() -> None:
        recent: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=8)  # called with their state

        def noting(method: Function) -> Function:
            def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
                recent.append(weakref.ref(self))
                return method(self, *args, **kwargs)

            return wrapper

        patch(keras.Layer, "stateless_call", noting)
        patch(BaseOptimizer, "stateless_apply", noting)
        patch(keras.optimizers.LossScaleOptimizer, "stateless_apply", noting)
        integration.namers.append(lambda shapes: _names_for(shapes, [owner() for owner in list(recent)]))

    @staticmethod
    def supports(model: Any) -> bool:
        is_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
        return Backend.supports(model) and not is_nnx

    def train(self, take: Take, *args: Any) -> Any:
        self.state, iterator = args
        logs = take(next(iterator))
        for batch in () if self._takes_several else itertools.islice(iterator, self.model.steps_per_execution - 1):
            logs = take(batch)
        return logs, self.state

    def execute(self, given: Any) -> Logs:
        logs, self.state = self.function(self.state, iter([given]))
        return logs

    def split(self, given: Any) -> list[Any]:
        if not self._takes_several:
            return [given]
        if isinstance(given, PartialBatchList):
            return list(given)
        leaves, structure = jax.tree.flatten(given)
        return [jax.tree.unflatten(structure, parts) for parts in zip(*map(arrays.on_host, leaves), strict=True)]

    def count(self, given: Any) -> int:
        if not self._takes_several:
            return 1
        return len(given if isinstance(given, PartialBatchList) else jax.tree.leaves(given)[0])

    def is_stacked(self, given: Any) -> bool:
        return self._takes_several and not isinstance(given, PartialBatchList)

    def join(self, batch: Any) -> Any:
        return PartialBatchList([batch]) if self._takes_several else batch

    def step(self, batch: Any) -> Logs:
        return self.execute(self.join(jax.device_put(batch)))

    def try_step(self, batch: Any) -> Logs:
        with self.unwatched(), jax.debug_nans(False), jax.debug_infs(False):
            return self.step(batch)

    def plain_step(self, batch: Any) -> None:
        with jax.disable_jit(), jax.debug_nans(False), jax.debug_infs(False):
            self.model.train_step(self.state, jax.device_put(batch))

    def test_step(self, batch: Any, *, compiled: bool = False) -> None:
        state, batch = (self.state[0], self.state[1], self.state[3]), jax.device_put(batch)
        with jax.debug_nans(False), jax.debug_infs(False):
            if self.model.run_eagerly or not self.model.jit_compile:
                self.model.test_step(state, batch)
            else:  # a compiled step can fail only while it is traced
                jax.eval_shape(functools.partial(self.model.test_step, state), batch)

    def value(self, variable: Any) -> Any:
        home = self._homes.get(id(variable))
        return variable.value if home is None else self.state[home[0]][home[1]]

    def on_host(self, value: Any) -> Any:
        return np.asarray(value) if self._is_on_cpu else arrays.on_host(value)

    def free_view(self, value: Any) -> Any:
        return np.asarray(value) if isinstance(value, jax.Array) and arrays.is_on_host(value) else None

    def _write(self, values: Values) -> None:
        self.state = tuple([jax.numpy.array(values[id(variable)]) for variable in part] for part in self._parts)

    def read_from_model(self) -> None:
        # A validation that has not ended has taken the values out of the variables.
        outside = getattr(self.model, "_jax_state", None) or {}
        self.state = tuple(
            list(outside[name]) if name in outside and part and part[0]._value is None else [it.value for it in part]
            for name, part in zip(_PARTS, self._parts, strict=True)
        )

    def write_to_model(self) -> None:
        self.model._jax_state, self.model._jax_state_synced = dict(zip(_PARTS, self.state, strict=True)), False
        self.model.jax_state_sync()

    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        from firstfault._integrations.jax.diagnose.investigation import explain_step

        def step(state: Any, data: Any) -> Any:
            logs, state = self.model.train_step(state, data)
            return logs[symptom.name] if symptom.variable is None else state[home[0]][home[1]]

        home = self._homes.get(id(symptom.variable), (0, 0))
        held = [variable for part in self._parts for variable in part]
        names = [variable.path for variable in held]
        roles = [self.variables.roles.get(id(variable), "other") for variable in held]
        try:
            with self.unwatched():
                yield explain_step(step, self.state, batch, names, roles, symptom, place, self.keep_evidence)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise CannotReplay(f"its code cannot be traced ({type(error).__name__})") from None


def _names_for(shapes: list[tuple[int, ...]], owners: list[Any]) -> list[str] | None:
    """Name a traced step's list of arrays after the variables of the newest layer or optimizer with these shapes."""
    for owner in reversed(owners):
        for part in ("trainable_variables", "non_trainable_variables") if hasattr(owner, "layers") else ("variables",):
            if [variable.shape for variable in getattr(owner, part, ())] == shapes:
                return [variable.path for variable in getattr(owner, part)]
    return None
