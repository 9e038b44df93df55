"""Writes the capsule of a fault, once it has seen that what it is about to store gives that fault."""

from __future__ import annotations

import math
import pickle
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from firstfault.adapters.torch.capsule import store
from firstfault.adapters.torch.capsule.arrays import Layout
from firstfault.adapters.torch.capsule.packing import Packer
from firstfault.adapters.torch.capsule.scenes import Clip, Scene, Step, Update
from firstfault.adapters.torch.capsule.survey import Survey, noting_calls
from firstfault.adapters.torch.capsule.trim import trimmed
from firstfault.adapters.torch.names import Names
from firstfault.describe import describe
from firstfault.findings import Finding
from firstfault.runs import PRIVATE
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.adapters.torch.watch.judge import Verdict
    from firstfault.session import Session


class Refused(Exception):
    pass


def write(folder: Path, session: Session, verdict: Verdict, diverged: bool) -> Iterator[bool]:
    """`diverged` if this fault is only the end of a divergence, which is what the report tells."""
    names = Names()
    scene, expected, ran = _rehearsed(verdict, names)
    packer = Packer(scene.earlier(), scene.gradients())
    named = [
        (each, name)
        for each in scene.members()
        if (name := (names.module(each) or "") if isinstance(each, Module) else names.tensor(each)) is not None
    ]
    packed = packer.pack({"scene": scene.encode(), "names": named})
    survey = Survey(packer, session.started)
    survey.collect(ran)
    objects = {"main": packed, "shared": packer.shared, "values": survey.values, "constructors": survey.constructors}
    pickled, layout, program = pickle.dumps(objects, 4), Layout(packer.dense), survey.describe()
    size = layout.size + len(pickled) + sum(len(each["source"]) for each in program["modules"].values())
    if size > session.capsule_limit:
        enough = _rounded_up(size)
        raise Refused(f"it would take {enough}, which is over the limit. Raise that with --capsule-limit {enough}")

    folder.mkdir(PRIVATE)
    (folder / store.OBJECTS).write_bytes(pickled)
    labels = {
        entry["parts"][-1]: name
        for entry, original in zip(packer.shared, packer.originals, strict=True)
        if isinstance(original, Tensor) and (name := names.tensor(original))
    }
    manifest = {
        "framework": "torch",
        "torch": str(torch.__version__),
        "scene": scene.sort,
        "fault": describe(verdict.finding, session.started),
        "expected": describe(expected, math.inf),
        "diverged": diverged,
        "program": program,
        "tensors": layout.write(folder / store.TENSORS, labels),
    }
    store.seal(folder, manifest)
    yield True


def _rehearsed(verdict: Verdict, names: Names) -> tuple[Scene, Finding, dict[types.CodeType, dict[str, Any]]]:
    for scene in _scenes(verdict):
        ran: dict[types.CodeType, dict[str, Any]] = {}
        with noting_calls(ran):
            finding = scene.run(names).finding
        # Gradients that were scaled or changed on their way to the clip are not those that the calls give.
        if finding and (not isinstance(scene, Clip) or math.isclose(scene.norm, verdict.norm or 0, rel_tol=0.01)):
            return scene, finding, ran
    raise Refused("running the step again did not give the fault")


def _scenes(verdict: Verdict) -> Iterator[Scene]:
    seen = verdict.finding
    if verdict.update is not None:
        optimizer, parameter, place = verdict.update
        yield Update(optimizer, parameter, place, seen.step)
    elif verdict.plan is not None:
        for plan in filter(None, (trimmed(verdict.plan), verdict.plan)):
            if verdict.norm is None:
                yield Step(plan, seen.path[-1] if seen.path else "result")
            else:
                yield Clip(plan, Place(seen.stack, seen.context), seen.op, seen.step)


def _rounded_up(size: int) -> str:
    unit, name = next((each for each in ((10**9, "GB"), (10**6, "MB")) if size >= each[0]), (1000, "KB"))
    return f"{math.ceil(size * 10 / unit) / 10:g}{name}"
