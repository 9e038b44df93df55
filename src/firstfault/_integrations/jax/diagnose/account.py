"""A trace through recorded operations, told as a finding."""

from __future__ import annotations

from typing import Any

from firstfault import _native
from firstfault._base.findings import Finding, Phase, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.tracing import masked_at, note_inner_frame, set_path
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.diagnose.recorder import MOVES, BadInput, Op, Recorder
from firstfault._integrations.jax.diagnose.wording import describe, finding_of, kernel_call, operand
from firstfault._native import Explanation, Source


class Account:
    def __init__(self, call: Call, recorder: Recorder, trace: _native.Trace) -> None:
        self._call, self._recorder, self._trace = call, recorder, trace
        self.stats = recorder.graph.value(trace.origin).stats
        self.arrival: BadInput | None = recorder.arrivals.get(trace.origin)
        self.path = [recorder.ops[each] for each in trace.path]
        self.op: Op | None = self.path[0] if self.path else None
        self.backward, self.forward = False, None
        if self.arrival is None and self.op is not None:
            self.backward = self.op.site.backward or self._is_derivative(self.op)
            if self.backward:
                self.forward = self.op.forward if self.op.site.backward else recorder.primal_of(self.op)

    def operations(self) -> set[object]:
        """Those whose operands the cause rules need."""
        return {(op.site, op.rounds) for op in (self.op, self.forward) if op is not None}

    def finding(self, ending: str) -> Finding:
        """`ending` names the symptom."""
        finding = self._computed() if self.arrival is None else self._arrived(self.arrival)
        finding.label = finding.label or arrays.label(self.stats)
        set_path(finding, self._steps(), ending)
        if self.op is not None and self.op.rounds and self.arrival is None:
            rounds = ", ".join(map(str, self.op.rounds))
            finding.notes.append(f"it is in round {rounds} of a loop inside the jitted function, counting from 0")
        note_inner_frame(finding)
        return finding

    def place(self, op: Op, *, outside_custom: bool = False) -> Place:
        return op.site.place(outside_custom=outside_custom).inside(self._call.place)

    def _is_derivative(self, op: Op) -> bool:
        """Part of a derivative is computed in the forward pass, and nothing but the backward pass reads it."""
        if not op.site.differentiated or self._recorder.primal_of(op) is op:
            return False
        pending, seen, graph = [op], {op.id}, self._recorder.graph
        while pending:
            current = pending.pop()
            first = graph.first_output(current.id)
            count = 1 if current.synthetic else len(current.site.equation.outvars)
            for reader in (each for at in range(count) for each in self._recorder.readers.get(first + at, ())):
                if reader.site.backward or reader.id in seen:
                    continue
                if not reader.synthetic and reader.site.line != op.site.line:
                    return False
                seen.add(reader.id)
                pending.append(reader)
        return any(each.site.backward for each in self.path)

    def _computed(self) -> Finding:
        op = self.op
        assert op is not None
        named, phase, evidence = self.forward or op, self._phase(), self._hidden()
        name, is_custom = named.site.name, self.backward and op.site.custom is not None
        if is_custom:
            name = op.site.custom_name()
            evidence["forward"] = _native.Call(name, "custom_function", [], [])
        elif self.forward is not None:
            evidence["forward"] = self._kernel_call(self.forward, name)
        call = self._kernel_call(op, op.site.kernel if self.backward else name)
        explanation = _native.explain(phase=phase, call=call, **evidence)
        place = self.place(op if is_custom else named, outside_custom=is_custom)
        finding = self._finding(explanation, place, phase=phase, op=name.lower(), module=named.site.module)
        finding.module = finding.module or self._call.step.graphs.module_of([code for code, _ in named.site.frames])
        finding.operands = [describe(name, cell.array) for name, cell in zip("xyz", named.inputs or (), strict=False)]
        if self.backward:
            finding.label = f"in its gradient, {arrays.label(self.stats)}"
        if op.site.primitive == "gather" and self.stats.nan:
            finding.cause = f"{name} is given an index that is out of bounds, and fills the result with NaN there."
            finding.fix = "Keep each index below the length of its axis. For an embedding, check the vocabulary's size."
        if op.site.primitive == "shard_map":
            finding.phase = None
            finding.notes.append("the operations inside shard_map are not told apart")
        return finding

    def _arrived(self, arrival: BadInput) -> Finding:
        name = self._call.step.names[arrival.key] if isinstance(arrival.key, int) else ""
        stored = arrival.source in (Source.parameter, Source.buffer)
        trains = any(each.site.differentiated for each in self.path)
        phase = "state" if stored else "input" if trains else "optimizer"
        call = _native.Call("", "", [], [operand("", arrival.array)])
        explanation = _native.explain(phase=phase, call=call, source=arrival.source.name, tensor=name, **self._hidden())
        reader = next((each for each in self.path if not each.synthetic), None)
        place = self._call.place if name or reader is None else self.place(reader)
        finding = self._finding(explanation, place, phase=phase, tensor=name or None)
        finding.operands = [describe(name or "value", arrival.array)]
        finding.label = f"in {name}, " if name else "reads a constant in which "
        finding.label += arrays.label(self.stats)
        return finding

    def _finding(self, explanation: Explanation, place: Place, **fields: Any) -> Finding:
        kind = kind_of(self.stats)
        return finding_of(explanation, kind, "reproduced", place, step=self._call.number, **fields)

    def _hidden(self) -> dict[str, Any]:
        backward = [each for each in self.path if each.site.backward and not each.synthetic]
        hider = self._recorder.hider_of(self._trace.origin, backward)
        if hider is None or not hider.site.differentiated:  # such as a schedule that keeps its best loss
            return {}
        return {"hidden_by": hider.site.name, "hidden_at": str(self.place(hider))}

    def _phase(self) -> Phase:
        assert self.op is not None
        if self.backward:
            return "backward"
        if self.op.site.differentiated:
            return "forward"
        if self.op.from_gradient or not any(each.site.differentiated for each in self.path):
            return "clip" if self.op.site.mentions("clip") else "optimizer"
        return "forward" if self.op.from_state else "input"

    def _kernel_call(self, op: Op, name: str) -> _native.Call:
        graph, ops = self._recorder.graph, self._recorder.ops
        return kernel_call(op, name, lambda value: masked_at(graph, value, lambda at: self.place(ops[at])))

    def _steps(self) -> list[str]:
        steps = [] if self.arrival is None else [self.arrival.source.name]
        home = None if self.op is None else self.op.site.module
        for op in self.path:
            named = (self.forward if op is self.op else op.forward) or op
            step = (op.site.module != home and op.site.module) or named.site.name
            if (op is self.op or not (op.synthetic or op.site.primitive in MOVES)) and step not in steps[-1:]:
                steps.append(step)
        return steps
