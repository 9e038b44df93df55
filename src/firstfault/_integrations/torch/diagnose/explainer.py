"""A trace through recorded operations, told as a finding."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from firstfault import _native
from firstfault._base import notes
from firstfault._base.findings import Finding, Phase, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._diagnosis.search.tracing import masked_at, note_inner_frame, set_path
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.diagnose.plan import Call
from firstfault._integrations.torch.diagnose.recompute import blame_installation
from firstfault._integrations.torch.diagnose.recorder import BadInput, Key, Op, Recorder
from firstfault._integrations.torch.diagnose.replay import invoke
from firstfault._integrations.torch.names import Names
from firstfault._integrations.torch.telling import already_bad, operand
from firstfault._native import Explanation, Kind, Source, Trait

_MOST_OPERANDS = 8
_SLICES = ("slice", "select", "index", "index_select", "split", "split_with_sizes", "narrow", "unbind")


class Account:
    """`calls` are the taped calls that the operations ran in; there are none when a step is inspected live."""

    def __init__(self, recorder: Recorder, trace: _native.Trace, names: Names, calls: Mapping[int, Call]) -> None:
        self._recorder, self._trace, self._names, self._calls = recorder, trace, names, calls
        self._value = recorder.graph.value(trace.origin)
        self.arrival: BadInput | None = recorder.arrivals.get(trace.origin)
        self.op: Op = self.arrival.reader if self.arrival else recorder.ops[self._value.producer]
        self.forward = self.op.forward
        while self.forward is not None and self.forward.forward is not None:  # the gradient of a gradient
            self.forward = self.forward.forward
        self.call: Call | None = calls.get(self.op.key[0])

    def operations(self) -> set[Key]:
        """Those whose operands the cause rules need."""
        return {op.key for op in (self.op, self.forward) if op is not None}

    def finding(self, ending: str, maker: Call | None = None, **evidence: Any) -> Finding:
        """`ending` names the symptom. `maker` made the tensor in which the bad value arrived."""
        if self._trace.hidden_by >= 0:
            hider = self._recorder.ops[self._trace.hidden_by]
            evidence |= {"hidden_by": hider.name, "hidden_at": str(self.place(hider))}
        finding = self._arrived(self.arrival, maker, evidence) if self.arrival else self._computed(evidence)
        finding.label = finding.label or tensors.label(self._value.stats)
        finding.step = finding.step if self.call is None else (maker or self.call).step
        if finding.phase == "input" and (consumer := self._consumer()) is not None:
            own = finding.context if consumer.step == finding.step else {}
            finding.step, finding.context = consumer.step, consumer.place.context | own
        set_path(finding, self._steps(), ending)
        note_inner_frame(finding)
        return finding

    def second_opinion(self, finding: Finding) -> Finding | None:
        """The finding that replaces this one if the kernel itself is at fault."""
        return None if self.arrival else blame_installation(finding, self.op)

    def place(self, op: Op, *, outside: Any = None) -> Place:
        frames = [] if op.stack is None else op.stack.frames()
        frames = list(itertools.takewhile(lambda frame: frame[0] is not invoke.__code__, frames))
        codes = [frame[0] for frame in frames]
        if outside in codes:  # the code of a custom function, which is known by the line that applies it
            frames = frames[codes.index(outside) + 1 :]
        call = self._calls.get(op.key[0])
        return Place.of(frames).inside(call.place) if call else Place.of(frames, notes.current)

    def _computed(self, evidence: dict[str, Any]) -> Finding:
        op, named = self.op, self.forward or self.op
        name = op.custom_function.lower() or named.name
        phase = evidence.pop("phase", None) or self._phase()
        if op.custom_function:
            evidence["forward"] = _native.Call(op.custom_function, "custom_function", [], [])
        elif self.forward is not None:
            evidence["forward"] = self._kernel_call(self.forward)
        place = self.place(named, outside=op.custom_forward)
        if op.pointer_kernel is None:
            explanation = _native.explain(phase=phase, call=self._kernel_call(op), **evidence)
        else:
            function = op.custom_function or op.pointer_kernel or (place.location and place.location.function) or ""
            name, explanation = function.lower() or "kernel", _of_pointer_kernel(function, self._value.stats)
        finding = finding_of(explanation, kind_of(self._value.stats), "reproduced", place, phase=phase, op=name)
        finding.module = self._names.module(named.module)
        held = [] if named.operands is None else named.operands.inputs
        described = [tensors.describe(name, value) for name, value, _ in held if isinstance(value, Tensor)]
        finding.operands = described[:_MOST_OPERANDS]
        if op.backward:
            finding.label = f"in its gradient, {tensors.label(self._value.stats)}"
        if op.custom_function:
            finding.notes.append(f"the line in its backward method is {self.place(op)}")
        return finding

    def _arrived(self, arrival: BadInput, maker: Call | None, evidence: dict[str, Any]) -> Finding:
        stored = arrival.source in (Source.parameter, Source.buffer)
        name = self._names.tensor(arrival.tensor) if stored else None
        phase = "state" if stored else "input" if self._is_data(arrival) else self._phase()
        value, reader = arrival.tensor, arrival.reader
        # A batch cut from a table by hand: the table's other rows are not this step's concern.
        if phase == "input" and reader.key[1] in _SLICES and reader.operands is not None:
            value = next((each for each in reader.operands.outputs if tensors.any_bad([each])), value)
        explanation = already_bad(value, arrival.source.name, name, **{**evidence, "phase": phase})
        place = maker.place if maker else self.place(reader)
        finding = finding_of(explanation, kind_of(self._value.stats), "reproduced", place, phase=phase, tensor=name)
        finding.op = traits.op_name(maker.target) if maker and maker.kind == Kind.function.name else None
        finding.module = self._names.module(reader.module) if phase != "input" else None
        finding.operands = [tensors.describe(name or "value", value)]
        if (stats := tensors.stats_if_bad(value)) is not None:
            finding.label = tensors.label(stats) if maker else f"reads a tensor in which {tensors.label(stats)}"
        return finding

    def _is_data(self, arrival: BadInput) -> bool:
        is_computed = arrival.tensor.requires_grad or tensors.address(arrival.tensor) in self._recorder.computed
        return arrival.source is Source.batch or (arrival.given and not is_computed)

    def _phase(self) -> Phase:
        if self.op.backward:
            return "backward"
        call, consumer = self.call, self._consumer()
        if call is None or call.kind == Kind.module.name:
            return "forward"
        if call.kind == Kind.compound.name and call.traits & Trait.DIFFERENTIATES:  # as torch.func.grad
            return "forward"
        updates = any(each.updates for each in self._calls.values())
        if call.from_gradient or (updates and all(each.kind == Kind.function.name for each in self._calls.values())):
            return "optimizer" if updates else "clip"
        if call.from_model or consumer is None or (self.arrival is not None and call.kind == Kind.compound.name):
            return "forward"
        is_model = consumer.kind == Kind.module.name and not consumer.is_loss
        return "input" if is_model or consumer.step != call.step else "forward"

    def _consumer(self) -> Call | None:
        """The call at which the bad value first met the model or its results."""
        calls = (self._calls.get(self._recorder.ops[op].key[0]) for op in self._trace.path)
        return next((call for call in calls if call is not None and call.from_model), None)

    def _kernel_call(self, op: Op) -> _native.Call:
        if op.operands is None:
            return _native.Call(op.name, op.key[1], [], [])
        inputs, outputs = op.operands.inputs, op.operands.outputs
        names = [name for name, _, _ in inputs]
        if op is self.op and 1 < len(outputs) == names.count(names[0]):  # one kernel for a list of tensors
            position = self._trace.origin - self._recorder.graph.first_output(op.id)
            inputs = [
                each
                for at, each in enumerate(inputs)
                if names.count(each[0]) != len(outputs) or at - names.index(each[0]) == position
            ]
            outputs = [outputs[position]]
        given = [self._operand(*each) for each in inputs[: _MOST_OPERANDS * 4]]
        return _native.Call(op.name, op.key[1], given, [operand("", each) for each in outputs[:_MOST_OPERANDS]])

    def _operand(self, name: str, value: Any, value_id: int) -> _native.Operand:
        made_at = masked_at(self._recorder.graph, value_id, lambda at: self.place(self._recorder.ops[at]))
        return operand(name, value, mask=made_at is not None, made_at=made_at or "")

    def _steps(self) -> list[str]:
        steps = [] if self.arrival is None else [self.arrival.source.name]
        home = (self.forward or self.op).module
        for op in (self._recorder.ops[each] for each in self._trace.path):
            named = op.forward or op
            step = (named.module is not home and self._names.module(named.module)) or named.name
            step = op.custom_function.lower() or (f"{type(named.module).__name__} {step}" if step.isdigit() else step)
            if step and (op is self.op or not op.moves) and step not in steps[-1:]:
                steps.append(step)
        return steps


def _of_pointer_kernel(function: str, stats: _native.Stats) -> Explanation:
    kernel = "A kernel" if function in ("", "<module>") else f"The kernel that {function} runs"
    return Explanation(
        "FF0001",
        f"{kernel} writes its result through a pointer, and in that result {tensors.label(stats)}. "
        "No tensor that it was seen to read accounts for that.",
        "Check the kernel's arithmetic on these inputs, and that it writes every element of its output.",
    )
