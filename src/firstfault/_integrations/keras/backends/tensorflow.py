"""Runs Keras steps on TensorFlow."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.recording import CannotReplay
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend, KeptTable, Logs, Take
from firstfault._integrations.tensorflow import integration, tensors, variables
from firstfault._runtime import process

_OUTWARD = ("PyFunc", "EagerPyFunc", "Print", "Write")  # how the names of such operations begin


class TensorflowBackend(Backend):
    """Takes the batches from the iterator itself, since a traced function would not give them back."""

    unwatched, credit = staticmethod(integration.paused), staticmethod(integration.add_steps)
    observing_gradients = staticmethod(integration.listening)

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self.runs_python |= tf.config.functions_run_eagerly()
        self._has_outward_op: bool | None = None

    @staticmethod
    def supports(model: Any) -> bool:
        return Backend.supports(model) and model._distribute_strategy is None and not tf.distribute.has_strategy()

    def train(self, take: Take, *args: Any) -> Any:
        logs = take(next(args[0]))
        for batch in itertools.islice(args[0], self.model.steps_per_execution - 1):
            logs = take(batch)
        return logs

    def step(self, batch: Any) -> Logs:
        if isolation.is_diagnosing() and self._acts_outside(batch):
            return self.model.train_step(_as_tensors(batch))
        return self.function([batch])

    def try_step(self, batch: Any) -> Logs:
        with self.unwatched():
            return self.step(batch) if self._acts_outside(batch) else self._experimental([_as_tensors(batch)])

    def plain_step(self, batch: Any) -> None:
        with self.unwatched():
            self.model.train_step(_as_tensors(batch))

    def may_come_from_nan(self, error: Exception) -> bool:
        is_from_values = self.runs_python or isinstance(error, tf.errors.OpError)
        return is_from_values and not isinstance(error, tf.errors.ResourceExhaustedError)

    def value(self, variable: Any) -> Any:
        held = variable._value
        return tensors.run("ReadVariableOp", [held._handle], ("dtype", held._dtype.as_datatype_enum))[0]

    def is_followed(self, variable: Any) -> bool:
        return (known := variables.known.get(variable._value._handle._id)) is not None and known.is_followed

    def keep_table(self, variable: Any) -> KeptTable | None:
        if (known := variables.known.get(variable._value._handle._id)) is None or (kept := known.keep_table()) is None:
            return None
        return KeptTable(lambda: tensors.on_host(kept.tensor()), functools.partial(kept.is_unchanged, known))

    def on_host(self, value: Any) -> Any:
        return tensors.on_host(value) if tensors.is_tensor(value) else np.asarray(value)

    def free_view(self, value: Any) -> Any:
        is_free = tensors.is_tensor(value) and value.dtype.is_floating and tensors.is_on_host(value.device)
        return tensors.on_host(value) if is_free else value if type(value) is np.ndarray else None

    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        from firstfault._integrations.tensorflow.diagnose.foreign import explain_step

        step = self.model.train_step if self._acts_outside(batch) else lambda data: self._experimental([data])
        finding = explain_step(lambda: step(_as_tensors(batch)), symptom, place, self.keep_evidence)
        if finding is None:
            raise CannotReplay("it gave finite values")
        yield finding

    def _acts_outside(self, batch: Any) -> bool:
        """Return whether the traced step prints or calls Python, which it does on TensorFlow's unguarded threads."""
        if self._has_outward_op is None and self.has_own_code() and not self.runs_python:
            graph = tf.function(self.model.train_step).get_concrete_function(_as_tensors(batch)).graph.as_graph_def()
            nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
            self._has_outward_op = any(node.op.startswith(_OUTWARD) for node in nodes)
        return bool(self._has_outward_op)

    @functools.cached_property
    def _experimental(self) -> Any:
        """Return a step for experiments. A run that goes on needs the random state of its own traced function."""
        session = process.current()
        is_ending = session is not None and session.policy == "stop" and not self.variables.scalers
        return self.function if is_ending else self.model._make_function(self.model.train_step)


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: tf.constant(leaf) if type(leaf) is np.ndarray else leaf, batch)
