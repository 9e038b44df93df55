"""Reads what a traced function does off its graph, once, before anything has gone wrong."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from firstfault import _native
from firstfault._base.linux import available_bytes
from firstfault._integrations.tensorflow import rows, taps, tensors, variables
from firstfault._integrations.tensorflow.compat import auto_control_deps_utils
from firstfault._integrations.tensorflow.graphs import CALLS, bodies_of
from firstfault._integrations.tensorflow.variables import Variable

_SMALL, _MARGIN = 64 << 20, 3
_TESTS = frozenset({"IsFinite", "IsNan", "IsInf"})


@dataclass
class Marks:
    """Holds what `GradientTape.gradient` was asked while a graph was traced."""

    losses: set[str] = field(default_factory=set)  # names of tensors
    sources: list[Variable] = field(default_factory=list)
    vague: bool = False  # some sources are variables that the function takes as arguments


marks: weakref.WeakKeyDictionary[Any, Marks] = weakref.WeakKeyDictionary()


def mark(graph: Any, targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Note the losses and the variables of a gradient that is being traced."""
    marked, handles = marks.setdefault(graph, Marks()), [tensor for tensor in sources if tensor.dtype == tf.resource]
    marked.sources += sources_in(handles)
    marked.vague |= not all(map(tensors.is_tensor, handles))
    for target in targets if handles else ():
        while getattr(target, "graph", None) is graph:  # up to the loss that a scaler multiplied
            marked.losses.add(target.name)
            scales = target.op.type in ("Mul", "RealDiv") and not target.shape.rank
            target = target.op.inputs[0] if scales or target.op.type in ("Identity", "Cast") else None
            target = None if target is None or target.op.type in ("Const", "ReadVariableOp") else target


def sources_in(handles: Sequence[Any]) -> list[Variable]:
    """Mark the variables of these handles as parameters, and return them."""
    found = [variables.known.get(handle._id) for handle in handles if tensors.is_tensor(handle)]
    for variable in filter(None, found):
        variable.is_parameter = True
    return list(filter(None, found))


def is_backward(name: str) -> bool:
    """Return whether an operation of this name is part of a backward pass."""
    return "gradient_tape/" in name or name.startswith("gradients/") or "/gradients/" in name


class Function:
    """Describes a traced function. It does not hold the graph, which holds the variables."""

    def __init__(self, graph: Any, count: int) -> None:
        self.name: str = graph.name
        self.has_backward = self.has_norm = self.is_guarded = self.is_marked = self.is_vague = False
        self.sources: list[Variable] = []
        self.taps: list[taps.Tap] = []
        self._survey(graph)
        self.is_vague |= self.has_backward and not self.is_marked
        self.trains = bool(self.sources) or self.is_vague
        self.loss = next((at for at, output in enumerate(graph.outputs[:count]) if _is_loss(output)), None)
        self.resources = [at for at, tensor in enumerate(graph.inputs) if tensor.dtype == tf.resource]
        self._read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
        self._graph = weakref.ref(graph)
        self._row_sources: dict[int, list[rows.Source] | None] = {}
        self.state: _native.TfState | None = None  # for the variables of the last call

    def _survey(self, graph: Any) -> None:
        for variable in getattr(graph, "variables", ()):
            for part in getattr(variable, "_values", [variable]):
                variables.notice(part)
        self.taps += [tap for tap in taps.of(graph).values() if tap not in self.taps]
        if (marked := marks.get(graph)) is not None:
            self.is_marked, self.is_vague = True, self.is_vague or marked.vague
            self.sources += marked.sources
        for op in graph.get_operations():
            kind = op.type
            self.has_backward = self.has_backward or is_backward(op.name)
            self.is_guarded |= kind in _TESTS
            if kind in ("Sqrt", "Rsqrt") and op.inputs[0].op.type not in ("Sub", "ReadVariableOp"):
                self.has_norm |= op.outputs[0].shape.num_elements() == 1 and not _is_counted(op.inputs[0])
            for body in bodies_of(op):
                self._survey(body)

    def bind(self, args: Sequence[Any]) -> _native.TfState:
        """Sort the variables among these arguments by their roles, for this call and those like it."""
        found = {at: variables.known.get(args[at]._id) for at in self.resources}
        given = {at: var for at, var in found.items() if var is not None}
        written = {at: var for at, var in given.items() if at not in self._read_only}
        for var in given.values() if self.is_vague else ():
            var.is_parameter |= var.looks_trained
        size = sum(var.size for var in written.values() if var.is_float)
        is_roomy = size < _SMALL or _MARGIN * size <= available_bytes()
        once = collections.Counter(given.values())
        by_rows = {at: self._rows_of(at, var) for at, var in written.items() if is_roomy and once[var] == 1}
        tables = {written[at]: sources for at, sources in by_rows.items() if sources is not None}
        unknown = [args[at] for at in found if at not in given and at not in self._read_only]
        # Keras returns only the mean loss of the epoch so far.
        prefix = "" if self.name == "train_function" else "loss/"
        self.state = _native.TfState(
            resources=[(at, args[at]._id) for at in self.resources],
            kept=[var for var in once if is_roomy or var.is_scalar],
            written=list(dict.fromkeys([*tables, *written.values()])),
            sources=list(dict.fromkeys(self.sources)) or [var for var in once if var.is_parameter],
            tables=len(tables),
            rows=functools.partial(rows.indices_of, list(tables.values())),
            rate=next((var for var in once if var.name.endswith("learning_rate") and var.is_scalar), None),
            loss_scale=next((var for var in once if var.is_loss_scale), None),
            total=next((var for var in written.values() if var.name == prefix + "total"), None),
            count=next((var for var in written.values() if var.name == prefix + "count"), None),
            loss=self.loss,
            trains=self.trains,
            has_norm=self.has_norm,
            is_guarded=self.is_guarded,
            is_roomy=is_roomy,
            has_alias=any(handle.is_packed or handle._handle_data is not None for handle in unknown),
        )
        return self.state

    def _rows_of(self, position: int, variable: Variable) -> list[rows.Source] | None:
        if position not in self._row_sources and variable.table_shape and (graph := self._graph()) is not None:
            self._row_sources[position] = rows.sources_of(graph.inputs[position], variable.size)
        return self._row_sources.get(position) if variable.table_shape else None


def _is_counted(tensor: Any) -> bool:
    """Return whether the tensor is made from the step's number, as a schedule is, and from no sum."""
    for _ in range(8):
        if tensor.op.type in ("Sum", "L2Loss", "AddN", "Mean", "Placeholder") or not tensor.op.inputs:
            break
        tensor = next((given for given in tensor.op.inputs if given.op.type != "Const"), tensor.op.inputs[0])
    return bool(tensor.op.type == "Const" or tensor.dtype == tf.resource)


def _is_loss(tensor: Any) -> bool:
    while tensor.name not in getattr(marks.get(tensor.graph), "losses", ()):
        if tensor.op.type in CALLS:
            return _is_loss(bodies_of(tensor.op)[0].outputs[tensor.value_index])
        if tensor.op.type != "Identity":
            return False
        tensor = tensor.op.inputs[0]
    return True
