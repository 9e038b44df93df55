"""One kernel, run again on the CPU in float64, for a second opinion on the installation."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base.findings import Finding
from firstfault._diagnosis.second_opinion import Suspect, reconsider
from firstfault._integrations.tensorflow import kernels, tensors
from firstfault._integrations.tensorflow.diagnose.recorder import Op
from firstfault._native import Stats


def blame_installation(finding: Finding, op: Op) -> Finding | None:
    """`op` made the bad value of the finding."""
    if op.inputs is None or kernels.effect_of(op.site.kind) is not kernels.Effect.NONE:
        return None
    given, made = [each.tensor for each in op.inputs], [each.tensor for each in op.outputs]
    suspect = Suspect(
        kernel=op.site.kernel,
        device=made[0].device.rpartition("device:")[2],
        dtypes=[each.dtype.name for each in (*given, *made) if each.dtype.is_floating or each.dtype.is_complex],
        operands=[tensors.stats_of(each) for each in given if each.dtype.is_floating],
        numbers=[each for each in op.site.settings.values() if isinstance(each, float)],
    )
    return reconsider(finding, suspect, lambda: _in_float64(op, given))


def _in_float64(op: Op, given: list[Any]) -> list[Stats]:
    types = {each.name for each in kernels.definition_of(op.site.kind).attr if each.type == "type"}
    floats = {name for name, value in op.site.settings.items() if name in types and tf.as_dtype(value).is_floating}
    settings = op.site.settings | dict.fromkeys(floats, tf.float64.as_datatype_enum)
    with tf.device("CPU:0"):
        wide = [
            tensors.tensor_of(tensors.on_host(each).astype(np.float64)) if each.dtype.is_floating else each
            for each in given
        ]
        made = tensors.run(op.site.kind, wide, tuple(part for each in settings.items() for part in each), op.site.count)
    return [tensors.stats_of(each) for each in made]
