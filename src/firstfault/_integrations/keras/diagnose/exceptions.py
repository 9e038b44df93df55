"""Finds out by experiment whether the batch causes an uncaught exception that has ended `fit` or `train_on_batch`."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions.structure import Usual, structure_of
from firstfault._diagnosis.search import raising
from firstfault._diagnosis.search.rows import Batch
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.diagnose import refusals, samples
from firstfault._integrations.keras.step_window import BadStep, StepCall
from firstfault._integrations.keras.training import Raised, Training
from firstfault._native import Stats

_SECONDS_TO_EXPERIMENT = 300


def explain(training: Training, raised: Raised, error: BaseException) -> tuple[Finding, BadStep] | None:
    """Return the finding and the step, if the batch is the cause. This may leave the backend in any state."""
    backend, start = training.backend, raised.before or training.backend.snapshot()
    batches = [batch for given in raised.calls for batch in backend.split(given)]
    if raising.is_out_of_memory(error):
        return None
    if (bad := backend.retake(lambda: _first_to_raise(backend, start, batches, error))) is None:
        return None
    earlier = [call.given for call in bad.earlier] or [training.last_given] * (training.last_given is not None)
    usual = backend.split(earlier[-1])[-1] if earlier else None
    work = functools.partial(_investigate, training, bad, usual, error)
    if (answer := isolation.run(work, fork=backend.can_fork()).result) is None:
        return None
    training.diagnoser.count(training, start, bad.before, bad.earlier)
    finding, bad.finding, bad.cause = answer
    finding.step = bad.finding.step = training.diagnoser.steps
    if rows := answer[2].rows:
        with debug.tolerate():  # the program's own datasets are read here
            trial = samples.isolated(backend, functools.partial(_raises, backend, bad, error))
            finding = samples.name_samples(finding, samples.arrays_of(backend, bad.batch), rows, training, trial)
    return finding, bad


def explain_alone(
    backend: Backend, before: Snapshot, batch: Any, error: Exception, cause: raising.Cause, place: Place
) -> Finding:
    """Return the finding for a replay, whose step has raised the recorded type of exception."""
    backend.restore(before)
    finding, plain = refusals.explain(backend, batch, error, place)
    return raising.worded(finding, cause, plain, "keras")


def _first_to_raise(backend: Backend, start: Snapshot, batches: list[Any], error: BaseException) -> BadStep | None:
    backend.restore(start)
    earlier: list[StepCall] = []
    for batch in batches:
        before = backend.snapshot()
        try:
            backend.try_step(batch)
        except Exception as again:
            symptom = Symptom("loss", "error", Stats(), error=type(error).__name__)
            return BadStep(before, batch, symptom, earlier) if raising.is_alike(type(error).__name__, again) else None
        earlier.append(StepCall(backend.join(batch), {}, None))
    return None


def _investigate(training: Training, bad: BadStep, usual: Any, error: BaseException) -> Iterator[Any]:
    """Yield the finding, the same without its sample, and what in the batch causes it."""
    backend, deadline = training.backend, time.monotonic() + _SECONDS_TO_EXPERIMENT

    def trial(arrays: Batch) -> bool | None:
        if time.monotonic() > deadline:
            raise TimeoutError("the step is too slow to run once for each test of its samples")
        return _raises(backend, bad, error, arrays)

    arrays = dict(enumerate(samples.arrays_of(backend, bad.batch)))
    others = None if usual is None else dict(enumerate(samples.arrays_of(backend, usual)))
    others = others if others and len(others) == len(arrays) else None
    with backend.unwatched(), np.errstate(all="ignore"):
        if (cause := raising.find_cause(arrays, others, trial)) is None:
            return
    backend.restore(bad.before)
    finding, plain = refusals.explain(backend, bad.batch, error, training.place)
    if not finding.bad_values and others and not cause.sizes and all(table.ndim for table in arrays.values()):
        own, normal = (structure_of(tuple(table[0] for table in batch.values())) for batch in (arrays, others))
        finding.notes += [f"in this batch, {found.label()}" for found in Usual([normal]).differences(own)[:1]]
    finding = raising.worded(finding, cause, plain, "keras")
    yield finding, dataclasses.replace(finding, notes=list(finding.notes)), cause


def _raises(backend: Backend, bad: BadStep, error: BaseException, arrays: Batch) -> bool | None:
    """Return whether the step raises the same type with these arrays as its batch, or None if it raises another."""
    backend.restore(bad.before)
    try:
        backend.try_step(samples.with_arrays(bad.batch, arrays))
    except Exception as again:
        return True if raising.is_alike(type(error).__name__, again) else None
    return False
