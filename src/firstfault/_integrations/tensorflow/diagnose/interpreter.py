"""Runs a tape one operation at a time, going into its functions, branches and loops. It writes only to copies."""

from __future__ import annotations

import collections
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base import isolation
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Key, Rounds
from firstfault._integrations.tensorflow import functions, graphs, taps, tensors, variables
from firstfault._integrations.tensorflow.compat import context
from firstfault._integrations.tensorflow.diagnose.recorder import TapeRecorder
from firstfault._integrations.tensorflow.diagnose.sites import TapeSite
from firstfault._integrations.tensorflow.kernels import READING, WRITING, Effect, effect_of
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import Source

OnWrite = Callable[[Variable | None, Cell], None]
_UNCHANGED = ("Identity", "IdentityN", "StopGradient", "Snapshot", "PreventGradient", "PlaceholderWithDefault")
_SHARED = ("CollectiveReduce", "CollectiveReduceV2", "NcclAllReduce")
_CHECKS = ("CheckNumerics", "CheckNumericsV2", "DebugNumericSummaryV2")
_HARMLESS = ("LookupTableFind", "LookupTableSize")
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Plan:
    """Lists a graph's operations in the order in which to run them. Tensors are known by their names."""

    def __init__(self, graph: Any) -> None:
        self.inputs = [tensor.name for tensor in graph.inputs]
        self.outputs = [tensor.name for tensor in graph.outputs]
        self.losses = getattr(functions.marks.get(graph), "losses", ())
        ordered = [op for op in _in_order(graph) if "firstfault/" not in op.name and "firstfault_" not in op.name]
        self.steps = [
            (op, [tensor.name for tensor in op.inputs], [tensor.name for tensor in op.outputs])
            for op in ordered
            if op.type not in ("Placeholder", "NoOp")
        ]
        self.uses = collections.Counter(name for _, inputs, _ in self.steps for name in inputs)
        self.uses.update(self.outputs)


class Found(Exception):
    """Ends a replay at its symptom."""

    def __init__(self, cell: Cell, name: str) -> None:
        self.cell, self.name = cell, name


@dataclass
class Shared:
    """Holds what is kept from one replay to the next."""

    tape: Tape
    may_call_python: bool
    sites: dict[int, TapeSite] = field(default_factory=dict)
    plans: dict[Any, Plan] = field(default_factory=dict)
    draws: dict[object, list[Any]] = field(default_factory=dict)  # random numbers, which cannot be the step's own


