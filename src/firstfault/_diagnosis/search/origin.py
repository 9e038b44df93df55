"""Turns the trace of a bad value through a replayed step into a finding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Phase, kind_of, label, operand_of
from firstfault._base.source import Place
from firstfault._diagnosis import second_opinion
from firstfault._diagnosis.search.explaining import finding_of, masked_at, note_inner_frame, set_path
from firstfault._diagnosis.search.recording import Cell, Input, Op, Recorder

NamedCells = list[tuple[str, Cell]]
_MOST_OPERANDS, _MOST_SHOWN = 10, 3


@dataclass
class Origin:
    """Describes where a bad value began, and its path to the symptom. A framework supplies what raises here."""

    taped: Any  # the step: JAX's `Call` or TensorFlow's `Tape`
    recorder: Recorder
    trace: _native.Trace
    symptom: Cell
    ending: str  # the symptom's name

    def __post_init__(self) -> None:
        self.key = self.recorder.key_of(self.trace.origin)
        self.stats = self.recorder.graph.value(self.trace.origin).stats
        self.bad_input = self.recorder.bad_inputs.get(self.trace.origin)
        self.path = [self.recorder.ops[number] for number in self.trace.path]
        self.op = self.path[0] if self.path and self.bad_input is None else None
        self.forward = None if self.op is None else self.op.forward
        self.backward: bool = self.op is not None and self.op.site.backward

    def operations(self) -> set[object]:
        """Return the operations whose operands the cause rules need, for `Recorder` to keep."""
        return {(op.site, op.rounds) for op in (self.op, self.forward) if op is not None}

    def finding(self) -> Finding:
        """Explain the origin with the engine's rules."""
        if self.bad_input is not None:
            finding = self._of_input(self.bad_input)
        else:
            finding = self._of_operation(self.path[0])
            if rounds := ", ".join(map(str, self._rounds(self.forward or self.path[0]))):
                finding.notes.append(f"it is in round {rounds} of a loop inside the traced function, counting from 0")
            finding = self._second_opinion(finding, self.path[0]) or finding
        set_path(finding, self._steps(), self.ending)
        note_inner_frame(finding)
        return finding

    def reproduced(self, message: Message, place: Place, updates: int, **fields: Any) -> Finding:
        """Make a finding in the framework's wording, for the step that follows so many of the replay's updates."""
        message, kind = message.worded_for(self.recorder.framework.name), fields.pop("kind", kind_of(self.stats))
        return finding_of(message, kind, "reproduced", place, step=self.taped.number + updates, **fields)

    def _phase(self, op: Op) -> Phase:
        """Return the phase of an operation outside the backward pass."""
        raise NotImplementedError

    def _entry(self, given: Input) -> tuple[Phase, _native.Source, Place, str]:
        """Return a bad input's phase, source and place, and the start of its label."""
        raise NotImplementedError

    def _module(self, site: Any) -> str | None:
        """Return the layer that an operation is in."""
        raise NotImplementedError

    def _named_inputs(self, op: Op) -> NamedCells:
        raise NotImplementedError

    def _kernel(self, op: Op) -> tuple[str, NamedCells, dict[str, Any]]:
        """Return an operation as the rules know it: its kernel, its operands and its numeric settings."""
        raise NotImplementedError

    def _second_opinion(self, finding: Finding, op: Op) -> Finding | None:
        """Return a finding that blames the installation, if `_reconsider` shows that the kernel computed wrongly."""
        raise NotImplementedError

    def _optimizer_evidence(self, op: Op) -> dict[str, Any]:
        return {}

    def _rounds(self, op: Op) -> Sequence[int]:
        return op.rounds

    def _may_hide(self, op: Op) -> bool:
        return True

    def _of_operation(self, op: Op) -> Finding:
        named, evidence = self.forward or op, self._hidden()
        name, place, phase = named.site.name, named.site.place(), "backward" if self.backward else self._phase(op)
        if self.backward and op.site.custom_name:
            name, place = op.site.custom_name, op.site.place(of_custom=True)
            evidence["forward"] = _native.Call(name, "custom_function", [], [])
        elif self.forward is not None:
            evidence["forward"] = self._call(self.forward, name)
        elif self.backward:
            name = op.site.forward_name()
        elif phase == "optimizer":
            evidence |= self._optimizer_evidence(op)
        call = self._call(op, op.site.kernel if self.backward else name)
        finding = self.reproduced(_native.explain(phase=phase, call=call, **evidence), place, op.updates, phase=phase)
        finding.op, finding.module = name and name.lower(), self._module(named.site)
        finding.operands = [self._describe(name, cell.array) for name, cell in self._named_inputs(named)[:_MOST_SHOWN]]
        finding.label = ("in its gradient, " if self.backward else "") + label(self.stats)
        return finding

    def _of_input(self, given: Input) -> Finding:
        phase, source, place, where = self._entry(given)
        call = _native.Call("", "", [], [self._operand("", Cell(given.array))])
        message = _native.explain(phase=phase, call=call, source=source.name, tensor=given.name, **self._hidden())
        finding = self.reproduced(message, place, given.updates, phase=phase, tensor=given.name or None)
        finding.operands = [self._describe(given.name or "value", given.array)]
        finding.label = f"{where} {label(self.stats)}"
        return finding

    def _hidden(self) -> dict[str, Any]:
        """Name the `where` that hid the bad value, if any. The graph looks for one only on the way to a gradient."""
        graph, backward = self.recorder.graph, [op for op in self.path if op.site.backward and not op.synthetic]
        trace = graph.trace(graph.first_output(backward[-1].id)) if backward else None
        if trace is None or trace.origin != self.trace.origin or trace.hidden_by < 0:
            return {}
        hider = self.recorder.ops[trace.hidden_by]
        return {"hidden_by": hider.site.name, "hidden_at": str(hider.site.place())} if self._may_hide(hider) else {}

    def _call(self, op: Op, name: str) -> _native.Call:
        kernel, cells, numbers = self._kernel(op)
        inputs = [self._operand(*named) for named in cells[:_MOST_OPERANDS]]
        inputs += [_native.Operand(*named) for named in numbers.items()]
        outputs = [self._operand("", Cell(cell.array)) for cell in op.outputs[:_MOST_OPERANDS]]
        return _native.Call(name, kernel, inputs, outputs)

    def _operand(self, name: str, cell: Cell) -> _native.Operand:
        recorder, values = self.recorder, self.recorder.framework.to_numpy(cell.array)
        if cell.literal and values.ndim == 0 and recorder.framework.stats_of(cell.array).count:
            return _native.Operand(name, float(values.real))
        mask = masked_at(recorder.graph, cell.value, lambda number: recorder.ops[number].site.place())
        try:
            return _native.Operand(name, values, mask is not None, mask or "")
        except TypeError:  # a type that the engine does not read
            return _native.Operand(name, values.real.astype(np.float64))

    def _describe(self, name: str, array: Any) -> dict[str, Any]:
        return operand_of(name, array.dtype.name, array.shape, self.recorder.framework.stats_of(array))

    def _reconsider(
        self, finding: Finding, op: Op, in_float64: Callable[[list[Any]], list[Any]], **facts: Any
    ) -> Finding | None:
        """Ask for a second opinion. `in_float64` runs the kernel again, and `facts` complete its `Suspect`."""
        stats_of, given = self.recorder.framework.stats_of, [cell.array for cell in op.inputs or ()]
        dtypes = [array.dtype.name for array in (*given, *(c.array for c in op.outputs)) if stats_of(array).count]
        suspect = second_opinion.Suspect(dtypes=dtypes, operands=[s for s in map(stats_of, given) if s.count], **facts)
        return second_opinion.reconsider(finding, suspect, lambda: list(map(stats_of, in_float64(given))))

    def _steps(self) -> list[str]:
        """List the operations on the path. Those of another layer than the origin's are shown as that layer."""
        steps = [] if self.bad_input is None else [self.bad_input.source.name]
        home = None if self.op is None else self._module((self.forward or self.op).site)
        for op in self.path:
            site = ((self.forward if op is self.op else op.forward) or op).site
            step = ((module := self._module(site)) != home and module) or site.name
            is_move = op.synthetic or site.kind in self.recorder.framework.moves or site.kind.startswith("Assign")
            if (op is self.op or not is_move) and step not in steps[-1:]:
                steps.append(step)
        return steps
