"""Reads what a traced function does off its graph, once, before anything has gone wrong."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from firstfault._base.linux import available_bytes
from firstfault._integrations.tensorflow import taps, tensors, variables
from firstfault._integrations.tensorflow.compat import auto_control_deps_utils
from firstfault._integrations.tensorflow.variables import Variable

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BODIES = {
    **dict.fromkeys((*CALLS, "ReduceDataset", "ScanDataset"), ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
}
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


def bodies_of(op: Any) -> list[Any]:
    """Return the graphs that an operation calls."""
    named = [op.get_attr(name) for name in BODIES.get(op.type, ())]
    names = [part.name for attr in named for part in (attr if isinstance(attr, list) else [attr])]
    return [_function_named(op.graph, name).graph for name in names]


def _function_named(graph: Any, name: str) -> Any:
    while (found := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return found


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
        self._state: State | None = None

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

    def state(self, args: Sequence[Any]) -> State:
        """Return the variables among these arguments, which are usually those of the last call."""
        keys = [args[at]._id for at in self.resources]
        if self._state is None or self._state.keys != keys:
            self._state = State(self, keys, self._read_only)
        return self._state


class State:
    """Sorts the variables among one call's arguments by their roles."""

    def __init__(self, function: Function, keys: list[int], read_only: set[int]) -> None:
        self.keys = keys
        found = {at: variables.known.get(key) for at, key in zip(function.resources, keys, strict=True)}
        given = {at: var for at, var in found.items() if var is not None}
        written = {at: var for at, var in given.items() if at not in read_only}
        for var in given.values() if function.is_vague else ():
            var.is_parameter |= var.looks_trained
        self.sources = list(dict.fromkeys(function.sources)) or [var for var in given.values() if var.is_parameter]
        size = sum((var.shape.num_elements() or 0) * var.dtype.size for var in written.values() if var.is_float)
        is_roomy = size < _SMALL or _MARGIN * size <= available_bytes()
        self.is_whole, self.latest, self.touches = is_roomy, dict[Variable, Any](), -1  # as the last call left them
        self.kept = Group({at: var for at, var in given.items() if is_roomy or not var.shape.rank})
        self.written = list(written.values())
        self.floats = [var for var in self.written if var.is_float]
        self.counters = [var for var in self.written if var.is_counter]
        self.checked = Group({at: var for at, var in written.items() if var.is_float or var.is_counter})
        self.rate = next((var for var in given.values() if var.name.endswith("learning_rate")), None)
        self.loss_scale = next((var for var in given.values() if var.is_loss_scale), None)
        # Keras returns only the mean loss of the epoch so far.
        prefix = "" if function.name == "train_function" else "loss/"
        parts = [[var for var in self.written if var.name == prefix + name][:1] for name in ("total", "count")]
        self.tracker = (parts[0][0], parts[1][0]) if all(parts) else None


class Group:
    """Holds variables that are read together, with one operation for each device."""

    def __init__(self, by_position: dict[int, Variable]) -> None:
        self._parts = []
        self.members: list[Variable] = []
        for device in dict.fromkeys(var.device for var in by_position.values()):
            part = {at: var for at, var in by_position.items() if var.device == device}
            self._parts.append((list(part), [var.enum for var in part.values()]))
            self.members += part.values()

    def values(self, args: Sequence[Any]) -> dict[Variable, Any]:
        """Read the variables through the handles among these arguments."""
        values = []
        for positions, dtypes in self._parts:
            values += tensors.read([args[at] for at in positions], dtypes)
        return dict(zip(self.members, values, strict=True))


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
