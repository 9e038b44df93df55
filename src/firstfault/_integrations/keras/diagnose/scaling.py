"""Explains a call of `fit` in which the loss scaler skipped every step."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.diagnose import investigation
from firstfault._integrations.keras.step_window import BadStep, Taken

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training


def explain_skips(training: Training, last: Taken, count: int, step: int, tiny_scale: float) -> Finding:
    """Return the FF0605 finding. It is `reproduced` only if the last step also fails at a tiny scale."""
    backend = training.backend
    now, lowered = backend.snapshot(), backend.snapshot()
    scales = [id(each.dynamic_scale) for each in backend.variables.scalers]
    for key in scales:
        lowered.values[key] = np.minimum(now.values[key], np.array(tiny_scale, now.values[key].dtype))
    symptom = Symptom(next(iter(state.losses_in(last.logs)), ""), "gradient", _native.Stats(1, nan=1))
    try:
        inner = investigation.explain(training, BadStep(lowered, backend.split(last.given)[-1], symptom), step)
    finally:
        backend.restore(now)
    behind = _native.Explanation(inner.code, inner.cause, inner.fix) if inner.confidence == "reproduced" else None
    whole = _native.explain_skipping(count, min(float(now.values[key]) for key in scales), behind)
    cause = whole.cause.replace("GradScaler", "LossScaleOptimizer")
    if behind is not None:
        return dataclasses.replace(inner, code=whole.code, cause=cause, fix=whole.fix, kind="silent")
    fix = "Train for longer, or pass a smaller initial_scale." if float(now.values[scales[0]]) > 1 else whole.fix
    return finding_of(_native.Explanation(whole.code, cause, fix), "silent", "observed", training.place, step=step)
