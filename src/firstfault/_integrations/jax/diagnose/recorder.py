"""Records a replayed jaxpr: its loops, the forward equation of each gradient, and the norms of a clip."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from firstfault._diagnosis.search.recording import FINITE, Cell, Framework, Key, Op, Recorder, Rounds
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.diagnose.sites import Frames, JaxSite
from firstfault._native import Stats

_MOVES = """broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice dynamic_update_slice
    expand_dims gather name optimization_barrier pad reshape reshard rev scatter sharding_constraint slice sort split
    squeeze stack stop_gradient tile top_k transpose unstack"""
_KEEPS_MASKS = """select_n add add_any sub neg max min clamp abs reduce_max reduce_min reduce_window_max
    reduce_window_min cummax cummin"""
JAX = Framework(
    "jax",
    is_array=lambda value: isinstance(value, jax.Array) and not value.is_deleted(),
    stats_of=lambda value: arrays.stats_of(value) if arrays.is_float(getattr(value, "dtype", int)) else Stats(),
    to_numpy=lambda array: np.zeros(0) if arrays.is_opaque(array.dtype) else np.asarray(array),
    sanitize=lambda array: jnp.where(jnp.isfinite(array), array, np.asarray(FINITE, array.dtype)),
    moves=set(_MOVES.split()),
    selects=("select_n", "gather", "scatter", "slice", "dynamic_slice"),
    products=("mul", "div"),
    keeps_masks=set(_KEEPS_MASKS.split()),
)


class JaxRecorder(Recorder):
    """Records one replay of a jaxpr."""

    framework = JAX

    def __init__(self, sanitized: Collection[Key], kept: Collection[object], deadline: float) -> None:
        super().__init__(sanitized, kept, deadline)
        self.divisor: Cell | None = None  # the first infinite norm that a gradient or a limit was divided by
        self.enclosing: list[Cell] = []  # the arguments of the innermost jitted function
        self._by_line: dict[Frames, list[Op]] = {}  # the operations of the forward pass

    def synthetic(self, site: JaxSite, rounds: Rounds, inputs: list[Cell], made: Sequence[Any]) -> list[Cell]:
        """Record a loop's own slicing or stacking, or a whole round of it, as a single operation."""
        found = list(map(JAX.stats_of, made))
        return self._add(Op(site, rounds, synthetic=True), inputs, made, found, keeps_masks=True)

    def primal_of(self, op: Op) -> Op:
        """Return the first operation of this run of a line. JAX computes parts of its derivative straight after it."""
        primal, at = op, op.id - 1
        while at >= 0 and not self.ops[at].synthetic and self.ops[at].site.line == op.site.line:
            earlier = self.ops[at]
            if earlier.rounds != op.rounds or earlier.site.backward:
                break
            primal, at = primal if earlier.site.kind in JAX.moves else earlier, at - 1
        return primal

    def _index(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        op.serials = frozenset(cell.serial for cell in (*inputs, *outputs))
        if op.site.differentiated and not op.site.backward:
            self._by_line.setdefault(op.site.line, []).append(op)
        if op.inputs is not None:
            op.enclosing = self.enclosing

    def _forward_of(self, op: Op, inputs: list[Cell]) -> Op | None:
        """Choose among the runs of a line. The right one shares a value with its derivative, or a round of a loop."""
        runs = [run for run in self._by_line.get(op.site.line, ()) if run.rounds == op.rounds]
        shared = [run for run in runs if any(cell.serial in run.serials for cell in inputs)]
        chosen = shared or [run for run in runs if run.made_bad] or runs
        return self.primal_of(chosen[-1]) if chosen else None

    def _follow_gradient(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        suspects = (cell for cell in inputs if cell.from_gradient and self.is_suspect(cell))
        self.bad_gradient, kind = self.bad_gradient or next(suspects, None), op.site.kind
        if kind == "div" and self.divisor is None and self._is_infinite_norm(inputs[-1]):
            self.divisor = inputs[-1]
        squares = kind == "square" or op.site.equation.params.get("y") == 2
        squares |= kind in ("mul", "dot_general") and inputs[0].norm == inputs[-1].norm
        if outputs:
            self._follow_squares(inputs, outputs[0], squares=squares, merges=self.divisor is None)
