"""Finds the bad value behind an exception. It is blamed only if the step gets through once that value is finite."""

from __future__ import annotations

import dis
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base import debug, source
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import CannotReplay, Cell
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.diagnose import batch_errors
from firstfault._integrations.tensorflow.diagnose.batch_size import Usual
from firstfault._integrations.tensorflow.diagnose.investigation import TapeInvestigation, pick_check
from firstfault._integrations.tensorflow.tape import Refusal, Tape

_MOST_SEARCHED = 200  # an assertion runs more operations, to word its message
_LINES_OF_A_TEST = 3


def explain(tape: Tape, error: BaseException, usual: Usual, *, in_function: bool) -> Finding | None:
    """Return the origin of the bad value without which the step would not have raised, or else the batch's part."""
    search = TapeInvestigation(tape, pick_check, may_call_python=True)
    with search.undisturbed(), debug.tolerate():
        expect(search, error, in_function=in_function)
        with debug.tolerate():
            return search.experiment(isolate(search).finding())
        return batch_errors.explain(tape, error, search.ends_in_error, usual, in_function=in_function)
    return None


def isolate(search: TapeInvestigation) -> Origin:
    """Replay the step up to its exception. Raises `CannotReplay` if no bad value is the cause."""
    origin = search.isolate()
    if search.replay([*search.benign, origin.key]) is not None:
        raise CannotReplay("it raises without the bad value too")
    return origin


def expect(search: TapeInvestigation, error: BaseException, *, in_function: bool) -> None:
    """Have the search's replays end in this exception. Raises `CannotReplay` if the tape does not lead to it."""
    tape, search.expects_error = search.taped, True
    refusal, tape.refusal = tape.refusal, None
    if not in_function and refusal and refusal.position == len(tape.entries) and isinstance(error, tf.errors.OpError):
        _add_to(tape, refusal)
    elif not in_function:
        search.ends_in_error = _SameAnswer(_test_behind(tape, error))


def _add_to(tape: Tape, refusal: Refusal) -> None:
    """Tape an operation that raised, which no callback sees, as a traced function of its operands."""
    leaves = tf.nest.flatten(refusal.arguments)
    kinds = {leaf.dtype for leaf in leaves if tensors.is_tensor(leaf) and leaf.dtype.is_floating}
    # An array may be the batch. The operation has converted it to the type of its other operands.
    leaves = [
        tf.constant(leaf, next(iter(kinds), None) if leaf.dtype.kind == "f" else None)
        if type(leaf) is np.ndarray
        else leaf
        for leaf in leaves
    ]
    operands = [leaf for leaf in leaves if tensors.is_tensor(leaf)]

    def call(*given: Any) -> Any:
        rest = iter(given)
        arguments = [next(rest) if tensors.is_tensor(leaf) else leaf for leaf in leaves]
        return refusal.function(**tf.nest.pack_sequence_as(refusal.arguments, arguments))

    trace = tf.function(call, autograph=False).get_concrete_function
    try:
        graph = trace(*operands).graph
    except ValueError:  # it is their shapes that it refuses
        graph = trace(*(tf.TensorSpec(None, operand.dtype) for operand in operands)).graph
    tape.add_call(graph, (*operands, *graph.external_captures), refusal.stack)


def _test_behind(tape: Tape, error: BaseException) -> list[int]:
    """Return the positions of the entries that ran on the line that raised, or just before its `raise`."""
    places, entry = [], error.__traceback__
    while entry is not None:
        places.append((entry.tb_frame.f_code, entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    code, line, offset = [place for place in places if source.is_users(place[0].co_filename)][-1]
    first = line - (_LINES_OF_A_TEST if dis.opname[code.co_code[offset]] == "RAISE_VARARGS" else 0)
    found = []
    for position in reversed(range(len(tape.entries))[-_MOST_SEARCHED:]):
        frames = tape.entries[position].stack.frames()
        if not any(ran is code and first <= source.frame_at(ran, at).line <= line for ran, at, _ in frames):
            break
        found.append(position)
    if not found:
        raise CannotReplay("the line that raised read no tensor")
    return found


class _SameAnswer:
    """Says whether a replay would raise: it does if the program's test gives the answer that it first gave."""

    def __init__(self, positions: list[int]) -> None:
        self._positions = positions
        self._answer: tuple[int, bool] | None = None

    def __call__(self, position: int, results: list[Cell]) -> bool:
        if position not in self._positions or len(results) != 1 or (tensor := results[0].array) is None:
            return False
        if tensor.dtype != tf.bool or tensor._num_elements() != 1:
            return False
        answer = (position, bool(tensors.on_host(tensor).all()))
        self._answer = self._answer or answer
        return answer == self._answer
