"""What each of TensorFlow's operations does besides computing its results."""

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
    NONE = enum.auto()
    ROOT = enum.auto()  # none, but a norm ends in it
    READS = enum.auto()  # a variable
    WRITES = enum.auto()
    FOREIGN = enum.auto()  # running it again would change the program, or give other results


def name_of(kind: str | bytes) -> str:
    return kind.decode() if isinstance(kind, bytes) else kind


@functools.cache
def definition_of(kind: str) -> Any:
    return op_def_registry.get(kind)


@functools.cache
def effect_of(kind: str | bytes) -> Effect:
    kind = name_of(kind)
    if kind in _READS:
        return Effect.READS
    if (definition := definition_of(kind)) is None or any(each.type == "func" for each in definition.attr):
        return Effect.FOREIGN
    if any(each.type == tf.resource.as_datatype_enum for each in definition.input_arg):
        return Effect.WRITES if kind.startswith(_WRITES) else Effect.FOREIGN
    if (definition.is_stateful and not kind.startswith(_REPEATABLE)) or "Dataset" in kind or "PyFunc" in kind:
        return Effect.FOREIGN
    return Effect.ROOT if kind in ("Sqrt", "Rsqrt") else Effect.NONE
