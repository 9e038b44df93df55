"""Supplies JAX's part of a finding: the phase, the module and the kernel of an equation."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.search.origin import NamedCells, Origin
from firstfault._diagnosis.search.recording import Input, Op
from firstfault._integrations.jax.diagnose.interpreter import float64_on_cpu, in_float64
from firstfault._integrations.jax.diagnose.recorder import JAX, JaxRecorder
from firstfault._native import Source

_POOLS = ("reduce_window_max", "reduce_window_sum", "select_and_scatter_add")
_KERNELS = {"conv_general_dilated": "convolution", **dict.fromkeys(_POOLS, "pool")}  # as a second opinion names them


class JaxOrigin(Origin):
    """Describes the origin of a bad value in a jaxpr."""

    recorder: JaxRecorder

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.op is not None and not self.backward and self._is_derivative(self.op):
            self.backward, self.forward = True, self.recorder.primal_of(self.op)
        self.op = self.path[0] if self.path else None  # a path always shows what first read a bad input

    def _is_derivative(self, op: Op) -> bool:
        """Return whether this part of the forward pass is read by nothing but the backward pass."""
        if not op.site.differentiated or self.recorder.primal_of(op) is op:
            return False
        pending, seen = [op], {op.id}
        while pending:
            current = pending.pop()
            first = self.recorder.graph.first_output(current.id)
            count = 1 if current.synthetic else len(current.site.equation.outvars)
            for reader in (found for at in range(count) for found in self.recorder.readers.get(first + at, ())):
                if reader.site.backward or reader.id in seen:
                    continue
                if not reader.synthetic and reader.site.line != op.site.line:
                    return False
                seen.add(reader.id)
                pending.append(reader)
        return any(later.site.backward for later in self.path)

    def _of_operation(self, op: Op) -> Finding:
        finding, site = super()._of_operation(op), (self.forward or op).site
        finding.module = finding.module or self.taped.step.graphs.module_of([code for code, _ in site.frames])
        if op.site.kind == "gather" and self.stats.nan:
            finding.reword(Message("search.out_of_bounds", op=finding.op, rule=finding.message))
        if op.site.kind == "shard_map":
            finding.phase = None
            finding.notes.append("the operations inside shard_map are not told apart")
        return finding

    def _phase(self, op: Op) -> Phase:
        if op.site.differentiated:
            return "forward"
        if op.from_gradient or not any(later.site.differentiated for later in self.path):
            return "clip" if op.site.mentions("clip") else "optimizer"
        return "forward" if op.in_model else "input"

    def _entry(self, given: Input) -> tuple[Phase, Source, Place, str]:
        trains = any(op.site.differentiated for op in self.path)
        phase: Phase = "input" if trains else "optimizer"
        phase = "state" if given.source in (Source.parameter, Source.buffer) else phase
        reader = next((op for op in self.path if not op.synthetic), None)
        place = self.taped.place if given.name or reader is None else reader.site.place()
        return phase, given.source, place, f"in {given.name}," if given.name else "reads a constant in which"

    def _module(self, site: Any) -> str | None:
        """Join the scopes, as Flax names one after each module. An einsum names one too."""
        return ".".join(scope for scope in site.scopes if "->" not in scope) or None

    def _may_hide(self, op: Op) -> bool:
        return bool(op.site.differentiated)  # and not, say, a schedule that keeps its best loss

    def _named_inputs(self, op: Op) -> NamedCells:
        return list(zip("xyzw", op.inputs or (), strict=False))

    def _kernel(self, op: Op) -> tuple[str, NamedCells, dict[str, Any]]:
        """Put softmax and cholesky back together: the rules know each as one kernel, and JAX spells them out."""
        site, cells = op.site, self._named_inputs(op)
        if site.kind == "integer_pow":
            return site.kernel, cells, {"y": site.equation.params["y"]}
        if site.kernel == "sub" and len(cells) == 2 and site.mentions("softmax"):
            shapes = enumerate(zip(*(cell.array.shape for _, cell in cells), strict=False))
            return "softmax", cells[:1], {"axis": next((at for at, (whole, peak) in shapes if whole != peak), -1)}
        writes_nan = any(cell.literal and JAX.stats_of(cell.array).nan for cell in op.inputs or ())
        if op.enclosing and site.function not in ("", "where") and writes_nan:
            return site.function, list(zip("xyzw", op.enclosing, strict=False)), {}
        return site.kernel, cells, {}

    def _second_opinion(self, finding: Finding, op: Op) -> Finding | None:
        def recompute(operands: list[Any]) -> list[Any]:
            with float64_on_cpu():
                return in_float64(op.site.equation, list(map(np.asarray, operands)))

        if not op.inputs or not op.outputs:
            return None
        device = str(next(iter(made.devices()))) if isinstance(made := op.outputs[0].array, jax.Array) else "cpu"
        kernel = _KERNELS.get(op.site.kind, op.site.kernel)
        return self._reconsider(finding, op, recompute, kernel=kernel, device=device)
