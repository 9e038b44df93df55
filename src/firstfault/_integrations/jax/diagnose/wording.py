"""Between JAX's terms and those of the engine's rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base.findings import operand_of
from firstfault._diagnosis.search.explaining import Dialect, with_functions
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.diagnose.recorder import Cell, Op

_NAMES = ("x", "y", "z", "w")
_IN_JAX = (
    *with_functions("jnp."),
    (r"x\.log\(\)\.sum\(\)", "jnp.log(x).sum()"),
    (r"logsigmoid", "log_sigmoid"),
    (r" Or select first: f\(x\[ok\]\)\.", ""),
    (r"torch\.finfo", "jnp.finfo"),
    (r"call \.float\(\) on its operands, outside autocast", "call .astype(jnp.float32) on its operands"),
    (r"Use a GradScaler or lower", "Lower"),
    (r"firstfault\.clip_grad_norm_", "firstfault.optax.clip_by_global_norm"),
    (r" For kl_div with a log target, set log_target=True\.", ""),
    (r"Pass correction=0", "Pass ddof=0"),
    (r"set drop_last=True", "drop it"),
    (r"in float32 and use autocast", "in float32 and cast them inside the step"),
    (r"backward method", "derivative rule"),
    (r"Change (.+)\.backward\.", r"Change the derivative rule of \1."),
)
in_jax = Dialect(_IN_JAX)
finding_of = in_jax.finding_of


def operand(name: str, array: Any, masked_at: str | None = None) -> _native.Operand:
    is_opaque = arrays.is_opaque(array.dtype)
    try:
        return _native.Operand(name, [] if is_opaque else np.asarray(array), masked_at is not None, masked_at or "")
    except TypeError:  # a type that the engine does not read
        return _native.Operand(name, np.asarray(array).real.astype(np.float64))


def describe(name: str, array: Any) -> dict[str, Any]:
    stats = arrays.stats_of(array) if arrays.is_float(array.dtype) else _native.Stats()
    return operand_of(name, str(array.dtype), array.shape, stats)


def kernel_call(op: Op, name: str, masked_at: Callable[[int], str | None]) -> _native.Call:
    """The rules know softmax and cholesky as one kernel each, and JAX spells them out."""
    site, cells, kernel, numbers = op.site, op.inputs or [], op.site.kernel, {}
    if site.primitive == "integer_pow":
        numbers = {"y": site.equation.params["y"]}
    elif kernel == "sub" and len(cells) == 2 and site.mentions("softmax"):
        shapes = zip(cells[0].array.shape, cells[1].array.shape, strict=False)
        numbers = {"axis": next((at for at, (whole, reduced) in enumerate(shapes) if whole != reduced), -1)}
        cells, kernel = cells[:1], "softmax"
    elif op.enclosing and site.function not in ("", "where") and any(map(_is_plain_nan, cells)):
        cells, kernel = op.enclosing, site.function

    def given(name: str, cell: Cell) -> _native.Operand:
        if cell.literal and cell.array.ndim == 0 and arrays.is_float(cell.array.dtype):
            return _native.Operand(name, float(cell.array.real))
        return operand(name, cell.array, masked_at(cell.value))

    inputs = [given(*each) for each in zip(_NAMES, cells, strict=False)]
    inputs += [_native.Operand(*each) for each in numbers.items()]
    return _native.Call(name, kernel, inputs, [operand("", each.array) for each in op.outputs[: len(_NAMES)]])


def _is_plain_nan(cell: Cell) -> bool:
    return cell.literal and arrays.is_float(cell.array.dtype) and arrays.stats_of(cell.array).nan > 0