class Interpreter:
    """Runs one replay. `on_write`, which may raise, is told of each write and each of the program's checks."""

    def __init__(self, shared: Shared, recorder: TapeRecorder, others: Mapping[Key, Any], on_write: OnWrite) -> None:
        self._shared, self._tape, self._recorder = shared, shared.tape, recorder
        self._others, self._on_write = others, on_write
        self._state: dict[Variable, Cell] = {}
        self._taken: collections.Counter[object] = collections.Counter()
        self._constants: dict[TapeSite, Cell] = {}
        self._parameters = [(known, self._tape.before[known]) for known in self._tape.before if known.is_parameter]

    def run(self, ends_in_error: Callable[[int, list[Cell]], bool] | None = None) -> None:
        """Run the tape. Given an entry's position and results, `ends_in_error` says if the program raises there."""
        tape, cells = self._tape, dict[int, Cell]()
        uses, outside = collections.Counter(key for entry in tape.entries for key in entry.inputs), tape.outside
        losses = {loss.tensor for loss in tape.losses}
        for position, entry in enumerate(tape.entries):
            site = self._shared.sites.get(position) or self._shared.sites.setdefault(position, TapeSite(tape, entry))
            for key in entry.inputs:
                if key not in cells:
                    cells[key] = self._outsider(key, outside[key], site)
            inputs = [cells[key] for key in entry.inputs]
            if site.kind == "Call":
                made = [at for at, key in enumerate(entry.inputs) if key not in outside]
                results = self._graph(entry.kind, inputs, site, (), made)
            else:
                results = self._op(site, inputs, ())
            if ends_in_error is not None and ends_in_error(position, results):
                raise AssertionError("the program's own test fails")
            for key, cell in zip(entry.outputs, results, strict=False):
                if key in losses:
                    self._recorder.notice_loss(cell)
                if uses[key]:
                    cells[key] = cell
                elif cell.from_gradient and self._recorder.is_suspect(cell):
                    self._recorder.lost_gradient = self._recorder.lost_gradient or cell
            uses.subtract(entry.inputs)
            for key in entry.inputs:
                if not uses[key]:
                    cells.pop(key, None)

    def _outsider(self, key: Key, tensor: Any, site: TapeSite) -> Cell:
        if tensor.dtype == tf.resource:
            return Cell(tensor, inside=variables.known.get(tensor._id))
        if not tensors.is_numeric(tensor) and tensor.dtype != tf.string:
            return Cell(tensor)
        # An eager operation reads a variable that it is given without telling.
        variable = None if site.kind == "Call" else self._variable_holding(tensor)
        if variable is not None:
            return self._recorder.arrive(variable, tensor, _source_of(variable), site, variable.name)
        if not tensor.shape.rank and not tensors.stats_of(tensor).nan:
            return Cell(tensor, literal=True)
        source = Source.batch if tensor.shape.rank and not site.backward else Source.tensor
        given = tensors.tensor_of(self._others[key], tensor.dtype) if key in self._others else tensor
        return self._recorder.arrive(key, given, source, site)

    def _variable_holding(self, tensor: Any) -> Variable | None:
        for variable, value in self._parameters:
            is_alike = value.dtype == tensor.dtype and value.shape == tensor.shape
            if is_alike and np.shares_memory(tensors.on_host(value), tensors.on_host(tensor)):
                return variable
        return None

    def _graph(
        self, graph: Any, given: Sequence[Cell], site: TapeSite, rounds: Rounds, made: Sequence[int] = ()
    ) -> list[Cell]:
        """Run a graph. `made` are the positions of the inputs that the step itself has made."""
        plan = self._shared.plans.get(graph) or self._shared.plans.setdefault(graph, Plan(graph))
        cells, uses, missing = dict(zip(plan.inputs, given, strict=False)), plan.uses.copy(), Cell(None)
        captured = {plan.inputs[at] for at in made if at < len(plan.inputs)}
        for op, inputs, outputs in plan.steps:
            if not captured.isdisjoint(outputs):  # a small tensor is captured as a `Const`, which hides its origin
                continue
            results = self._op(site.inner(op), [cells.get(name, missing) for name in inputs], rounds)
            for name, cell in zip(outputs, results, strict=False):
                if name in plan.losses:
                    self._recorder.notice_loss(cell)
                if uses[name]:
                    cells[name] = cell
            for name in inputs:
                uses[name] -= 1
                if not uses[name]:
                    cells.pop(name, None)
        return [cells.get(name, missing) for name in plan.outputs]

    def _op(self, site: TapeSite, inputs: list[Cell], rounds: Rounds) -> list[Cell]:
        kind = site.kind
        if kind in _UNCHANGED:
            return inputs
        if kind in _SHARED:  # each replica keeps its own part, so a bad one still reaches that replica's weights
            return inputs[:1]
        if kind == "Const":
            return [self._constants.get(site) or self._constants.setdefault(site, self._constant(site))]
        self._recorder.check_time()
        self._recorder.running = (site, inputs)
        if kind in graphs.BODIES:
            return self._nested(site, inputs, rounds)
        if kind in _CHECKS:
            self._on_write(None, inputs[0])
            return inputs
        if kind == "Assert" and inputs[0].array is not None and not _known(inputs[0]).all():
            raise AssertionError("one of its assertions fails")
        if kind in ("IteratorGetNext", "IteratorGetNextAsOptional"):
            return self._next_batch(site)
        if kind == "OptionalGetValue" and inputs[0].inside is not None:
            return self._contents(site, inputs[0])
        effect = effect_of(kind)
        if effect in READING or effect in WRITING:
            return self._on_variables(site, inputs, rounds, writes=effect in WRITING)
        if (lost := next((cell for cell in inputs if cell.array is None), None)) is not None:
            return [lost] * site.count
        given = [cell.array for cell in inputs]
        may_run = kind.startswith(_HARMLESS) or (kind in _PYTHON and site.count and self._shared.may_call_python)
        if effect is Effect.FOREIGN and not may_run:
            if "seed2" not in site.settings or not site.count or "Dataset" in kind or "Cudnn" in kind:
                return [Cell(None, inside=f"its {kind} cannot be run twice")] * site.count
            made = self._drawn(site, given, rounds)
        elif kind in _PYTHON:
            try:
                made = isolation.guarded(lambda: site.run(given))
            except isolation.NotRepeatable as error:
                return [Cell(None, inside=str(error))] * site.count
        else:
            made = site.run(given)
        outputs = self._recorder.record(site, rounds, inputs, made)
        if kind == "TensorListPushBack":  # how a loop keeps its values for the backward pass
            outputs[0].inside = (inputs[1], inputs[0].inside)
        elif kind == "TensorListPopBack" and inputs[0].inside is not None:
            outputs[1], outputs[0].inside = inputs[0].inside
        elif kind == "OptionalFromValue":
            outputs[0].inside = inputs
        return outputs

    def _constant(self, site: TapeSite) -> Cell:
        if not (tensor := site.constant).shape.rank or not tensors.is_numeric(tensor):
            return Cell(tensor, literal=tensors.is_numeric(tensor))
        return self._recorder.arrive(site, tensor, Source.tensor, site)

    def _drawn(self, site: TapeSite, given: list[Any], rounds: Rounds) -> list[Any]:
        """Draw random numbers with seeds of our own, so that no stream of the program's moves on."""
        key = (site, rounds, *(tensors.on_host(tensor).tobytes() for tensor in given))
        if key not in self._shared.draws:
            self._shared.draws[key] = site.run(given, seed=secrets.randbits(31) + 1, seed2=secrets.randbits(31))
        return self._shared.draws[key]

    def _nested(self, site: TapeSite, inputs: list[Cell], rounds: Rounds) -> list[Cell]:
        bodies = graphs.bodies_of(site.op)
        if site.kind in graphs.CALLS:
            return self._graph(bodies[0], inputs, site, rounds)
        if site.kind.endswith("Dataset"):
            self._over_dataset(site, bodies[0], inputs[1:], rounds)
            return [Cell(None, inside="it uses the result of a loop over a dataset")] * site.count
        if not site.kind.endswith("While"):
            flag = _known(inputs[0])
            chosen = int(not flag.all()) if site.kind.endswith("If") else int(flag)
            return self._graph(bodies[chosen if 0 <= chosen < len(bodies) else -1], inputs[1:], site, rounds)
        count = 0
        while _known(self._graph(bodies[0], inputs, site, rounds)[0]).all():
            inputs, count = self._graph(bodies[1], inputs, site, (*rounds, count)), count + 1
        return inputs

    def _over_dataset(self, site: TapeSite, body: Any, inputs: list[Cell], rounds: Rounds) -> None:
        if (tap := taps.of(body).get(taps.ELEMENT)) is None:
            return
        count = len(site.settings["Tstate"])
        state, captured = inputs[:count], inputs[count:]
        for number, batch in list(enumerate(self._tape.batches.get(tap, [])))[self._taken[tap] :]:
            self._taken[tap] += 1
            element = [self._outsider((tap, number, at), part, site) for at, part in enumerate(batch)]
            state = self._graph(body, [*state, *element, *captured], site, (*rounds, number))[:count]

    def _next_batch(self, site: TapeSite) -> list[Cell]:
        tap = taps.of(site.op.graph).get(site.op.name)
        if tap is None:
            raise CannotReplay("it takes its batch from an iterator, and was traced before the watching began")
        number, batches = self._taken[tap], self._tape.batches.get(tap, [])
        self._taken[tap] += 1
        if number >= len(batches):
            raise CannotReplay(f"only the first {len(batches)} batches of the call were kept")
        if site.kind == "IteratorGetNextAsOptional":
            return [Cell(batches[number][0], inside=(tap, number))]
        return [self._outsider((tap, number, at), part, site) for at, part in enumerate(batches[number])]

    def _contents(self, site: TapeSite, optional: Cell) -> list[Cell]:
        if isinstance(optional.inside, list):
            return optional.inside
        batch = site.run([optional.array])
        return [self._outsider((*optional.inside, at), part, site) for at, part in enumerate(batch)]

    def _on_variables(self, site: TapeSite, inputs: list[Cell], rounds: Rounds, *, writes: bool) -> list[Cell]:
        given = {at: cell.inside for at, cell in enumerate(inputs) if isinstance(cell.inside, Variable)}
        if 0 not in given:
            return [Cell(None, inside="it uses a variable that was not seen")] * site.count
        values = [self._value_of(given[at], site) if at in given else cell for at, cell in enumerate(inputs)]
        if site.kind == "ReadVariableOp":
            return values
        lost = next((cell for cell in values if cell.array is None), None)
        if lost is not None or site.kind == "AssignVariableOp":
            results = [lost] * (site.count + len(given)) if lost is not None else [values[1]]
        else:
            scratch = {at: _scratch(values[at].array) for at in given}
            operands = [scratch.get(at, cell.array) for at, cell in enumerate(values)]
            made = site.run(operands)
            made += tensors.read(list(scratch.values()), [given[at].enum for at in scratch]) if writes else []
            results = self._recorder.record(site, rounds, values, made)
        for variable, cell in zip(given.values(), results[site.count :], strict=False):
            self._write(variable, cell)
        return results[: site.count]

    def _value_of(self, variable: Variable, site: TapeSite) -> Cell:
        if variable not in self._state:
            if variable not in self._tape.before:
                raise CannotReplay("there was no room to keep the variables as they were before it")
            value = self._tape.before[variable]
            self._state[variable] = self._recorder.arrive(variable, value, _source_of(variable), site, variable.name)
        return self._state[variable]

    def _write(self, variable: Variable, cell: Cell) -> None:
        if cell.array is None:
            if variable.is_parameter:
                _known(cell)
            self._state[variable] = cell
            return
        if variable.is_counter:
            self._recorder.updates += 1
            self._recorder.bad_loss, self._recorder.in_model, self._recorder.has_backward = None, False, False
        self._on_write(variable, cell)
        if variable.is_parameter:  # the next update starts afresh
            cell = Cell(cell.array, cell.value, from_state=True, norm=cell.norm)
        self._state[variable] = cell


def _source_of(variable: Variable) -> Source:
    return Source.parameter if variable.is_parameter else Source.buffer


def _known(cell: Cell) -> np.ndarray:
    if cell.array is None:
        raise CannotReplay(cell.inside or "it needs a value that was not kept")
    return tensors.on_host(cell.array)


def _scratch(value: Any) -> Any:
    attrs = ("dtype", value.dtype.as_datatype_enum, "shape", value.shape, "shared_name", context.anonymous_name())
    handle = tensors.run("VarHandleOp", [], attrs)[0]
    tensors.assign(handle, value)
    return handle


def _in_order(graph: Any) -> list[Any]:
    """Return the operations in the order in which they were made, but after any input that a gradient added."""
    ordered: dict[Any, None] = {}
    for last in graph.get_operations():
        pending = [last]
        while pending:
            missing = [tensor.op for tensor in pending[-1].inputs if tensor.op not in ordered]
            if missing:
                pending += missing
            else:
                ordered[pending.pop()] = None
    return list(ordered)
