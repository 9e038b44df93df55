"""Feeds the engine's graph with the operations of one replay, and with the values that are not finite."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._diagnosis.search.tracing import Key, Recording
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.diagnose.sites import Site
from firstfault._native import Source

MOVES = frozenset(
    """BroadcastTo Cast ConcatV2 EnsureShape ExpandDims Fill GatherNd GatherV2 Pack Pad PadV2 Reshape ResourceGather
    ReverseV2 Slice Split SplitV Squeeze StridedSlice TensorListFromTensor TensorListGetItem TensorListStack Tile
    TensorScatterUpdate TopKV2 Transpose Unpack MatrixBandPart""".split()  # noqa: SIM905
)
_SELECTS = ("Select", "SelectV2", "GatherV2", "GatherNd", "Slice", "StridedSlice", "TensorScatterUpdate")
_KEEPS_MASKS = MOVES | {"Select", "SelectV2", "Add", "AddV2", "AddN", "BiasAdd", "Sub", "Neg", "Mul", "RealDiv", "Abs"}
_KEEPS_MASKS |= {"Maximum", "Minimum", "Max", "Min", "MaxPool", "ClipByValue"}
_DIVIDES = ("RealDiv", "Div", "DivNoNan", "Reciprocal", "Inv", "Rsqrt")
_MOST_HELD = 8
_serials = itertools.count()


@dataclass(eq=False)
class Cell:
    tensor: Any  # None for what a replay cannot have, such as an iterator
    value: int = -1  # its id in the graph, if it is bad
    literal: bool = False
    from_state: bool = False
    from_gradient: bool = False
    batches: int = 0  # the arrivals that it was made from, as bits
    norm: float = 0.0
    maker: Op | None = None
    held: tuple[int, ...] = ()  # in a list of tensors, the bad ones
    inside: Any = None  # in a list, its last item and the list before; in an optional, its values
    squares: dict[int, tuple[tuple[int, ...], float]] | None = None  # the gradients whose squares went into it
    divisor: Cell | None = None  # the infinite norm that it was divided by
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(eq=False)
class Op:
    site: Site
    rounds: tuple[int, ...]
    updates: int  # that the replay had made before it
    id: int = -1
    forward: Op | None = None
    from_gradient: bool = False
    in_model: bool = False  # it, or an operation before it, has read a parameter
    serials: frozenset[int] = frozenset()  # of its operands and results
    inputs: list[Cell] | None = None  # only if it is kept
    outputs: list[Cell] = field(default_factory=list)


@dataclass
class BadInput:
    """A value that no operation made."""

    key: Key
    source: Source
    tensor: Any
    name: str
    site: Site
    updates: int
    is_late: bool  # a backward pass has run since the last update


class Recorder(Recording[Op, BadInput]):
    def __init__(self, sanitized: Collection[Key] = (), kept: Collection[object] = ()) -> None:
        super().__init__(sanitized, kept)
        self.batches: list[BadInput] = []
        self.updates = 0
        self.in_model = self.has_backward = False
        self.bad_loss: Cell | None = None  # the first since the last update
        self.bad_gradient: Cell | None = None  # the last that left a backward pass
        self.lost_gradient: Cell | None = None  # the first bad one that no operation took
        self.latest: Cell | None = None  # the last bad value
        self._users: dict[int, list[Op]] = {}  # by serial, the operations that made or read a value

    def arrive(self, key: Key, tensor: Any, source: Source, site: Site, name: str = "") -> Cell:
        arrival = BadInput(key, source, tensor, name, site, self.updates, self.has_backward)
        cell = Cell(_healed(tensor) if key in self._healed else tensor, from_state=source is Source.parameter)
        stats = tensors.stats_of(cell.tensor)
        if stats.bad:
            cell.value = self.graph.add_source(stats, source)
            self.arrivals[cell.value] = arrival
        if source is Source.batch:
            cell.batches = 1 << len(self.batches)
            self.batches.append(arrival)
        cell.norm = stats.norm
        return cell

    def notice_loss(self, cell: Cell) -> None:
        if self.bad_loss is None and self.is_suspect(cell):
            self.bad_loss = cell

    def record(self, site: Site, rounds: tuple[int, ...], inputs: list[Cell], made: Sequence[Any]) -> list[Cell]:
        made = [_healed(each) for each in made] if site in self._healed else made
        op, found = Op(site, rounds, self.updates), [tensors.stats_of(each) for each in made]
        from_state = any(each.from_state for each in inputs)
        self.in_model = op.in_model = self.in_model or from_state
        self.has_backward |= site.backward
        op.from_gradient = site.backward or any(each.from_gradient for each in inputs)
        if site.backward and any(each.bad for each in found):
            op.forward = self._forward_of(site, inputs)
        # `ones * -inf` makes a mask; a learnt value times an infinity is a weight that has gone wrong.
        scales = site.kind in ("Mul", "RealDiv") and from_state
        read = [*(each.value for each in inputs if each.value >= 0), *(one for each in inputs for one in each.held)]
        op.id = self.graph.add_op(
            read,
            found,
            backward=site.backward,
            forward=-1 if op.forward is None else op.forward.id,
            keeps_masks=site.kind in _KEEPS_MASKS,
            selects=site.kind in _SELECTS,
            writes_infinity=not scales and any(each.literal and tensors.stats_of(each.tensor).inf for each in inputs),
            scratch_outputs=site.kind.startswith(("FusedBatchNorm", "CudnnRNN")),
        )
        self.ops.append(op)
        first, batches = self.graph.first_output(op.id), 0
        for each in inputs:
            batches |= each.batches
        outputs = [
            Cell(tensor, first + at if stats.bad else -1, False, from_state, op.from_gradient, batches, stats.norm, op)
            for at, (tensor, stats) in enumerate(zip(made, found, strict=True))
        ]
        for each in outputs:
            self.latest = each if self.is_suspect(each) else self.latest
            each.held = tuple(read[:_MOST_HELD]) if read and each.tensor.dtype == tf.variant else ()
        op.serials = frozenset(each.serial for each in (*inputs, *outputs) if not each.literal)
        if site.backward:  # so that its later parts lead to the same forward operation
            op.serials = op.serials.union(*(each.serials for each in self._earlier_parts(site, inputs)))
        else:
            for serial in op.serials:
                self._users.setdefault(serial, []).append(op)
        if (site, rounds) in self._kept:
            op.inputs, op.outputs = inputs, outputs
        if op.from_gradient and not site.backward:
            self._follow_norm(site, inputs, outputs)
            leaving = (each for each in inputs if each.maker and each.maker.site.backward and self.is_suspect(each))
            self.bad_gradient = next(leaving, self.bad_gradient)
        return outputs

    def _earlier_parts(self, site: Site, inputs: list[Cell]) -> list[Op]:
        """The operations of the same gradient function that made these."""
        makers = [each.maker for each in inputs if each.maker is not None and each.maker.site.backward]
        return [each for each in makers if each.site.differentiates == site.differentiates and len(each.serials) < 32]

    def _forward_of(self, site: Site, inputs: list[Cell]) -> Op | None:
        """The operation of the right kind that shares values with this part of its gradient."""
        own = {each.serial for each in inputs}
        near = own.union(*(each.serials for each in self._earlier_parts(site, inputs)))
        runs = {op for serial in near for op in self._users.get(serial, ()) if op.site.kind in site.differentiates}
        return max(runs, key=lambda op: (len(op.serials & own), len(op.serials & near), op.id), default=None)

    def _follow_norm(self, site: Site, inputs: list[Cell], outputs: list[Cell]) -> None:
        if not inputs or not outputs:
            return
        first, last = inputs[0], inputs[-1]
        divisor = next((each.divisor for each in inputs if each.divisor is not None), None)
        if divisor is None and site.kind in _DIVIDES and last.squares and self.is_infinite_number(last):
            divisor = last
        for each in outputs:
            each.divisor = divisor
        squared = site.kind in ("Square", "L2Loss") or (site.kind == "Pow" and last.literal)
        if (squared or (site.kind == "Mul" and first.norm == last.norm)) and not first.squares:
            outputs[0].squares = {first.serial: (tuple(first.tensor.shape), first.norm)}
        elif outputs[0].tensor.shape.num_elements() == 1 or site.kind in ("Pack", "ConcatV2", "Cast"):
            parts = [each.squares for each in inputs if each.squares]
            outputs[0].squares = parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}


def _healed(tensor: Any) -> Any:
    """Each bad value becomes 0.5, which lies inside the domain of nearly every operation."""
    if not tensors.stats_of(tensor).bad:
        return tensor
    array = tensors.on_host(tensor)
    return tensors.tensor_of(np.where(np.isfinite(array), array, np.asarray(0.5, array.dtype)), tensor.dtype)
