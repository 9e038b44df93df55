"""Finds the batch among a plan's tensors when no DataLoader gave it, and replays the step with its rows changed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._diagnosis.search import rows
from firstfault._diagnosis.tables.readers import on_host
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan, Sign
from firstfault._integrations.torch.diagnose.reloading import Trial
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._native import Kind, Trait

# The id of a held tensor, or a call and the position of its output.
Node = int | tuple[int, int]
Edit = Callable[[Tensor], Tensor]

_SELECTS = (
    "index index_select gather take take_along_dim select narrow split split_with_sizes tensor_split chunk unbind"
)
_JOINS = "stack vstack row_stack cat concat concatenate pad_sequence"
_MOST_SIZES, _MOST_TENSORS, _MOST_ROWS = 3, 256, 1 << 14
_UNBATCHED = 0  # the size of a batch that is one sample with no dimension for rows


def with_row(finding: Finding, plan: Plan, trial: Trial) -> Finding | None:
    """Return the finding with the row of the program's data that causes the fault, or None if no row does."""
    if finding.phase in ("state", "aggregate", "optimizer") or not (plan.error or any(map(_runs_model, plan.calls))):
        return None  # the rows would be weights, or clients' updates
    flow, answer = DataFlow(plan), None
    for size in flow.sizes():
        cut = Cut(plan, trial, flow, size)
        if not 0 < len(cut.batch) <= _MOST_TENSORS:
            continue
        bad = [0] if size < 2 else rows.bad_rows(cut.batch, cut.fails, fails_alone=bool(plan.error))
        # More rows than may share the blame can still be one sample, as windows that overlap are.
        many = [] if bad or plan.error else rows.bad_rows(cut.batch, cut.fails, fails_alone=True)
        if not (bad or many):
            continue
        named = dataclasses.replace(finding, notes=[*finding.notes])
        rows.name_samples(named, cut.batch, bad or many, cut.fails, flow.indices_of(size))
        if many and (named.blamed is None or len(named.blamed.keys) != 1):
            continue
        if named.blamed is not None:
            return named
        # With no data to show that these are samples, they may be time steps or features.
        if size > 1 and size == flow.sizes()[0] and not flow.has_other_axis_of(size):
            answer = named
    return answer


