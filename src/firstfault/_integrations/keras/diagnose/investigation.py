"""Diagnoses one step: the backend finds the origin, and then rows of the batch are replaced to find the sample."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from firstfault import _native
from firstfault._base import debug, isolation
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, kind_of, label
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds
from firstfault._diagnosis.search.explaining import finding_of, make_silent
from firstfault._diagnosis.search.rows import bad_rows
from firstfault._diagnosis.search.symptom import TINY_SCALE, Symptom
from firstfault._diagnosis.tables import columns
from firstfault._integrations.keras.backends.base import Backend
from firstfault._integrations.keras.checks import clips, state
from firstfault._integrations.keras.diagnose import samples
from firstfault._integrations.keras.diagnose.naming import use_keras_names
from firstfault._integrations.keras.step_window import BadStep, StepCall, StepWindow, take_checked_step
from firstfault._integrations.keras.training import Training
from firstfault._runtime import integration

_SECONDS_TO_EXPERIMENT = 120
_Answer = tuple[Finding, list[int]]  # with the rows of the batch that cause it


def explain(training: Training, bad: BadStep, step: int) -> Finding:
    """Return the step's finding, if only with what was seen. This may leave the backend in any state."""
    backend = training.backend
    finding, rows = _diagnose(backend, bad, training.place, thorough=True)
    finding.step = step
    bad.finding = dataclasses.replace(finding)
    with debug.tolerate():  # the program's own datasets are read here
        if rows:
            trial = samples.isolated(backend, functools.partial(_fails, backend, bad))
            finding = samples.name_samples(finding, samples.arrays_of(backend, bad.batch), rows, training, trial)
        if finding.code == "FF0501":
            finding.label = "the batch holds values that are not finite"
            finding = columns.explain(_with_origin(finding, training, bad), samples.arrays_of(backend, bad.batch))
    if training.epoch is not None:
        finding.notes.append(f"it is in batch {training.batches} of fit's epoch {training.epoch}, counting from 0")
    return finding


def explain_alone(backend: Backend, bad: BadStep, place: Place) -> Finding:
    """Return the step's finding for a replay: in this process, and without the search for a sample."""
    return _diagnose(backend, bad, place, thorough=False)[0]


def explain_window(training: Training, window: StepWindow, symptom: Symptom, first: int) -> Finding:
    """Return the finding of steps that were not taken again, or that went another way then."""
    backend, finding = training.backend, _observed(symptom, training.place)
    position = window.first_bad_logs(backend)
    finding.step = first + sum(backend.count(call.given) for call in window.calls[:position]) - (position is None)
    finding.confidence = "inferred"
    finding.notes.append(f"it began between step {first} and this one, and taking them again did not reproduce it")
    return finding


def explain_skips(training: Training, last: StepCall, count: int, step: int) -> Finding:
    """Return the finding of a loss scaler that skips every step. It is `reproduced` only if a tiny scale fails too."""
    backend = training.backend
    now, lowered = backend.snapshot(), backend.snapshot()
    scales = {id(scaler.dynamic_scale): now.values[id(scaler.dynamic_scale)] for scaler in backend.variables.scalers}
    lowered.values |= {key: np.minimum(scale, np.array(TINY_SCALE, scale.dtype)) for key, scale in scales.items()}
    symptom = Symptom(next(iter(state.losses_in(last.logs)), ""), "gradient", _native.Stats(1, nan=1))
    try:
        inner = explain(training, BadStep(lowered, backend.split(last.given)[-1], symptom), step)
    finally:
        backend.restore(now)
    scale = min(map(float, scales.values()))
    message = Message("rules.skipping", count=count, scale=scale).worded_for("keras")
    if inner.confidence == "reproduced":
        return dataclasses.replace(inner, kind="silent").reword(message.with_parameters(gradient=inner.message))
    message = Message("keras.scale_not_found", skipping=message) if scale > 1 else message
    return finding_of(message, "silent", "observed", training.place, step=step)


def _diagnose(backend: Backend, bad: BadStep, place: Place, *, thorough: bool) -> _Answer:
    finding, rows = _observed(bad.symptom, place), list[int]()
    if bad.symptom.stats.bad:
        work = functools.partial(_investigate, backend, bad, place, thorough)
        outcome = isolation.run(work, fork=thorough and backend.can_fork())
        finding, rows = outcome.result or (finding, rows)
        if outcome.failure and outcome.result is None:
            reason = outcome.failure.removeprefix("NotReproduced: ").removeprefix("CannotReplay: ")
            finding.notes.append(f"a replay of the step did not reproduce it: {reason}")
        elif outcome.failure:
            finding.notes.append(f"the experiments did not finish: {outcome.failure}")
    use_keras_names(finding, backend.model)
    return finding, rows


