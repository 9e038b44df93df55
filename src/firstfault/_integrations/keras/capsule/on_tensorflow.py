"""A capsule's part for the TensorFlow backend."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import closures, debugger
from firstfault._diagnosis.capsule.arrays import is_numeric
from firstfault._integrations.keras.capsule import earlier


def facts() -> dict[str, Any]:
    return {"tensorflow": tf.__version__}


def configure(manifest: dict[str, Any]) -> None:
    pass


def is_bookkeeping(attribute: str) -> bool:
    """What checkpoints need. It is made again when it is asked for."""
    return attribute.startswith("_self_") and attribute != "_self_setattr_tracking"


class Packer(earlier.Packer):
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
        values = self._values.get(id(tensor))
        options = None
        if isinstance(tensor, tf.Variable):
            options = {"trainable": tensor.trainable, "name": tensor.name.partition(":")[0]}
        return {"sort": "tensor", "part": self._part(np.asarray(tensor) if values is None else values), "of": options}


class Unpacker(closures.Unpacker):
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


def debug(step: Callable[[], object], evidence: Any, finding: Finding) -> None:
    """`evidence` is the account. The step is run eagerly as far as its operation."""
    values: dict[str, Any] = {}
    scopes: list[debugger.Scope] = []
    if evidence.bad_input is not None:
        values = {"operands": {"value": evidence.bad_input.array}}
    elif (op := evidence.forward or evidence.op).inputs is not None:
        values = debugger.values_of(_tensors(op.inputs), _tensors(op.outputs))
        if op is not evidence.op:
            values["backward_operands"] = debugger.values_of(_tensors(evidence.op.inputs), [])["operands"]
        scopes = _scopes_at(step, op, finding)
    debugger.interact(finding, values, scopes=scopes)


def _tensors(cells: Any) -> list[Any]:
    return [each.array for each in cells or ()]


def _scopes_at(step: Callable[[], object], op: Any, finding: Finding) -> list[debugger.Scope]:
    found: list[debugger.Scope] = []

    def heard(kind: str, inputs: Any, *_: Any, **__: Any) -> None:
        if not found and kind == op.site.kind and debugger.are_alike(inputs, _tensors(op.inputs)):
            found.extend(debugger.scopes_at(finding, sys._getframe(), _scopes_at.__code__))

    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    op_callbacks.add_op_callback(heard)
    try:
        with contextlib.suppress(Exception):
            step()
    finally:
        op_callbacks.remove_op_callback(heard)
        tf.config.run_functions_eagerly(was_eager)
    return found
