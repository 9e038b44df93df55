"""Finds clips whose norm overflows. `global_clipnorm` then gives NaN, and `clipnorm` or a hand-written clip 0."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import keras
import ml_dtypes
import numpy as np

from firstfault import _native
from firstfault._base import debug, isolation
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search import explaining
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._diagnosis.search.zero_gradients import is_idle
from firstfault._integrations.keras.backends.base import Backend, Snapshot
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.checks.history import ModelProgress, observe
from firstfault._integrations.keras.step_window import BadStep, StepCall, StepWindow
from firstfault._integrations.keras.variables import has_own_step
from firstfault._numeric.arrays import scan

# Gradients are not seen in a compiled step. One of 1e19 mostly comes with a loss or an input beyond these.
_HUGE_LOSS, _HUGE_INPUT = 1e15, 1e9
_MOST_SUSPECTS = 3


class Gradient(NamedTuple):
    """Describes one gradient as it came to the clip."""

    name: str
    norm: float
    dtype: Any
    wiped_at: Place | None = None  # where the optimizer was given 0 in its place


def examine(backend: Backend, window: StepWindow, progress: ModelProgress, step: int) -> BadStep | None:
    """Return the first step of the window in which a clip wiped a gradient. This leaves the state as it was."""
    if not any(map(_has_clipnorm, backend.variables.optimizers)) and not _may_clip_by_hand(backend):
        return None
    still, observed = _standing_still(backend, window), observe(backend, window.start, window.calls)
    is_huge = (
        abs(loss) > _HUGE_LOSS or scale > _HUGE_INPUT
        for loss, scale in zip(observed.losses, observed.scales, strict=True)
    )
    huge = list(itertools.compress(window.calls, is_huge))[:_MOST_SUSPECTS]
    if not progress.clip_replays.is_due(still | ({"huge"} if huge else set()), step):
        return None
    if (bad := _first_overflow(backend, window, [*window.calls[: bool(still)], *huge])) is None:
        progress.clip_replays.found_nothing(step)
    return bad


def symptom_of(backend: Backend, before: Snapshot, batch: Any) -> Symptom | None:
    """Take the step, and return a symptom if a clip wiped one of its gradients."""
    found = _gradients(backend, before, batch, only_wiped=True)
    return Symptom(found[0].name, "clip", _native.Stats(1, inf=1)) if found else None


def explain(place: Place, backend: Backend, bad: BadStep) -> Finding:
    """Take the step again to measure its gradients, and return the finding of its clip."""
    is_silent = bad.symptom.role == "clip"
    found = _gradients(backend, bad.before, bad.batch, only_wiped=is_silent)
    by_hand, norms = found[0].wiped_at, [(gradient.name, gradient.norm) for gradient in found]
    finding = finding_of(norms, found[0].dtype.name, is_silent, place if by_hand is None else by_hand.inside(place))
    if by_hand is not None:
        finding.op, finding.context, finding.label = None, place.context, "the optimizer is given gradients of 0"
    return finding


def finding_of(norms: list[tuple[str, float]], dtype: str, is_silent: bool, place: Place) -> Finding:
    """Return the finding of a clip that overflows on gradients with these names and norms."""
    message = _native.explain_clip(math.hypot(*(norm for _, norm in norms)), dtype, norms, True).worded_for("keras")
    effect = Message("keras.wiped_gradient") if is_silent else Message("keras.nan_gradients")
    kind, op = ("silent", "clip_by_norm") if is_silent else ("inf", "clip_by_global_norm")
    finding = explaining.finding_of(message.with_parameters(effect=effect), kind, "reproduced", place, op=op)
    finding.phase, finding.label = "clip", "the norm of the gradients is Inf"
    return finding


def _has_clipnorm(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm) and "_clip_gradients" not in vars(optimizer)


def _may_clip_by_hand(backend: Backend) -> bool:
    return has_own_step(backend.model) and not backend.variables.scalers


def _overflows(norm: float, dtype: Any) -> bool:
    return float(ml_dtypes.finfo(dtype).max) ** 0.5 < norm < math.inf


def _standing_still(backend: Backend, window: StepWindow) -> set[object]:
    """Return the paths of the weights whose gradients may have been 0 in every step of the window."""
    start, steps = window.start, sum(backend.count(call.given) for call in window.calls)
    still: set[object] = set()
    for optimizer in backend.variables.optimizers:
        if not state.updates_of(optimizer, backend, start, None):
            continue
        weights, found = getattr(optimizer, "_trainable_variables", ()), set()
        for weight, slot in zip(weights, backend.variables.first_slots(optimizer), strict=True):
            if _is_idle(backend, start, slot, steps, decays=slot is not weight or bool(optimizer.weight_decay)):
                found.add(weight.path)
        # One dead layer is too little reason to run the program's own Python a second time in this process.
        is_free = not backend.runs_python or not backend.has_own_code() or backend.can_fork() if found else True
        is_whole = all(weight.path in found or math.prod(weight.shape) == 1 for weight in weights)
        still |= found if is_free or is_whole else set()
    return still


def _is_idle(backend: Backend, start: Snapshot, slot: Any, steps: int, *, decays: bool) -> bool:
    table = None if decays else start.values.tables.get(id(slot))
    if table is not None and (is_unchanged := table.is_unchanged()) is not None:
        return is_unchanged
    if not start.values.has(id(slot)):
        return False
    old, new = start.values[id(slot)], backend.read(slot)
    return is_idle(old, new, steps) and (decays or np.array_equal(old, new))


def _first_overflow(backend: Backend, window: StepWindow, suspects: list[StepCall]) -> BadStep | None:
    end, batches, earlier = backend.snapshot(), list(window.batches(backend)), list[StepCall]()
    last = max(at for at, (call, _) in enumerate(batches) if call in suspects)

    def search() -> BadStep | None:
        backend.restore(window.start)
        for position, (call, batch) in enumerate(batches[: last + 1]):
            backend.set_generators(call.generators)
            if call in suspects:
                if symptom := symptom_of(backend, before := backend.snapshot(), batch):
                    return BadStep(before, batch, symptom, earlier, [batch for _, batch in batches[position + 1 :]])
                backend.restore(before)
            if position < last:
                earlier.append(StepCall(backend.join(batch), backend.try_step(batch), call.generators))
        return None

    try:
        with debug.tolerate():  # a step that cannot run on plain values counts as idle
            if not backend.can_fork() or isolation.run(lambda: iter([search() is not None]), fork=True).result:
                return backend.retake(search)
        return None
    finally:
        backend.restore(end)


def _gradients(backend: Backend, before: Snapshot, batch: Any, *, only_wiped: bool) -> list[Gradient]:
    """Take the step, and return its gradients as they come to the clip."""
    found: list[Gradient] = []
    made: list[tuple[tuple[int, ...], float]] = []  # the shapes and norms that the backward pass gave

    def on_host(gradient: Any) -> Any:
        return backend.on_host(keras.ops.convert_to_tensor(gradient, sparse=False))

    def note_made(gradients: list[Any]) -> None:
        made.extend((values.shape, scan(values, threads=1).norm) for values in map(on_host, gradients))

    def wiped_by_hand(name: str, values: Any) -> Gradient | None:
        norm = max((norm for shape, norm in made if shape == values.shape), default=0.0)
        is_wiped = norm > 0 and _overflows(math.hypot(*(norm for _, norm in made)), values.dtype) and not values.any()
        return Gradient(name, norm, values.dtype, Place.here()) if is_wiped else None

    def apply(optimizer: Any, gradients: Any, variables: Any) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            values, name = on_host(gradient), getattr(variable, "path", None) or variable.name
            norm = scan(values, threads=1).norm
            if not only_wiped or (_has_clipnorm(optimizer) and _overflows(norm, values.dtype)):
                found.append(Gradient(name, norm, values.dtype))
            elif _may_clip_by_hand(backend) and (wiped := wiped_by_hand(name, values)) is not None:
                found.append(wiped)
        made.clear()
        type(optimizer)._backend_apply_gradients(optimizer, gradients, variables)

    backend.restore(before)
    try:
        for optimizer in backend.variables.optimizers:  # on the object, so that other threads' optimizers are untouched
            vars(optimizer)["_backend_apply_gradients"] = functools.partial(apply, optimizer)
        with backend.observing_gradients(note_made):
            backend.plain_step(batch)
    finally:
        for optimizer in backend.variables.optimizers:
            vars(optimizer).pop("_backend_apply_gradients", None)
    return found
