"""An optimizer's own clip. When the norm overflows, `global_clipnorm` gives NaN, and `clipnorm` a gradient of 0."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keras
import ml_dtypes

from firstfault import _native
from firstfault.adapters import explaining
from firstfault.adapters.keras import telling
from firstfault.adapters.keras.backends.base import Backend, Snapshot
from firstfault.adapters.keras.checks import Symptom
from firstfault.adapters.keras.progress import observe
from firstfault.adapters.keras.stretch import Culprit, Stretch, Taken
from firstfault.arrays import scan
from firstfault.findings import Finding
from firstfault.source import Place

# Gradients are not seen in a compiled step. One of 1e19 nearly always comes with a loss or an input beyond these.
_HUGE_LOSS, _HUGE_INPUT = 1e15, 1e9
_MOST_SUSPECTS = 3


class Gradient(NamedTuple):
    name: str
    norm: float
    dtype: Any


def suspects_in(backend: Backend, stretch: Stretch) -> list[Taken]:
    """The calls in which `clipnorm` may have wiped a gradient."""
    if not any(each.clipnorm and "_clip_gradients" not in vars(each) for each in backend.variables.optimizers):
        return []
    seen = zip(stretch.taken, observe(backend, stretch.start, stretch.taken), strict=True)
    return [taken for taken, each in seen if abs(each.loss) > _HUGE_LOSS or each.scale > _HUGE_INPUT][:_MOST_SUSPECTS]


def first_overflow(backend: Backend, stretch: Stretch, suspects: list[Taken]) -> Culprit | None:
    """It leaves the state as it was."""
    end, batches, earlier = backend.snapshot(), list(stretch.batches(backend)), list[Taken]()

    def search() -> Culprit | None:
        backend.restore(stretch.start)
        for position, (taken, batch) in enumerate(batches):
            backend.set_generators(taken.generators)
            if any(taken is each for each in suspects):
                if symptom := symptom_of(backend, before := backend.snapshot(), batch):
                    return Culprit(before, batch, symptom, earlier, [each for _, each in batches[position + 1 :]])
                backend.restore(before)
            earlier.append(Taken(backend.join(batch), backend.try_step(batch), taken.generators))
        return None

    try:
        return backend.retake(search)
    finally:
        backend.restore(end)


def symptom_of(backend: Backend, before: Snapshot, batch: Any) -> Symptom | None:
    found = overflowing(backend, before, batch)
    return Symptom(found[0].name, "clip", _native.Stats(1, inf=1)) if found else None


def overflowing(backend: Backend, before: Snapshot, batch: Any) -> list[Gradient]:
    return [each for each in _gradients(backend, before, batch) if each.norm > ml_dtypes.finfo(each.dtype).max ** 0.5]


def told(place: Place, backend: Backend, culprit: Culprit) -> Finding:
    is_silent = culprit.symptom.role == "clip"
    found = (overflowing if is_silent else _gradients)(backend, culprit.before, culprit.batch)
    return finding_of([(each.name, each.norm) for each in found], found[0].dtype.name, is_silent, place)


def finding_of(norms: list[tuple[str, float]], dtype: str, is_silent: bool, place: Place) -> Finding:
    explanation = _native.explain_clip(math.hypot(*(norm for _, norm in norms)), dtype, norms, True)
    kind, op = ("silent", "clip_by_norm") if is_silent else ("inf", "clip_by_global_norm")
    finding = explaining.finding_of(explanation, kind, "reproduced", place, phase="clip", op=op)
    effect = "set a gradient to 0" if is_silent else "made every gradient NaN"
    finding.cause = finding.cause.replace("set every gradient to 0", effect)
    finding.label = "the norm of the gradients is Inf"
    telling.advise(finding)
    return finding


def _gradients(backend: Backend, before: Snapshot, batch: Any) -> list[Gradient]:
    """As they come to the clip."""
    found: list[Gradient] = []

    def measuring(optimizer: Any) -> Any:
        def apply(gradients: Any, variables: Any) -> None:
            for gradient, variable in zip(gradients, variables, strict=True):
                values = backend.on_host(keras.ops.convert_to_tensor(gradient, sparse=False))
                name = getattr(variable, "path", None) or variable.name
                found.append(Gradient(name, scan(values, threads=1).norm, values.dtype))
            type(optimizer)._backend_apply_gradients(optimizer, gradients, variables)

        return apply

    backend.restore(before)
    try:
        for optimizer in backend.variables.optimizers:
            vars(optimizer)["_backend_apply_gradients"] = measuring(optimizer)
        backend.plain_step(batch)
    finally:
        for optimizer in backend.variables.optimizers:
            vars(optimizer).pop("_backend_apply_gradients", None)
    return found
