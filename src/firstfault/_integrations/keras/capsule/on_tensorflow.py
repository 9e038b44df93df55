"""Adapts Keras's capsule to the TensorFlow backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import closures, debugger
from firstfault._diagnosis.capsule.arrays import is_numeric
from firstfault._integrations.tensorflow.compat import op_callbacks


class Packer(closures.Packer):
    """Adds TensorFlow's tensors, variables and functions to a capsule."""

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, tf.Tensor | tf.Variable):
            if tf.is_symbolic_tensor(value):
                return ("absent", "a value that was left over from tracing")
            if value.dtype.is_numpy_compatible and is_numeric(np.dtype(value.dtype.as_numpy_dtype)):
                return self._share(value, self._tensor)
        if issubclass(kind, tf.distribute.Strategy):
            return ("strategy",)
        if issubclass(kind, tf.data.Dataset | tf.data.Iterator):
            return ("absent", "a Dataset")
        found = super()._reference(value, kind)
        if found is None and issubclass(kind, tf.types.experimental.PolymorphicFunction):
            return ("traced", value.python_function)
        return found

    def _tensor(self, tensor: Any) -> dict[str, Any]:
        values = self._earlier.get(id(tensor))
        options = None
        if isinstance(tensor, tf.Variable):
            options = {"trainable": tensor.trainable, "name": tensor.name.partition(":")[0]}
        return {"sort": "tensor", "part": self._part(np.asarray(tensor) if values is None else values), "of": options}


class Unpacker(closures.Unpacker):
    """Makes TensorFlow's objects again."""

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("strategy",):
                return tf.distribute.get_strategy()
            case ("traced", function):
                return tf.function(function)
        return super()._resolve(reference)

    def _tensor(self, number: int, entry: dict[str, Any]) -> None:
        values = self._arrays.get(entry["part"])
        self.made[number] = tf.constant(values) if entry["of"] is None else tf.Variable(values, **entry["of"])


def debug(step: Callable[[], object], origin: Any, finding: Finding) -> None:
    """Run the step eagerly, and open pdb at the origin with the variables that it had there."""

    def run_watching(on_operation: debugger.OnOperation) -> None:
        def callback(kind: str, inputs: Any, *_: Any, **__: Any) -> None:
            on_operation(kind, inputs)

        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        op_callbacks.add_op_callback(callback)
        try:
            step()
        finally:
            op_callbacks.remove_op_callback(callback)
            tf.config.run_functions_eagerly(was_eager)

    debugger.at_origin(finding, origin, run_watching)
