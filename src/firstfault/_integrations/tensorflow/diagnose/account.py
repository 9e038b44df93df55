"""A trace through recorded operations, told as a finding."""

from __future__ import annotations

import functools
from typing import Any

from firstfault import _native
from firstfault._base.findings import Finding, Phase, kind_of, label
from firstfault._base.source import Place
from firstfault._diagnosis.search.tracing import masked_at, note_inner_frame, set_path
from firstfault._integrations.tensorflow.diagnose import wording
from firstfault._integrations.tensorflow.diagnose.recompute import blame_installation
from firstfault._integrations.tensorflow.diagnose.recorder import MOVES, BadInput, Op, Recorder
from firstfault._integrations.tensorflow.diagnose.sites import layer_names
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._native import Explanation, Source


class Account:
    def __init__(self, tape: Tape, recorder: Recorder, trace: _native.Trace, ending: str) -> None:
        """`ending` names the symptom."""
        self._tape, self._recorder, self._trace, self._ending = tape, recorder, trace, ending
        self.stats = recorder.graph.value(trace.origin).stats
        self.arrival: BadInput | None = recorder.arrivals.get(trace.origin)
        self.path = [recorder.ops[each] for each in trace.path]
        self.op: Op | None = self.path[0] if self.path and self.arrival is None else None
        self.forward = None if self.op is None else self.op.forward

    @property
    def is_carried(self) -> bool:
        """Whether it came from outside straight into the update, as a gradient does that has been through NumPy."""
        trains = self._ending == "loss" or any(each.site.backward for each in self.path)
        return self.arrival is not None and not self.arrival.name and self.arrival.is_late and not trains

    def operations(self) -> set[object]:
        """Those whose operands the cause rules need."""
        return {(op.site, op.rounds) for op in (self.op, self.forward) if op is not None}

    def finding(self) -> Finding:
        finding = self._computed() if self.arrival is None else self._arrived(self.arrival)
        finding.label = finding.label or label(self.stats)
        set_path(finding, self._steps(), self._ending)
        named = self.forward or self.op
        if named is not None and named.rounds and not named.site.mentions("multi_step_on", "train_function"):
            rounds = ", ".join(map(str, named.rounds))
            finding.notes.append(f"it is in round {rounds} of a loop inside the traced function, counting from 0")
        note_inner_frame(finding)
        return finding

    @property
    def phase(self) -> Phase:
        assert self.op is not None
        site = self.op.site
        if site.backward:
            return "backward"
        reaches_loss = self._ending == "loss" or any(each.site.backward for each in self.path)
        if not reaches_loss and (self.op.from_gradient or site.mentions("optimizer", "schedule")):
            return "clip" if site.mentions("clip") else "optimizer"
        if not reaches_loss and any(each.from_gradient for each in self.path):
            return "optimizer"
        return "forward" if self.op.in_model or site.module(self._layers) or site.op is None else "input"

    @functools.cached_property
    def _layers(self) -> set[str]:
        return layer_names()

    def _computed(self) -> Finding:
        op = self.op
        assert op is not None
        named, phase, evidence = self.forward or op, self.phase, self._hidden()
        name: str | None = named.site.name
        if op.site.backward and op.site.custom:
            named, name = op, op.site.custom_name()
            evidence["forward"] = _native.Call(name, "custom_function", [], [])
        elif self.forward is not None:
            evidence["forward"] = self._kernel_call(self.forward, named.site.name)
        elif op.site.backward:
            name = op.site.differentiated_name()
        elif phase == "optimizer":
            evidence |= wording.optimizer_evidence(op) | {"tensor": self._ending}
        call = self._kernel_call(op, op.site.kernel if op.site.backward else op.site.name)
        explanation = _native.explain(phase=phase, call=call, **evidence)
        module = None if phase in ("optimizer", "clip") else named.site.module(self._layers)
        finding = self._finding(explanation, named.site.place(), op.updates, phase=phase, module=module)
        finding.op = name and name.lower()
        finding.operands = [wording.describe(name, cell.tensor) for name, cell in wording.named_inputs(named)[:3]]
        if op.site.backward:
            finding.label = f"in its gradient, {label(self.stats)}"
        return blame_installation(finding, op) or finding

    def _arrived(self, arrival: BadInput) -> Finding:
        name = arrival.name
        trains = self._ending == "loss" or any(each.site.backward for each in self.path)
        trains |= not any(each.from_gradient for each in self.path) and arrival.source is Source.batch
        phase = "state" if name else "input" if trains and not self.is_carried else "optimizer"
        source = Source.tensor if phase == "optimizer" else arrival.source
        call = _native.Call("", "", [], [wording.operand("", arrival.tensor)])
        explanation = _native.explain(phase=phase, call=call, source=source.name, tensor=name, **self._hidden())
        is_constant = arrival.site.kind == "Const"
        place = arrival.site.place() if is_constant else self._tape.place(arrival.site.entry)
        finding = self._finding(explanation, place, arrival.updates, phase=phase, tensor=name or None)
        finding.operands = [wording.describe(name or "value", arrival.tensor)]
        what = name or ("a constant" if is_constant else "the batch" if source is Source.batch else "a tensor")
        finding.label = f"in {what}, {label(self.stats)}"
        return finding

    def _finding(self, explanation: Explanation, place: Place, updates: int, **fields: Any) -> Finding:
        kind = kind_of(self.stats)
        return wording.finding_of(explanation, kind, "reproduced", place, step=self._tape.number + updates, **fields)

    def _hidden(self) -> dict[str, Any]:
        hider = self._recorder.hider_of(self._trace.origin, [each for each in self.path if each.site.backward])
        return {} if hider is None else {"hidden_by": hider.site.name, "hidden_at": str(hider.site.place())}

    def _kernel_call(self, op: Op, name: str) -> _native.Call:
        graph, ops = self._recorder.graph, self._recorder.ops
        return wording.kernel_call(op, name, lambda value: masked_at(graph, value, lambda at: ops[at].site.place()))

    def _steps(self) -> list[str]:
        steps = [] if self.arrival is None else ["tensor" if self.is_carried else self.arrival.source.name]
        home = None if self.op is None else (self.forward or self.op).site.module(self._layers)
        for op in self.path:
            site = (op.forward or op).site
            module = site.module(self._layers)
            step = (module != home and module) or site.name
            if (op is self.op or not (site.kind in MOVES or site.kind.startswith("Assign"))) and step not in steps[-1:]:
                steps.append(step)
        return steps
