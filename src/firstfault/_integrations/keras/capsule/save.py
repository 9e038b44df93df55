"""Writes the capsule of a step that the diagnosis has reproduced."""

from __future__ import annotations

import dataclasses
import types
from pathlib import Path
from typing import Any

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.collector import Collector, Ran, recording_calls
from firstfault._diagnosis.capsule.stored_step import encode_place
from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.keras.step_window import BadStep
from firstfault._integrations.keras.training import Training


def write(folder: Path, training: Training, bad_step: BadStep, reported: Finding) -> None:
    """Write the capsule, or raise Refused. `reported` may be a divergence that ended in this step."""
    session, backend, before, own = training.session, training.backend, bad_step.before, bad_step.finding
    assert own is not None
    diverged = reported.kind == "divergence"
    manifest = save.manifest_for("keras", session, own if diverged else reported, own, diverged) | objects.facts()
    ran, library = Ran(), set[types.CodeType]()
    backend.restore(before)
    with backend.unwatched(), recording_calls(ran, library), debug.tolerate():  # the fault may be an exception
        backend.plain_step(bad_step.batch)
    packer = objects.Packer(ran, [(held, before.values[id(held)]) for held in backend.variables.all])
    main: dict[str, Any] = {"place": encode_place(training.place), "step": own.step, "role": bad_step.symptom.role}
    main |= {"model": backend.model, "batch": bad_step.batch, "generators": before.generators}
    if bad_step.cause is not None:
        main |= {"exception": own.exception_type, "cause": dataclasses.asdict(bad_step.cause)}
    main |= {"host": before.host and (before.host.python, before.host.numpy)}
    collector = Collector(packer, session.started, ran, library)
    save.write(folder, session.capsule_limit, manifest, main, collector, lambda array: packer.names.get(id(array)))
