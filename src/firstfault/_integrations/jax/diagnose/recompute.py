"""One equation, run again on the CPU in float64, for a second opinion on the installation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from firstfault._base.findings import Finding
from firstfault._diagnosis.second_opinion import Suspect, reconsider
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.diagnose.account import Account
from firstfault._integrations.jax.diagnose.precision import in_float64, widely
from firstfault._native import Stats

_KERNELS = {
    "conv_general_dilated": "convolution",
    "reduce_window_max": "pool",
    "reduce_window_sum": "pool",
    "select_and_scatter_add": "pool",
}


def blame_installation(finding: Finding, account: Account) -> Finding | None:
    op = account.op
    if op is None or account.arrival is not None or not op.inputs or not op.outputs:
        return None
    given, made = [each.array for each in op.inputs], [each.array for each in op.outputs]
    floats = [each for each in given if arrays.is_float(each.dtype)]
    suspect = Suspect(
        kernel=_KERNELS.get(op.site.primitive, op.site.kernel),
        device=str(next(iter(made[0].devices()))) if isinstance(made[0], jax.Array) else "cpu",
        dtypes=[str(each.dtype) for each in (*floats, *made) if arrays.is_float(each.dtype)],
        operands=list(map(arrays.stats_of, floats)),
    )
    return reconsider(finding, suspect, lambda: _recomputed(op.site.equation, given))


def _recomputed(equation: Any, operands: Sequence[Any]) -> list[Stats]:
    with widely():
        return list(map(arrays.stats_of, in_float64(equation, list(map(np.asarray, operands)))))
