"""Writes the capsule of a fault, once it has seen that what it is about to store gives that fault."""

from __future__ import annotations

import math
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.capsule import save
from firstfault._diagnosis.capsule.collector import noting_calls
from firstfault._diagnosis.capsule.keep import Refused
from firstfault._integrations.torch.capsule.arrays import Layout
from firstfault._integrations.torch.capsule.objects import Packer
from firstfault._integrations.torch.capsule.steps import Clip, Scene, Step, Update
from firstfault._integrations.torch.capsule.survey import Survey
from firstfault._integrations.torch.capsule.trim import trimmed
from firstfault._integrations.torch.names import Names

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.judge import Verdict
    from firstfault._runtime.session import Session


def write(folder: Path, session: Session, verdict: Verdict, diverged: bool) -> None:
    names = Names()
    library: set[types.CodeType] = set()
    scene, expected, ran = _rehearsed(verdict, names, library)
    packer = _packing()(scene.earlier(), scene.gradients())
    survey = Survey(packer, session.started, ran, library)
    named = [
        (each, name)
        for each in scene.members()
        if (name := (names.module(each) or "") if isinstance(each, Module) else names.tensor(each)) is not None
    ]
    packed = packer.pack({"scene": scene.encode(survey.selection), "names": named})
    survey.collect()
    labels = {
        entry["parts"][-1]: name
        for entry, original in zip(packer.shared, packer.originals, strict=True)
        if isinstance(original, Tensor) and (name := names.tensor(original))
    }
    manifest = {"framework": "torch", "torch": str(torch.__version__), "scene": scene.sort}
    manifest |= save.facts(session, verdict.finding, expected, diverged)
    save.write(folder, session.capsule_limit, manifest, packed, survey, Layout(packer.dense), labels)


def _packing() -> type[Packer]:
    if save.keras_backend() != "torch":
        return Packer
    from firstfault._integrations.keras.capsule import in_torch

    return in_torch.Packer


def _rehearsed(
    verdict: Verdict, names: Names, library: set[types.CodeType]
) -> tuple[Scene, Finding, dict[types.CodeType, dict[str, Any]]]:
    for scene in _scenes(verdict):
        ran: dict[types.CodeType, dict[str, Any]] = {}
        with noting_calls(ran, library):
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