class DataFlow:
    """Holds the tensors of a plan that owe nothing to a model, and which were made from which."""

    def __init__(self, plan: Plan) -> None:
        self._values: dict[Node, Tensor] = {}
        self._calls: dict[int, Call] = {}
        read: list[Node] = []
        for call in plan.calls:
            data = [given for given in call.inputs if self._is_data(given)]
            self._values |= {id(given.value): given.value for given in data if given.value is not None}
            is_plain = call.kind == Kind.function.name and not call.traits & (Trait.EXPOSES | Trait.BACKWARD)
            if is_plain and len(data) == len(call.inputs) and call is not plan.calls[-1]:
                self._calls[call.id] = call
            else:
                read += map(_node_of, data)
        if self._calls:
            with _observing(list(self._calls.values()), self._keep):
                Replay(Plan(list(self._calls.values()), Sign.EXCEPTION), places=False, naming=False).run()
        self._values = {node: value for node, value in self._values.items() if _is_dense(value)}
        self._read = [
            node for node in dict.fromkeys(read) if node in self._values
        ]  # by a model, a loss or the last call

    def sizes(self) -> list[int]:
        """Return the sizes that the batch may have, likeliest first."""
        read = sorted((self._values[node] for node in self._read), key=lambda tensor: -tensor.numel())
        cut = [self._rows_first(node) for node in self._behind(self._read, lambda _: False) if self._is_cut(node)]
        sizes = [len(tensor) for tensor in (*read[:1], *cut, *read) if tensor.dim() and 0 < len(tensor) <= _MOST_ROWS]
        may_be_alone = any(tensor.dim() < 2 or len(tensor) == 1 for tensor in read[:1])
        return [*list(dict.fromkeys(sizes))[:_MOST_SIZES], *[_UNBATCHED] * may_be_alone]

    def batch_of(self, size: int) -> dict[Node, Tensor]:
        """Return the first tensors with this many rows on the ways to the model. The others follow from them."""
        if size == _UNBATCHED:
            found = self._behind(self._read, self._is_cut)
            return {node: self._values[node] for node in found if self._is_cut(node) or isinstance(node, int)}

        @functools.cache
        def follows(node: Node) -> bool:
            return not is_taken(node) and any(has_rows(given) or follows(given) for given in self._inputs(node))

        def has_rows(node: Node) -> bool:
            return self._rows_first(node).shape[:1] == (size,)

        def is_taken(node: Node) -> bool:
            return has_rows(node) and self._is_cut(node)

        def is_first(node: Node) -> bool:
            return has_rows(node) and not follows(node)

        return {node: self._values[node] for node in self._behind(self._read, is_first) if is_first(node)}

    def indices_of(self, size: int) -> list[np.ndarray]:
        """Return the vectors of integers with which a batch of this size may have been cut."""
        calls = [call for call in self._calls.values() if call.op in _SELECTS.split()]
        given = [self._values.get(_node_of(given)) for call in calls for given in call.inputs[1:]]
        given += [torch.as_tensor(part) for call in calls for part in call.args[1:2] if _are_integers(part)]
        vectors = [tensor for tensor in given if tensor is not None and tensor.shape[:1] == (size,) and tensor.numel()]
        return [on_host(tensor).reshape(size, -1)[:, 0].astype(np.int64) for tensor in vectors]

    def as_read(self, size: int) -> dict[Node, Tensor]:
        """Return the tensors with this many rows that a model or a loss reads."""
        read = {node: self._values[node] for node in self._read}
        return {node: tensor for node, tensor in read.items() if size == _UNBATCHED or tensor.shape[:1] == (size,)}

    def has_other_axis_of(self, size: int) -> bool:
        """Return whether a tensor that the model reads has this size in a dimension other than its first."""
        return any(size in self._values[node].shape[1:] for node in self._read)

    def axis_of(self, node: Node) -> int:
        """Return the dimension of a tensor's rows. It is 1 where sequences were joined with time first."""
        if isinstance(node, int) or (call := self._calls[node[0]]).op not in ("pad_sequence", "stack"):
            return 0
        shape, count = self._values[node].shape, len(call.inputs)
        return int(shape[:1] != (count,) and shape[1:2] == (count,) and (call.op != "stack" or len(shape) > 2))

    def _rows_first(self, node: Node) -> Tensor:
        return self._values[node].transpose(0, 1) if self.axis_of(node) else self._values[node]

    def _is_data(self, given: Input) -> bool:
        if given.value is None:
            return given.producer in self._calls
        return not given.computed and not given.foreign and not isinstance(given.value, torch.nn.Parameter)

    def _keep(self, call: Call, result: Any, arguments: Any) -> Any:
        with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
            given = zip(call.inputs, _native.tensors_in(arguments), strict=False)
            written = [tensor for its_input, tensor in given if its_input.written]
            for position, output in enumerate((*_native.tensors_in(result), *written)):
                self._values[call.id, position] = output.detach().clone()
        return result

    def _inputs(self, node: Node) -> list[Node]:
        given = [] if isinstance(node, int) else map(_node_of, self._calls[node[0]].inputs)
        return [one for one in given if one in self._values]

    def _is_cut(self, node: Node) -> bool:
        """Return whether this is some rows of a longer tensor, or rows that were joined."""
        if isinstance(node, int) or not (inputs := [self._values[given] for given in self._inputs(node)]):
            return False
        op, value = self._calls[node[0]].op, self._rows_first(node)
        if op in _JOINS.split():
            return len(inputs) > 1 and value.shape[:1] == (len(inputs),)
        whole = inputs[0]
        is_rows = whole.dim() > 0 and value.dim() > 0 and len(whole) > len(value) and value.dim() >= whole.dim()
        is_one_row = whole.dim() > 0 and value.shape == whole.shape[1:]
        return op in _SELECTS.split() and (is_rows or is_one_row)

    def _behind(self, nodes: list[Node], is_end: Callable[[Node], bool]) -> list[Node]:
        """Return these nodes and those that they are made from, back to the ends."""
        found, waiting = dict[Node, None](), list(nodes)
        while waiting:
            if (node := waiting.pop(0)) not in found:
                found[node] = None
                waiting += [] if is_end(node) else self._inputs(node)
        return list(found)


