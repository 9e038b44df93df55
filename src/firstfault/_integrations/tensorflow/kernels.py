"""Says what each of TensorFlow's operations does besides computing its results."""

from __future__ import annotations

import enum
import functools
from typing import Any

import tensorflow as tf

from firstfault._integrations.tensorflow.compat import op_def_registry

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSlice", "RngReadAnd")
_REPEATABLE = ("CudnnRNN", "TensorList", "Empty", "CheckNumerics")  # they are marked as having state, and have none


class Effect(enum.Enum):
    """Says how an operation is to be taped and replayed."""

    NONE = enum.auto()
    ROOT = enum.auto()  # none, but a norm ends in it
    READS = enum.auto()  # a variable
    WRITES = enum.auto()
    FOREIGN = enum.auto()  # running it again would change the program, or give other results


@functools.cache
def definition_of(kind: str) -> Any:
    """Return the operation's `OpDef`, or None for a function."""
    return op_def_registry.get(kind)


@functools.cache
def effect_of(name: str | bytes) -> Effect:
    """Classify an operation by its name and its definition."""
    if (kind := tf.compat.as_str(name)) in _READS:
        return Effect.READS
    if (definition := definition_of(kind)) is None or any(attr.type == "func" for attr in definition.attr):
        return Effect.FOREIGN
    if any(arg.type == tf.resource.as_datatype_enum for arg in definition.input_arg):
        return Effect.WRITES if kind.startswith(_WRITES) else Effect.FOREIGN
    if (definition.is_stateful and not kind.startswith(_REPEATABLE)) or "Dataset" in kind or "PyFunc" in kind:
        return Effect.FOREIGN
    return Effect.ROOT if kind in ("Sqrt", "Rsqrt") else Effect.NONE
