"""Says what each of TensorFlow's operations does besides computing its results, and reads its settings."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.compat import op_def_registry
from firstfault._native import TfEffect

Effect = TfEffect
READING, WRITING = (Effect.READS, Effect.GATHERS), (Effect.WRITES, Effect.ASSIGNS)
_EFFECTS = {
    **dict.fromkeys(("ReadVariableOp", "VariableShape"), Effect.READS),
    **dict.fromkeys(("ResourceGather", "ResourceGatherNd"), Effect.GATHERS),
    "AssignVariableOp": Effect.ASSIGNS,
}
_BY_ROWS = ("ResourceSparseApply", "ResourceScatter")
_WRITES = ("Assign", "ResourceApply", *_BY_ROWS, "ResourceStridedSlice", "RngReadAnd")
_REPEATABLE = ("CudnnRNN", "TensorList", "Empty", "CheckNumerics")  # they are marked as having state, and have none


@functools.cache
def definition_of(kind: str) -> Any:
    """Return the operation's `OpDef`, or None for a function."""
    return op_def_registry.get(kind)


@functools.cache
def effect_of(kind: str) -> Effect:
    """Classify an operation by its name and its definition."""
    if kind in _EFFECTS:
        return _EFFECTS[kind]
    if (definition := definition_of(kind)) is None or any(attr.type == "func" for attr in definition.attr):
        return Effect.FOREIGN
    if any(arg.type == tf.resource.as_datatype_enum for arg in definition.input_arg):
        return Effect.WRITES if kind.startswith(_WRITES) else Effect.FOREIGN
    if (definition.is_stateful and not kind.startswith(_REPEATABLE)) or "Dataset" in kind or "PyFunc" in kind:
        return Effect.FOREIGN
    return Effect.ROOT if kind in ("Sqrt", "Rsqrt") else Effect.NONE


def indices_at(kind: str) -> int | None:
    """Return the position of the operand that names the rows, if the operation writes only some."""
    if not kind.startswith(_BY_ROWS) or definition_of(kind) is None:
        return None
    return next((at for at, arg in enumerate(definition_of(kind).input_arg) if arg.name == "indices"), None)


def classify(name: str | bytes) -> tuple[int, int | None]:
    """Return an eager operation's effect and the position of its indices, as the native watcher takes them."""
    kind = tf.compat.as_str(name)
    return effect_of(kind).value, indices_at(kind)


def settings_of(op: Any) -> dict[str, Any]:
    """Return the attributes of a graph's operation by name, in the forms that running it eagerly takes."""
    return {attr.name: _plain(op.get_attr(attr.name)) for attr in definition_of(op.type).attr}


def run(kind: str, inputs: list[Any], settings: dict[str, Any], count: int) -> list[Any]:
    """Run a kernel that has `count` results."""
    return tensors.run(kind, inputs, tuple(part for setting in settings.items() for part in setting), count)


def constant_of(op: Any) -> Any:
    """Return the tensor of a `Const` operation."""
    proto = tensors.tensor_of(op.get_attr("value").SerializeToString())
    return tensors.run("ParseTensor", [proto], ("out_type", op.get_attr("dtype").as_datatype_enum))[0]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    return tf.TensorShape(value) if type(value).__name__ == "TensorShapeProto" else value
