"""Loads a bad record again under inspection, to find the line of the dataset that made its bad value."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from firstfault import _native, source
from firstfault.adapters.torch import tensors
from firstfault.adapters.torch.diagnose.account import Account
from firstfault.adapters.torch.diagnose.replay import Functions, invoke
from firstfault.adapters.torch.diagnose.sandbox import GuardedRecorder, Sandbox
from firstfault.adapters.torch.hooks.loaders import Batch
from firstfault.adapters.torch.names import Names
from firstfault.findings import Finding
from firstfault.linetrace import LineTracer

_NUMPY_FIX = "Keep the operands of this line inside its domain for every record, or drop the record."


def trace_record(finding: Finding, batch: Batch, indices: list[Any], position: int, names: Names) -> Finding:
    """`position` is that of the bad tensor in the batch. The step and the context stay those of the training loop."""
    with Sandbox() as sandbox:
        sandbox.keep_random_state()
        recorder = GuardedRecorder(sandbox, kept=None)
        with Functions(recorder), recorder:
            fetched = _native.tensors_in(invoke(batch.fetch, (indices,), {}))
        value = recorder.value_of(fetched[position]) if position < len(fetched) else None
        if value is None or (trace := recorder.graph.trace(value)) is None:
            note = "loading the record again gave finite values, so a random transform or a changing file is likely"
            return dataclasses.replace(finding, notes=[*finding.notes, note])
        account = Account(recorder, trace, names, {})
        if account.arrival is None:
            inner = account.finding("batch", phase="input")
            kept = {name: getattr(finding, name) for name in ("step", "sample", "sample_test", "data_file", "context")}
            return dataclasses.replace(
                inner, **kept, path=[*inner.path, *finding.path[1:]], stack=[*inner.stack, *finding.stack]
            )
        return _trace_lines(finding, batch, indices, fetched[position])


def _trace_lines(finding: Finding, batch: Batch, indices: list[Any], bad: Tensor) -> Finding:
    tracer = LineTracer()
    tracer.run(lambda: batch.fetch(indices))
    if (birth := tracer.birth) is None:
        note = "the value is stored in the dataset: none of the program's lines makes it while the record is loaded"
        return dataclasses.replace(finding, notes=[*finding.notes, note])
    place = source.Place(birth.stack)
    traced = dataclasses.replace(finding, location=place.location, stack=[*birth.stack, *finding.stack], op=birth.op)
    traced.label = f"in the record, {tensors.label(tensors.stats_of(bad))}"
    if birth.complaint:
        traced.cause, traced.fix = f"{finding.cause} NumPy made it on this line: {birth.complaint}.", _NUMPY_FIX
    else:
        traced.notes = [*finding.notes, "this line is the first to hold the value while the record is loaded"]
    return traced
