"""Finds the sample that makes a taped step raise. Rows of the batch are replaced, and the tape is run again."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.exceptions.explaining import Reason
from firstfault._diagnosis.search import raising, rows
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Input
from firstfault._diagnosis.search.rows import Batch
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.diagnose import pipelines
from firstfault._integrations.tensorflow.diagnose.batch_size import Usual, sizes_behind
from firstfault._integrations.tensorflow.diagnose.interpreter import Interpreter, Shared
from firstfault._integrations.tensorflow.diagnose.origin import layer_names, module_of
from firstfault._integrations.tensorflow.diagnose.recorder import TapeRecorder
from firstfault._integrations.tensorflow.diagnose.sites import TapeSite
from firstfault._integrations.tensorflow.tape import Tape

_SECONDS_TO_EXPERIMENT = 180
EndsInError = Callable[[int, list[Cell]], bool] | None


def explain(
    tape: Tape, error: BaseException, ends_in_error: EndsInError, usual: Usual, *, in_function: bool
) -> Finding | None:
    """Return the finding if the exception depends on the batch. `ends_in_error` is as for `Interpreter.run`."""
    shared, deadline = Shared(tape, may_call_python=True), time.monotonic() + _SECONDS_TO_EXPERIMENT

    def replay(others: Batch) -> tuple[TapeRecorder, Exception | None]:
        recorder = TapeRecorder((), (), deadline)
        try:
            Interpreter(shared, recorder, others, lambda *_: None).run(ends_in_error)
        except CannotReplay:
            raise
        except Exception as again:
            return recorder, again
        return recorder, None

    first, again = replay({})
    is_assertion = isinstance(again, AssertionError)  # how a replay ends at the program's own test
    if first.running is None or again is None or not (is_assertion or type(again) is type(error)):
        return None
    site, operands = first.running

    def raises(others: Batch) -> bool | None:
        recorder, raised = replay(others)
        if raised is None or recorder.updates > first.updates:
            return False
        return True if recorder.running is not None and recorder.running[0] is site else None

    batch = _batch_of(first, operands)
    if raising.is_out_of_memory(error) or not batch:
        return None
    sizes = sizes_behind({one.key: tensors.on_host(one.array) for one in _given(first).values()}, usual, raises)
    if (cause := raising.Cause(sizes=sizes) if sizes else raising.find_cause(batch, None, raises)) is None:
        return None
    plain, reason = raising.plain_error(error, error if is_assertion else again), None
    with debug.tolerate():
        reason = _reason(site, operands)
    step = tape.number + (first.updates or int(tape.has_update and not in_function))
    fields: dict[str, Any] = {"step": step, "phase": "backward" if site.backward else "forward"}
    if ends_in_error is None:
        fields |= {"op": site.name, "module": module_of(site, layer_names())}
    place = site.place() if in_function else Place(Place.of_traceback(error.__traceback__).stack, site.place().context)
    finding = explaining.raised(plain, place if ends_in_error else site.place(), reason, **fields)
    finding = raising.worded(finding, cause, plain, "tensorflow")
    if cause.rows:
        rows.name_samples(finding, batch, cause.rows, raises)
    return pipelines.name_rows(finding, batch, cause.rows, raises) if cause.rows else finding


def _given(recorder: TapeRecorder) -> dict[int, Input]:
    """Return the tensors that came from outside since the last update, by their numbers."""
    return {at: one for at, one in enumerate(recorder.batches) if one.updates == recorder.updates}


def _batch_of(recorder: TapeRecorder, operands: list[Cell]) -> Batch:
    """Return the tensors from outside that have as many rows as the largest that the failing operation depends on."""
    given = _given(recorder)
    arrays = {at: tensors.on_host(one.array) for at, one in given.items()}
    used = [array for at, array in arrays.items() if any(cell.batches >> at & 1 for cell in operands)]
    count = len(max(used or arrays.values(), key=lambda array: (array.size, len(array)), default=()))
    return {given[at].key: array for at, array in arrays.items() if len(array) == count}


def _reason(site: TapeSite, operands: list[Cell]) -> Reason | None:
    """Return what is wrong with the operands, for the kernels that usually refuse them."""
    if site.kind == "SparseSoftmaxCrossEntropyWithLogits":
        return explaining.out_of_range("label", tensors.on_host(operands[1].array), operands[0].array.shape[-1])
    if site.kind not in ("GatherV2", "ResourceGather"):
        return None
    indices, table = tensors.on_host(operands[1].array), operands[0]
    if site.kind == "ResourceGather":
        shape, name = table.inside.shape, table.inside.name
    else:
        shape, name = table.array.shape[int(tensors.on_host(operands[2].array)) :], None
    is_embedding = site.mentions("embedding") or (table.from_state and table.maker is None)
    if site.kind == "ResourceGather" or is_embedding:
        is_positions = indices.ndim and np.array_equal(indices.reshape(-1), np.arange(indices.size))
        return (
            explaining.too_long(indices.size, shape[0])
            if is_positions
            else explaining.out_of_range("id", indices, shape[0], table=name)
        )
    return explaining.out_of_range("index", indices, shape[0])
