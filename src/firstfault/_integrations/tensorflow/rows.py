"""Reads off a graph which rows of a table it may write, so that the rest of the table is never copied or scanned.

The graph is not changed. The indices are followed back to the call's arguments or to its batches, and what lies between
is either passed over, if it only moves or drops values, or computed again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from firstfault._base import debug
from firstfault._integrations.tensorflow import kernels, taps
from firstfault._integrations.tensorflow.graphs import BRANCHES, CALLS, LOOPS, bodies_of
from firstfault._integrations.tensorflow.kernels import Effect

# Each value of the first result is one of the first operand's, or of any operand's.
_FROM_FIRST = {"Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "StopGradient", "EnsureShape", "Unique"}
_FROM_FIRST |= {"UniqueV2", "StridedSlice", "Slice", "GatherV2", "GatherNd", "Tile", "BroadcastTo"}
_LOOKUPS = ("LookupTableFindV2", "LookupTableSizeV2")
_BYTES_FOR_AN_OPERATION = 128 << 10  # running one takes about as long as copying and scanning so many

Callers = tuple[Any, ...]  # the operations through which a graph is called, outermost first
Compute = Callable[[Sequence[Any], Sequence[Any]], Any]  # from a call's arguments and one of its batches


class Source(NamedTuple):
    """Gives a tensor among whose values are indices that a call wrote: one for each batch of `tap`, if it has one."""

    compute: Compute
    tap: taps.Tap | None


class _Unknown(Exception):
    """Says that the rows cannot be told."""


def sources_of(handle: Any, size: int) -> list[Source] | None:
    """Return what names the rows that a graph writes through this input, for a table of `size` bytes, if anything."""
    try:
        return _Search(size // _BYTES_FOR_AN_OPERATION).writes(handle, ())
    except (_Unknown, RecursionError):
        return None


def indices_of(tables: list[list[Source]], args: Sequence[Any]) -> list[list[Any] | None]:
    """Return each table's tensors of indices for the call that has just ended, or None where they cannot be had."""
    batches: dict[taps.Tap | None, list[list[Any]]] = {None: [[]]}
    try:
        for tap in {source.tap for sources in tables for source in sources if source.tap is not None}:
            batches[tap] = tap.batches()
            if len(batches[tap]) >= tap.room:
                raise _Unknown
        return [[compute(args, batch) for compute, tap in sources for batch in batches[tap]] for sources in tables]
    except (_Unknown, tf.errors.OpError) as error:  # as in a branch that the call did not take
        debug.log("could not tell the rows that a function wrote", error)
        return [None] * len(tables)


class _Search:
    """Follows one table's handle to its writes, and their indices back. It may compute `budget` operations again."""

    def __init__(self, budget: int) -> None:
        self._budget = min(budget, 64)
        self._tap: taps.Tap | None = None  # of the source that is being made

    def writes(self, handle: Any, callers: Callers) -> list[Source]:
        sources = []
        for op in dict.fromkeys(handle.consumers()):
            if (at := kernels.indices_at(op.type)) is not None:
                sources += self._values_in(op.inputs[at], callers)
            elif op.type == "Identity":
                sources += self.writes(op.outputs[0], callers)
            elif op.type in (*CALLS, *BRANCHES, *LOOPS):
                sources += self._writes_inside(op, handle, callers)
            elif kernels.effect_of(op.type) not in kernels.READING and op.type != "VarIsInitializedOp":
                raise _Unknown
        return sources

    def _writes_inside(self, op: Any, handle: Any, callers: Callers) -> list[Source]:
        sources, is_loop = [], op.type in LOOPS
        if not is_loop and any(output.dtype == tf.resource for output in op.outputs):
            raise _Unknown
        for position in (at for at, given in enumerate(op.inputs) if given is handle):
            for body in bodies_of(op):
                sources += self.writes(body.inputs[position - (op.type in BRANCHES)], (*callers, op))
            if is_loop:
                _require_constant(op, position)
                sources += self.writes(op.outputs[position], callers)
        return sources

    def _values_in(self, tensor: Any, callers: Callers) -> list[Source]:
        tensor, callers = _maker_of(tensor, callers)
        op = tensor.op
        is_widened = op.type == "Cast" and tensor.dtype in (tf.int32, tf.int64)
        if is_widened or (op.type in _FROM_FIRST and tensor.value_index == 0) or op.type == "Unpack":
            return self._values_in(op.inputs[0], callers)
        if op.type in ("ConcatV2", "Pack"):
            parts = list(op.inputs)[: -1 if op.type == "ConcatV2" else None]
            return [source for part in parts for source in self._values_in(part, callers)]
        self._tap = None
        return [Source(self._computed(tensor, callers), self._tap)]

    def _computed(self, tensor: Any, callers: Callers) -> Compute:
        tensor, callers = _maker_of(tensor, callers)
        op, at = tensor.op, tensor.value_index
        if op.type == "Placeholder":
            return functools.partial(_argument, _position_of(tensor))
        if op.type == "Const":
            return functools.partial(_constant, kernels.constant_of(op))
        if op.type == "IteratorGetNext" and (tap := taps.of(op.graph).get(op.name)) and self._tap in (None, tap):
            self._tap = tap
            return functools.partial(_part_of_batch, at)
        self._budget -= 1
        is_fixed_lookup = op.type in _LOOKUPS and _is_only_looked_up(*_maker_of(op.inputs[0], callers))
        if self._budget < 0 or not (is_fixed_lookup or kernels.effect_of(op.type) in (Effect.NONE, Effect.ROOT)):
            raise _Unknown
        operands = [self._computed(operand, callers) for operand in op.inputs]
        return functools.partial(_result, op.type, kernels.settings_of(op), len(op.outputs), at, operands)


def _maker_of(tensor: Any, callers: Callers) -> tuple[Any, Callers]:
    """Follow a tensor into the call that returned it, and out of the graph that was given it."""
    while True:
        if tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        elif tensor.op.type in CALLS:
            tensor, callers = bodies_of(tensor.op)[0].outputs[tensor.value_index], (*callers, tensor.op)
        elif tensor.op.type == "Placeholder" and callers:
            op, position = callers[-1], _position_of(tensor)
            if op.type in LOOPS:
                _require_constant(op, position)
            tensor, callers = op.inputs[position + (op.type in BRANCHES)], callers[:-1]
        else:
            return tensor, callers


def _position_of(placeholder: Any) -> int:
    if (found := next((at for at, given in enumerate(placeholder.graph.inputs) if given is placeholder), None)) is None:
        raise _Unknown
    return found


def _require_constant(loop: Any, position: int) -> None:
    body = bodies_of(loop)[1]
    result = body.outputs[position]
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    if result is not body.inputs[position]:
        raise _Unknown


def _is_only_looked_up(handle: Any, callers: Callers) -> bool:
    return not callers and handle.op.type == "Placeholder" and all(op.type in _LOOKUPS for op in handle.consumers())


def _argument(position: int, args: Sequence[Any], _: Sequence[Any]) -> Any:
    return args[position]


def _part_of_batch(position: int, _: Sequence[Any], batch: Sequence[Any]) -> Any:
    return batch[position]


def _constant(tensor: Any, *_: Sequence[Any]) -> Any:
    return tensor


def _result(kind: str, settings: dict[str, Any], count: int, at: int, operands: list[Compute], *given: Any) -> Any:
    return kernels.run(kind, [operand(*given) for operand in operands], settings, count)[at]
