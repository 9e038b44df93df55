"""The whole diagnosis of one step: the backend finds the origin, and then rows are replaced to find the record."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.findings import Finding, kind_of, label
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend
from firstfault._integrations.keras.checks import clips, state
from firstfault._integrations.keras.diagnose import samples
from firstfault._integrations.keras.diagnose.naming import in_keras
from firstfault._integrations.keras.step_window import BadStep, StepWindow, take_checked_step
from firstfault._native import Explanation
from firstfault._numeric.arrays import scan
from firstfault._runtime import integration

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training

_SECONDS_TO_EXPERIMENT = 120
_Answer = tuple[Finding, list[int]]


def explain(training: Training, culprit: BadStep, step: int) -> Finding:
    """Always answers, if only with what was seen. It may leave the backend in any state."""
    backend, symptom, place = training.backend, culprit.symptom, training.place
    finding, rows = _observed(symptom, place), list[int]()
    if symptom.stats.bad:
        outcome = isolation.run(lambda: _investigate(backend, culprit, place), fork=backend.can_fork())
        finding, rows = outcome.result or (finding, rows)
        if outcome.failure and outcome.result is None:
            reason = outcome.failure.removeprefix("NotReproduced: ").removeprefix("CannotReplay: ")
            finding.notes.append(f"a replay of the step did not reproduce it: {reason}")
        elif outcome.failure:
            finding.notes.append(f"the experiments did not finish: {outcome.failure}")
    finding.step = step
    in_keras(finding, backend.model)
    culprit.finding = dataclasses.replace(finding)
    with contextlib.suppress(Exception):  # the program's own datasets are read here
        if rows:
            samples.accuse(
                finding, backend, culprit.batch, rows, training.data, functools.partial(_fails_apart, backend, culprit)
            )
        if finding.code == "FF0501":
            finding.label = "the batch holds values that are not finite"
            finding = _with_origin(finding, training, culprit)
    if training.epoch is not None:
        finding.notes.append(f"it is in batch {training.batches} of fit's epoch {training.epoch}, counting from 0")
    return finding


def explain_alone(backend: Backend, culprit: BadStep, place: Place) -> Finding:
    """For a replay: in this process, and without the search for a record."""
    finding = _observed(culprit.symptom, place)
    if culprit.symptom.stats.bad:
        outcome = isolation.run(lambda: _investigate(backend, culprit, place, thorough=False), fork=False)
        finding, _ = outcome.result or (finding, [])
    in_keras(finding, backend.model)
    return finding


def unlocated(training: Training, stretch: StepWindow, symptom: Symptom, first: int) -> Finding:
    """For steps that were not taken again, or that went another way then."""
    backend, finding = training.backend, _observed(symptom, training.place)
    spoiled = stretch.spoiled(backend)
    finding.step = first + sum(backend.count(each.given) for each in stretch.taken[:spoiled]) - (spoiled is None)
    finding.confidence = "inferred"
    finding.notes.append(f"it was born between step {first} and this one, and taking them again did not reproduce it")
    return finding


def _investigate(backend: Backend, culprit: BadStep, place: Place, *, thorough: bool = True) -> Iterator[_Answer]:
    symptom = culprit.symptom
    backend.restore(culprit.before)
    if symptom.role == "clip":
        finding = clips.told(place, backend, culprit)
        yield finding, []
        yield finding, _guilty_rows(backend, culprit) if thorough else []
        return
    for finding in backend.explain(culprit.batch, symptom, place):
        in_keras(finding, backend.model)
        yield finding, []
    if finding.op == "clip_by_global_norm" and finding.code == "FF0601":
        finding = clips.told(place, backend, culprit)
    elif finding.phase == "optimizer" and symptom.role == "parameter":
        _with_settings(finding, backend, culprit)
    if symptom.invalid is not None:
        _as_silent(finding, symptom)
    yield finding, []
    if thorough and finding.phase != "state" and finding.code != "FF1209" and symptom.role != "gradient":
        yield finding, _guilty_rows(backend, culprit)


def _guilty_rows(backend: Backend, culprit: BadStep) -> list[int]:
    deadline = time.monotonic() + _SECONDS_TO_EXPERIMENT
    tables = [np.array(backend.on_host(each)) for each in keras.tree.flatten(culprit.batch) if each is not None]
    if not all(each.ndim and len(each) == len(tables[0]) > 1 for each in tables):
        return []

    def faulty(rows: list[int]) -> bool | None:
        if time.monotonic() > deadline:
            raise TimeoutError("the step is too slow to run once for each test of its records")
        return _fails(backend, culprit, [each[rows] for each in tables])

    count = len(tables[0])
    floats = [each for each in tables if "float" in each.dtype.name]
    hints = [row for row in range(count) if any(scan(each[row : row + 1], threads=1).bad for each in floats)]
    return _native.find_bad_samples(count, 0, hints, faulty) if faulty(list(range(count))) else []


def _fails(backend: Backend, culprit: BadStep, tables: list[np.ndarray]) -> bool:
    """Return whether the step has a fault with these arrays as its batch."""
    given = iter(tables)
    leaves = [each if each is None else next(given) for each in keras.tree.flatten(culprit.batch)]
    batch = keras.tree.pack_sequence_as(culprit.batch, leaves)
    if culprit.symptom.role == "clip":
        return bool(clips.overflowing(backend, culprit.before, batch))
    backend.restore(culprit.before)
    logs, found = take_checked_step(backend, culprit.before, batch, trying=True)
    is_loss_bad = culprit.symptom.role == "loss" and state.bad_loss(backend, culprit.before, logs) is not None
    return found is not None or is_loss_bad


def _fails_apart(backend: Backend, culprit: BadStep, tables: dict[int, Any]) -> bool | None:
    return isolation.run(
        lambda: iter([_fails(backend, culprit, list(tables.values()))]), fork=backend.can_fork()
    ).result


def _with_settings(finding: Finding, backend: Backend, culprit: BadStep) -> None:
    """The rules for an optimizer's own faults read its settings, which the backend's adapter does not know."""
    symptom = culprit.symptom
    owners = (each for each in backend.variables.optimizers if each.built)
    optimizer = next(
        (each for each in owners if any(own is symptom.variable for own in each._trainable_variables)), None
    )
    finding.tensor = symptom.name
    if optimizer is None:
        return
    backend.restore(culprit.before)
    backend.write_to_model()
    settings = {name: float(each) for name, each in optimizer.get_config().items() if type(each) in (int, float)}
    settings["learning_rate"] = state.number(backend, keras.ops.convert_to_tensor(optimizer.learning_rate))
    values = np.full(1, np.nan if finding.kind == "nan" else np.inf, culprit.before.values[id(symptom.variable)].dtype)
    call = _native.Call("", "", [], [_native.Operand("", values)])
    name = type(optimizer).__name__
    told = _native.explain(
        phase="optimizer", call=call, source="parameter", tensor=symptom.name, optimizer=name, settings=settings
    )
    if told.code != "FF0403":
        finding.code, finding.cause, finding.fix = told.code, told.cause, told.fix


def _as_silent(finding: Finding, symptom: Symptom) -> None:
    """The loss and the weights are finite, so the damage to the state comes first, and its origin second."""
    assert symptom.invalid is not None
    told = symptom.invalid
    if symptom.role == "optimizer" and finding.phase == "optimizer":
        largest = max((max(-each["min"], each["max"]) for each in finding.operands[:1]), default=0.0)
        told = _native.explain_frozen(symptom.name, "state", largest, symptom.variable._dtype)
    finding.notes.append(f"it began here: {finding.cause}")
    finding.code, finding.cause, finding.fix = told.code, told.cause, told.fix
    finding.kind, finding.tensor = "silent", symptom.name


def _with_origin(seen: Finding, training: Training, culprit: BadStep) -> Finding:
    """The step, the record and the loops stay those of the training: only the line is that of the preparation."""
    given = culprit.batch if training.data is None else training.data
    origin = integration.origin_of_given(keras.tree.flatten(given), [], all_of_them=True)
    if origin is None:
        return seen
    own = {name: getattr(seen, name) for name in ("step", "phase", "sample", "sample_test")}
    finding = dataclasses.replace(origin, **own, context=origin.context | seen.context)
    finding.path = [*origin.path, *seen.path]
    finding.notes = [*origin.notes, f"the training meets it at {training.place}"]
    rounds.identify(seen)
    finding.round, finding.client = seen.round, seen.client
    return finding


def _observed(symptom: Symptom, place: Place) -> Finding:
    tensor = None if symptom.variable is None else symptom.name
    fields = {"tensor": tensor, "label": f"in {symptom.name}, {label(symptom.stats)}" if symptom.stats.bad else None}
    if symptom.invalid is not None:
        return finding_of(symptom.invalid, "silent", "observed", place, phase="state", **fields)
    fix = "Run it again with the policy warn, which checks each step at once, and with seeds for all random numbers."
    seen = Explanation("FF0002", f"After this step, {symptom.name} is not finite.", fix)
    return finding_of(seen, kind_of(symptom.stats), "observed", place, **fields)
