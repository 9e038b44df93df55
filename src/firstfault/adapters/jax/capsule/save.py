"""Writes the capsule of a call that the diagnosis has reproduced. None of the program's code is run for it."""

from __future__ import annotations

import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from jax._src import core

from firstfault import source
from firstfault.adapters.jax.calls import Call
from firstfault.adapters.jax.capsule import objects, scene
from firstfault.capsule import save
from firstfault.capsule.arrays import Layout
from firstfault.capsule.survey import Survey, with_globals
from firstfault.findings import Finding

if TYPE_CHECKING:
    from firstfault.session import Session


def write(folder: Path, session: Session, call: Call, finding: Finding, diverged: bool) -> None:
    ran = with_globals(set(traced_code(call.traced().jaxpr)))
    stored = objects.chosen(save.keras_backend() == "jax")
    packer = stored.Packer(ran)
    manifest = {"framework": "jax", "scene": "step", **stored.facts()}
    manifest |= save.facts(session, finding, finding, diverged)
    with jax.transfer_guard("allow"):
        packed = packer.pack(scene.encode(call))
        survey = Survey(packer, session.started)
        survey.collect(ran)
        labels = packer.labels(dict(zip(map(id, call.arguments), call.step.names, strict=True)))
        save.write(folder, session.capsule_limit, manifest, packed, survey, Layout(packer.dense), labels)


def traced_code(jaxpr: Any) -> Iterator[types.CodeType]:
    """The user's functions that made its equations."""
    for equation in jaxpr.eqns:
        if traceback := equation.source_info.traceback:
            yield from (code for code in traceback.raw_frames()[0] if source.is_users(code.co_filename))
        for inner in core.jaxprs_in_params(equation.params):
            yield from traced_code(inner)
