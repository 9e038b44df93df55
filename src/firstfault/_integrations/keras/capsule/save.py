"""Writes the capsule of a step that the diagnosis has reproduced."""

from __future__ import annotations

import contextlib
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.arrays import Layout
from firstfault._diagnosis.capsule.collector import Survey, noting_calls
from firstfault._diagnosis.capsule.stored_step import encode_place
from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.keras.step_window import BadStep

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training


def write(folder: Path, training: Training, culprit: BadStep, told: Finding) -> None:
    """`told` is what the report tells, which may be a divergence that ended in this step."""
    session, backend, before, own = training.session, training.backend, culprit.before, culprit.finding
    assert own is not None
    diverged = told.kind == "divergence"
    manifest = {"framework": "keras", "scene": "step", **objects.facts()}
    manifest |= save.facts(session, own if diverged else told, own, diverged)
    ran: dict[types.CodeType, dict[str, Any]] = {}
    library: set[types.CodeType] = set()
    backend.restore(before)
    with (
        backend.unwatched(),
        noting_calls(ran, library),
        contextlib.suppress(Exception),
    ):  # the fault may be an exception
        backend.plain_step(culprit.batch)
    packer = objects.Packer(ran, [(each, before.values[id(each)]) for each in backend.variables.all])
    main: dict[str, Any] = {"place": encode_place(training.place), "step": own.step, "role": culprit.symptom.role}
    main |= {"model": backend.model, "batch": culprit.batch, "generators": before.generators}
    main |= {"host": before.host and (before.host.python, before.host.numpy)}
    survey = Survey(packer, session.started, ran, library)
    packed = packer.pack(main)
    survey.collect()
    layout = Layout(packer.dense)
    save.write(folder, session.capsule_limit, manifest, packed, survey, layout, packer.labels(packer.names))