class Cut:
    """Replays a plan with other rows in the tensors of its batch."""

    def __init__(self, plan: Plan, trial: Trial, flow: DataFlow, size: int, *, as_read: bool = False) -> None:
        """Take the tensors as they were cut, or else `as_read` by the model and the loss."""
        tensors, axis_of = flow.as_read(size) if as_read else flow.batch_of(size), flow.axis_of
        self._trial, self._tensors, self._axis_of = trial, tensors, axis_of
        self._calls = [
            call for call in plan.calls if any(not isinstance(at, int) and at[0] == call.id for at in tensors)
        ]
        self.batch = {
            node: on_host(tensor.movedim(axis_of(node), 0) if size else tensor[None])
            for node, tensor in tensors.items()
        }

    def fails(self, changed: rows.Batch) -> bool | None:
        """Return whether the fault comes with these arrays as the batch."""
        edits = {node: self._edit(node, array) for node, array in changed.items()}

        def edited(call: Call, result: Any, _: Any) -> Any:
            own = {id(output): edits.get((call.id, at)) for at, output in enumerate(_native.tensors_in(result))}
            if not isinstance(result, Tensor | tuple):
                return result
            return compat.tree_map_only(Tensor, lambda part: edit(part) if (edit := own[id(part)]) else part, result)

        held = {node: edits[node](self._tensors[node].detach()) for node in edits if isinstance(node, int)}
        with _observing(self._calls, edited):
            return self._trial(held)

    def _edit(self, node: Node, array: np.ndarray) -> Edit:
        """Take rows from the tensor itself where possible, so that a bad value keeps its origin."""
        tensor, own, axis = self._tensors[node], self.batch[node], self._axis_of(node)
        first = {row.tobytes(): at for at, row in enumerate(own)}
        order = [first.get(row.tobytes(), -1) for row in array]
        if min(order) < 0:
            other = torch.tensor(array).movedim(0, axis).reshape(tensor.shape).to(tensor)
            return lambda _: other
        taken = torch.tensor(order, device=tensor.device)
        return (lambda given: given) if len(own) == 1 else (lambda given: given.index_select(axis, taken))


@contextlib.contextmanager
def _observing(calls: list[Call], observe: Callable[[Call, Any, Any], Any]) -> Iterator[None]:
    """Within the block, pass the result and the arguments of each of these calls through `observe` in a replay."""

    def observed(call: Call, target: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return observe(call, target(*args, **kwargs), (args, kwargs))

        run.__name__ = getattr(target, "__name__", "")
        return run

    targets = [call.target for call in calls]
    try:
        for call in calls:
            call.target = observed(call, call.target)
        yield
    finally:
        for call, target in zip(calls, targets, strict=True):
            call.target = target


def _runs_model(call: Call) -> bool:
    return call.kind != Kind.function.name or (not call.updates and any(it.needs_grad for it in call.inputs))


def _node_of(given: Input) -> Node:
    return (given.producer, given.output) if given.value is None else id(given.value)


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_conj())


def _are_integers(part: Any) -> bool:
    is_vector = type(part) is list or (type(part) is np.ndarray and part.ndim == 1)
    return is_vector and all(isinstance(item, int | np.integer) for item in part)
