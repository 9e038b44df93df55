"""Writes the capsule of a call that the diagnosis has reproduced. None of the program's code is run for it."""

from __future__ import annotations

import itertools
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.collector import Collector, with_globals
from firstfault._diagnosis.capsule.selection import Selection
from firstfault._diagnosis.capsule.stored_step import encode_place
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.capsule import objects
from firstfault._integrations.jax.compat import core, opened
from firstfault._runtime.session import Session

_JAX = os.path.dirname(jax.__file__) + os.sep


def write(folder: Path, session: Session, call: Call, finding: Finding, diverged: bool) -> None:
    """Write the capsule, or raise Refused."""
    traced = set(_traced_code(opened(call.traced())))
    ran = with_globals(code for code in traced if source.is_users(code.co_filename))
    stored = save.added_objects("jax") or objects
    manifest = save.manifest_for("jax", session, finding, finding, diverged) | stored.facts()
    names = dict(zip(map(id, call.arguments), call.step.names, strict=True))
    with jax.transfer_guard("allow"):
        collector = Collector(stored.Packer(ran), session.started, ran, traced - ran.keys(), complete=False)
        main = _encode(call, collector.selection)
        save.write(folder, session.capsule_limit, manifest, main, collector, lambda array: names.get(id(array)))


def _encode(call: Call, selection: Selection) -> dict[str, Any]:
    function = call.function._fun
    is_nnx = type(function).__name__ == "JitFn" and type(function).__module__.startswith("flax.nnx")
    return {
        "function": function.f if is_nnx else function,
        "nnx": is_nnx,
        "options": objects.static_options(call.function),
        "structure": call.structure,
        "leaves": call.arguments,
        "static": {name: selection.argument(name, value, handed_on=False) for name, value in call.static.items()},
        "place": encode_place(call.place),
        "step": call.number,
        "handed": call.step.handed,
    }


def _traced_code(jaxpr: Any) -> Iterator[types.CodeType]:
    """Yield the functions that made its equations, without the user's loop that called the step."""
    for equation in jaxpr.eqns:
        if traceback := equation.source_info.traceback:
            frames = reversed(traceback.raw_frames()[0])
            yield from itertools.dropwhile(lambda code: not code.co_filename.startswith(_JAX), frames)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _traced_code(inner)
