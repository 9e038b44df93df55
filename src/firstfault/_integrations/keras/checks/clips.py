"""Finds clips whose norm overflows. `global_clipnorm` then gives NaN, and `clipnorm` or a hand-written clip 0."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import keras
import ml_dtypes
import numpy as np

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search import explaining
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._diagnosis.search.zero_gradients import is_idle
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.checks.history import Progress, observe
from firstfault._integrations.keras.diagnose import naming
from firstfault._integrations.keras.step_window import BadStep, StepWindow, Taken
from firstfault._integrations.keras.variables import has_own_step
from firstfault._numeric.arrays import scan

# Gradients are not seen in a compiled step. One of 1e19 mostly comes with a loss or an input beyond these.
_HUGE_LOSS, _HUGE_INPUT = 1e15, 1e9
_MOST_SUSPECTS = 3


class Gradient(NamedTuple):
    name: str
    norm: float
    dtype: Any
    wiped_at: Place | None = None  # where the optimizer was given 0 in its place


def examine(backend: Backend, stretch: StepWindow, progress: Progress, step: int) -> BadStep | None:
    """Return the first step of the stretch in which a clip wiped a gradient. It leaves the state as it was."""
    if not any(map(_has_clipnorm, backend.variables.optimizers)) and not _may_clip_by_hand(backend):
        return None
    still, huge = _standing_still(backend, stretch), _with_huge_values(backend, stretch)
    if not progress.clip_replays.is_due(still | ({"huge"} if huge else set()), step):
        return None
    culprit = _first_overflow(backend, stretch, [*stretch.taken[: bool(still)], *huge])
    if culprit is None:
        progress.clip_replays.found_nothing(step)
    return culprit


def _has_clipnorm(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm) and "_clip_gradients" not in vars(optimizer)


def _may_clip_by_hand(backend: Backend) -> bool:
    return has_own_step(backend.model) and not backend.variables.scalers


def _standing_still(backend: Backend, stretch: StepWindow) -> set[object]:
    """Return the paths of the weights whose gradients may have been 0 in every step of the stretch."""
    start, steps = stretch.start, sum(backend.count(each.given) for each in stretch.taken)
    still: set[object] = set()
    for optimizer in backend.variables.optimizers:
        weights = getattr(optimizer, "_trainable_variables", ())
        if not state.updates_of(optimizer, backend, start, None):
            continue
        found = set()
        for weight, witness in zip(weights, backend.variables.witnesses(optimizer), strict=True):
            old, new = start.values.get(id(witness)), backend.read(witness)
            old = start.values[id(witness)] if old is None and id(witness) in start.values.makers else old
            decays = witness is not weight or optimizer.weight_decay
            if old is not None and is_idle(old, new, steps) and (decays or np.array_equal(old, new)):
                found.add(weight.path)
        # One dead layer is too little reason to run the program's own Python a second time in this process.
        is_free = not backend.runs_python or not backend.has_own_code() or backend.can_fork() if found else True
        is_whole = all(each.path in found or math.prod(each.shape) == 1 for each in weights)
        still |= found if is_free or is_whole else set()
    return still


def _with_huge_values(backend: Backend, stretch: StepWindow) -> list[Taken]:
    seen = zip(stretch.taken, observe(backend, stretch.start, stretch.taken), strict=True)
    return [taken for taken, each in seen if abs(each.loss) > _HUGE_LOSS or each.scale > _HUGE_INPUT][:_MOST_SUSPECTS]


def _first_overflow(backend: Backend, stretch: StepWindow, suspects: list[Taken]) -> BadStep | None:
    end, batches, earlier = backend.snapshot(), list(stretch.batches(backend)), list[Taken]()
    last = max(at for at, (taken, _) in enumerate(batches) if any(taken is each for each in suspects))

    def search() -> BadStep | None:
        backend.restore(stretch.start)
        for position, (taken, batch) in enumerate(batches[: last + 1]):
            backend.set_generators(taken.generators)
            if any(taken is each for each in suspects):
                if symptom := symptom_of(backend, before := backend.snapshot(), batch):
                    return BadStep(before, batch, symptom, earlier, [each for _, each in batches[position + 1 :]])
                backend.restore(before)
            if position < last:
                earlier.append(Taken(backend.join(batch), backend.try_step(batch), taken.generators))
        return None

    try:
        if backend.can_fork() and not isolation.run(lambda: iter([search() is not None]), fork=True).result:
            return None
        return backend.retake(search)
    except Exception:  # the step cannot be run on plain values, and nothing shows that it was anything but idle
        return None
    finally:
        backend.restore(end)


def symptom_of(backend: Backend, before: Snapshot, batch: Any) -> Symptom | None:
    found = overflowing(backend, before, batch)
    return Symptom(found[0].name, "clip", _native.Stats(1, inf=1)) if found else None


def overflowing(backend: Backend, before: Snapshot, batch: Any) -> list[Gradient]:
    return _gradients(backend, before, batch, only_wiped=True)


def told(place: Place, backend: Backend, culprit: BadStep) -> Finding:
    is_silent = culprit.symptom.role == "clip"
    found = (overflowing if is_silent else _gradients)(backend, culprit.before, culprit.batch)
    by_hand = found[0].wiped_at
    where = place if by_hand is None else by_hand.inside(place)
    finding = finding_of([(each.name, each.norm) for each in found], found[0].dtype.name, is_silent, where)
    if by_hand is not None:
        finding.op, finding.context = None, place.context
        finding.label = "the optimizer is given gradients of 0"
    return finding


def finding_of(norms: list[tuple[str, float]], dtype: str, is_silent: bool, place: Place) -> Finding:
    explanation = _native.explain_clip(math.hypot(*(norm for _, norm in norms)), dtype, norms, True)
    kind, op = ("silent", "clip_by_norm") if is_silent else ("inf", "clip_by_global_norm")
    finding = explaining.finding_of(explanation, kind, "reproduced", place, phase="clip", op=op)
    effect = "set a gradient to 0" if is_silent else "made every gradient NaN"
    finding.cause = finding.cause.replace("set every gradient to 0", effect)
    finding.label = "the norm of the gradients is Inf"
    naming.advise(finding)
    return finding


def _overflows(norm: float, dtype: Any) -> bool:
    return float(ml_dtypes.finfo(dtype).max) ** 0.5 < norm < math.inf


def _gradients(backend: Backend, before: Snapshot, batch: Any, *, only_wiped: bool = False) -> list[Gradient]:
    """Take the step, and return its gradients as they come to the clip."""
    found: list[Gradient] = []
    made: list[tuple[tuple[int, ...], float]] = []  # the shapes and norms that the backward pass gave

    def on_host(gradient: Any) -> Any:
        return backend.on_host(keras.ops.convert_to_tensor(gradient, sparse=False))

    def hear(gradients: list[Any]) -> None:
        made.extend((values.shape, scan(values, threads=1).norm) for values in map(on_host, gradients))

    def wiped_by_hand(name: str, values: Any) -> Gradient | None:
        norm = max((norm for shape, norm in made if shape == values.shape), default=0.0)
        is_wiped = norm > 0 and _overflows(math.hypot(*(norm for _, norm in made)), values.dtype) and not values.any()
        return Gradient(name, norm, values.dtype, Place.here()) if is_wiped else None

    def measuring(optimizer: Any) -> Any:
        def apply(gradients: Any, variables: Any) -> None:
            for gradient, variable in zip(gradients, variables, strict=True):
                values, name = on_host(gradient), getattr(variable, "path", None) or variable.name
                norm = scan(values, threads=1).norm
                if not only_wiped or (_has_clipnorm(optimizer) and _overflows(norm, values.dtype)):
                    found.append(Gradient(name, norm, values.dtype))
                elif _may_clip_by_hand(backend) and (wiped := wiped_by_hand(name, values)) is not None:
                    found.append(wiped)
            made.clear()
            type(optimizer)._backend_apply_gradients(optimizer, gradients, variables)

        return apply

    backend.restore(before)
    try:
        for optimizer in backend.variables.optimizers:
            vars(optimizer)["_backend_apply_gradients"] = measuring(optimizer)
        with backend.hearing_gradients(hear):
            backend.plain_step(batch)
    finally:
        for optimizer in backend.variables.optimizers:
            vars(optimizer).pop("_backend_apply_gradients", None)
    return found
