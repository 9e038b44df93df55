"""Writes the capsule of a call that the diagnosis has reproduced. None of the program's code is run for it."""

from __future__ import annotations

import itertools
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from jax._src import core

from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.arrays import Layout
from firstfault._diagnosis.capsule.collector import Survey, with_globals
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.capsule import objects, replay

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_JAX = os.path.dirname(jax.__file__) + os.sep


def write(folder: Path, session: Session, call: Call, finding: Finding, diverged: bool) -> None:
    traced = set(traced_code(call.traced().jaxpr))
    ran = with_globals(code for code in traced if source.is_users(code.co_filename))
    stored = objects.chosen(save.keras_backend() == "jax")
    packer = stored.Packer(ran)
    manifest = {"framework": "jax", "scene": "step", **stored.facts()}
    manifest |= save.facts(session, finding, finding, diverged)
    with jax.transfer_guard("allow"):
        survey = Survey(packer, session.started, ran, traced - ran.keys(), complete=False)
        packed = packer.pack(replay.encode(call, survey.selection))
        survey.collect()
        labels = packer.labels(dict(zip(map(id, call.arguments), call.step.names, strict=True)))
        save.write(folder, session.capsule_limit, manifest, packed, survey, Layout(packer.dense), labels)


def traced_code(jaxpr: Any) -> Iterator[types.CodeType]:
    """The functions that made its equations, without the user's loop that called the step."""
    for equation in jaxpr.eqns:
        if traceback := equation.source_info.traceback:
            frames = reversed(traceback.raw_frames()[0])
            yield from itertools.dropwhile(lambda code: not code.co_filename.startswith(_JAX), frames)
        for inner in core.jaxprs_in_params(equation.params):
            yield from traced_code(inner)
