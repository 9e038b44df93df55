"""Turns a trace through recorded operations into a finding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from firstfault import _native
from firstfault._base import notes
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Phase, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of, masked_at, note_inner_frame, set_path
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.plan import Call
from firstfault._integrations.torch.diagnose.precision import blame_installation
from firstfault._integrations.torch.diagnose.recorder import BadInput, Op, Recorder
from firstfault._integrations.torch.diagnose.replay import invoke
from firstfault._integrations.torch.names import Names
from firstfault._native import Kind, Source, Trait

_MOST_OPERANDS = 8
_SLICES = ("slice", "select", "index", "index_select", "split", "split_with_sizes", "narrow", "unbind")


class TraceExplainer:
    """Explains the origin of one trace. `calls` are the taped calls that it ran in; a live step has none."""

    def __init__(self, recorder: Recorder, trace: _native.Trace, names: Names, calls: Mapping[int, Call]) -> None:
        self._recorder, self._trace, self._names, self._calls = recorder, trace, names, calls
        self._value = recorder.graph.value(trace.origin)
        self.bad_input: BadInput | None = recorder.bad_inputs.get(trace.origin)
        self.op: Op = self.bad_input.reader if self.bad_input else recorder.ops[self._value.producer]
        self.forward = self.op.forward
        while self.forward is not None and self.forward.forward is not None:  # the gradient of a gradient
            self.forward = self.forward.forward
        self.call: Call | None = calls.get(self.op.key[0])

    def finding(self, ending: str, maker: Call | None = None, **evidence: Any) -> Finding:
        """Return the finding. `ending` names the symptom, and `maker` made the tensor that came in bad."""
        if self._trace.hidden_by >= 0:
            hiding_op = self._recorder.ops[self._trace.hidden_by]
            evidence |= {"hidden_by": hiding_op.name, "hidden_at": str(self.place(hiding_op))}
        finding = self._from_bad_input(self.bad_input, maker, evidence) if self.bad_input else self._computed(evidence)
        finding.label = finding.label or tensors.label(self._value.stats)
        finding.step = finding.step if self.call is None else (maker or self.call).step
        if finding.phase == "input" and (consumer := self._consumer()) is not None:
            own = finding.context if consumer.step == finding.step else {}
            finding.step, finding.context = consumer.step, consumer.place.context | own
        set_path(finding, self._steps(), ending)
        note_inner_frame(finding)
        return finding

    def second_opinion(self, finding: Finding) -> Finding | None:
        """Return the finding that replaces this one if the kernel itself is at fault."""
        return None if self.bad_input else blame_installation(finding, self.op)

    def place(self, op: Op, *, outside: Any = None) -> Place:
        """Return the stack and context of an operation, without the frames inside the code `outside`."""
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
            name, function = function.lower() or "kernel", "" if function == "<module>" else function
            explanation = Message("torch_origins.pointer", function=function, bad=tensors.label(self._value.stats))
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

    def _from_bad_input(self, bad_input: BadInput, maker: Call | None, evidence: dict[str, Any]) -> Finding:
        stored = bad_input.source in (Source.parameter, Source.buffer)
        name = self._names.tensor(bad_input.tensor) if stored else None
        phase = "state" if stored else "input" if self._is_data(bad_input) else self._phase()
        value, reader = bad_input.tensor, bad_input.reader
        # A batch cut from a table by hand: the table's other rows are not this step's concern.
        if phase == "input" and reader.key[1] in _SLICES and reader.operands is not None:
            value = next((output for output in reader.operands.outputs if tensors.any_bad([output])), value)
        explanation = tensors.already_bad(value, bad_input.source.name, name, **{**evidence, "phase": phase})
        place = maker.place if maker else self.place(reader)
        finding = finding_of(explanation, kind_of(self._value.stats), "reproduced", place, phase=phase, tensor=name)
        finding.op = maker.op if maker and maker.kind == Kind.function.name else None
        finding.module = self._names.module(reader.module) if phase != "input" else None
        finding.operands = [tensors.describe(name or "value", value)]
        if (stats := tensors.stats_if_bad(value)) is not None:
            finding.label = tensors.label(stats) if maker else f"reads a tensor in which {tensors.label(stats)}"
        return finding

    def _is_data(self, bad_input: BadInput) -> bool:
        is_computed = bad_input.tensor.requires_grad or tensors.address(bad_input.tensor) in self._recorder.computed
        return bad_input.source is Source.batch or (bad_input.given and not is_computed)

    def _phase(self) -> Phase:
        if self.op.backward:
            return "backward"
        call, consumer = self.call, self._consumer()
        if call is None or call.kind == Kind.module.name:
            return "forward"
        if call.kind == Kind.compound.name and call.traits & Trait.DIFFERENTIATES:  # as torch.func.grad
            return "forward"
        updates = any(other.updates for other in self._calls.values())
        if call.from_gradient or (updates and all(other.kind == Kind.function.name for other in self._calls.values())):
            return "optimizer" if updates else "clip"
        if call.from_model or consumer is None or (self.bad_input is not None and call.kind == Kind.compound.name):
            return "forward"
        is_model = consumer.kind == Kind.module.name and not consumer.is_loss
        return "input" if is_model or consumer.step != call.step else "forward"

    def _consumer(self) -> Call | None:
        """Return the call at which the bad value first met the model or its results."""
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
                given
                for at, given in enumerate(inputs)
                if names.count(given[0]) != len(outputs) or at - names.index(given[0]) == position
            ]
            outputs = [outputs[position]]
        read = [self._operand(*given) for given in inputs[: _MOST_OPERANDS * 4]]
        made = [tensors.operand("", output) for output in outputs[:_MOST_OPERANDS]]
        return _native.Call(op.name, op.key[1], read, made)

    def _operand(self, name: str, value: Any, value_id: int) -> _native.Operand:
        made_at = masked_at(self._recorder.graph, value_id, lambda at: self.place(self._recorder.ops[at]))
        return tensors.operand(name, value, mask=made_at is not None, made_at=made_at or "")

    def _steps(self) -> list[str]:
        steps = [] if self.bad_input is None else [self.bad_input.source.name]
        home = (self.forward or self.op).module
        for op in (self._recorder.ops[number] for number in self._trace.path):
            named = op.forward or op
            step = (named.module is not home and self._names.module(named.module)) or named.name
            step = op.custom_function.lower() or (f"{type(named.module).__name__} {step}" if step.isdigit() else step)
            if step and (op is self.op or not op.moves) and step not in steps[-1:]:
                steps.append(step)
        return steps


def explainer_of(recorder: Recorder, symptoms: Iterable[Tensor], names: Names) -> TraceExplainer | None:
    """Return the explainer of the earliest origin of these tensors' bad values, in a run that has no taped calls."""
    values = [value for value in map(recorder.value_of, symptoms) if value is not None]
    earliest = min(filter(None, map(recorder.graph.trace, values)), key=lambda trace: trace.origin, default=None)
    return None if earliest is None else TraceExplainer(recorder, earliest, names, {})