def _investigate(backend: Backend, bad: BadStep, place: Place, thorough: bool) -> Iterator[_Answer]:
    """Yield ever better answers."""
    symptom = bad.symptom
    backend.restore(bad.before)
    if symptom.role == "clip":
        finding = clips.explain(place, backend, bad)
    else:
        for finding in backend.explain(bad.batch, symptom, place):
            use_keras_names(finding, backend.model)
            yield finding, []
        if finding.op == "clip_by_global_norm" and finding.code == "FF0601":
            finding = clips.explain(place, backend, bad)
        elif finding.phase == "optimizer" and symptom.role == "parameter":
            _add_settings(finding, backend, bad)
    if (invalid := symptom.invalid) is not None:
        if symptom.role == "optimizer" and finding.phase == "optimizer":
            largest = max((max(-operand["min"], operand["max"]) for operand in finding.operands[:1]), default=0.0)
            invalid = _native.explain_frozen(symptom.name, "state", largest, symptom.variable._dtype)
        make_silent(finding, invalid, symptom.name)
    yield finding, []
    if thorough and finding.phase != "state" and finding.code != "FF1209" and symptom.role != "gradient":
        yield finding, _bad_rows(backend, bad)


def _bad_rows(backend: Backend, bad: BadStep) -> list[int]:
    deadline, arrays = time.monotonic() + _SECONDS_TO_EXPERIMENT, dict(enumerate(samples.arrays_of(backend, bad.batch)))

    def trial(changed: dict[int, Any]) -> bool:
        if time.monotonic() > deadline:
            raise TimeoutError("the step is too slow to run once for each test of its samples")
        return _fails(backend, bad, changed)

    has_rows = all(array.ndim and len(array) == len(arrays[0]) > 1 for array in arrays.values())
    return bad_rows(arrays, trial) if has_rows and trial({at: a.copy() for at, a in arrays.items()}) else []


def _fails(backend: Backend, bad: BadStep, arrays: dict[int, Any]) -> bool:
    """Return whether the step has a fault with these arrays as its batch."""
    batch = samples.with_arrays(bad.batch, arrays)
    if bad.symptom.role == "clip":
        return clips.symptom_of(backend, bad.before, batch) is not None
    backend.restore(bad.before)
    logs, found = take_checked_step(backend, bad.before, batch, trying=True)
    return found is not None or (bad.symptom.role == "loss" and state.bad_loss(backend, bad.before, logs) is not None)


def _add_settings(finding: Finding, backend: Backend, bad: BadStep) -> None:
    """Ask the rules again with the optimizer's settings, which the backend's integration does not know."""
    variable, finding.tensor = bad.symptom.variable, bad.symptom.name
    built = (optimizer for optimizer in backend.variables.optimizers if optimizer.built)
    if (owner := next((one for one in built if id(variable) in map(id, one._trainable_variables)), None)) is None:
        return
    backend.restore(bad.before)
    backend.write_to_model()
    settings = {name: float(value) for name, value in owner.get_config().items() if type(value) in (int, float)}
    settings["learning_rate"] = backend.number(keras.ops.convert_to_tensor(owner.learning_rate))
    values = np.full(1, np.nan if finding.kind == "nan" else np.inf, bad.before.values[id(variable)].dtype)
    call, name = _native.Call("", "", [], [_native.Operand("", values)]), type(owner).__name__
    message = _native.explain(
        phase="optimizer", call=call, source="parameter", tensor=bad.symptom.name, optimizer=name, settings=settings
    )
    if message.code != "FF0403":
        finding.reword(message)


def _with_origin(seen: Finding, training: Training, bad: BadStep) -> Finding:
    """Point a bad batch at the line that prepared it. The step, the sample and the loops stay the training's."""
    given = bad.batch if training.data is None else training.data
    if (origin := integration.origin_of_given(keras.tree.flatten(given), [], all_of_them=True)) is None:
        return seen
    rounds.identify(seen)
    kept = ("step", "phase", "sample", "sample_test", "data_file", "blamed", "round", "client")
    own = {name: getattr(seen, name) for name in kept}
    finding = dataclasses.replace(origin, **own, context=origin.context | seen.context)
    finding.path = [*origin.path, *seen.path]
    finding.notes = [*origin.notes, f"the training meets it at {training.place}"]
    return finding


def _observed(symptom: Symptom, place: Place) -> Finding:
    tensor = None if symptom.variable is None else symptom.name
    fields = {"tensor": tensor, "label": f"in {symptom.name}, {label(symptom.stats)}" if symptom.stats.bad else None}
    if symptom.invalid is not None:
        return finding_of(symptom.invalid, "silent", "observed", place, phase="state", **fields)
    message = Message("keras.not_finite", name=symptom.name)
    return finding_of(message, kind_of(symptom.stats), "observed", place, **fields)
