"""Chooses the experiments for an uncaught exception that has ended `fit`, by where it was raised."""

from __future__ import annotations

import functools

from firstfault._base import debug
from firstfault._diagnosis.policy.handler import Incident
from firstfault._integrations.keras.capsule.keep import keep_capsule
from firstfault._integrations.keras.diagnose import exceptions, load_errors, validation
from firstfault._integrations.keras.diagnose.checkpoint import save_last_good
from firstfault._integrations.keras.training import Training


def incident_of(training: Training, error: BaseException) -> Incident | None:
    """Return the fault if the batch causes the exception. The model is left as it is."""
    backend, bad, now = training.backend, None, None
    raised = training.raised if training.raised is not None and training.raised.error == id(error) else None
    with debug.tolerate():  # JAX may have donated it
        if training.is_validating:
            backend.read_from_model()
        now = backend.snapshot()
    good = raised.before or now if raised else now
    try:
        if raised is not None and good is not None:
            raised.before = good
            finding, bad = exceptions.explain(training, raised, error) or (None, None)
        elif (finding := load_errors.explain(training, error)) is None and training.is_validating:
            finding = validation.explain(training, error)
    finally:
        if (last := now or good) is not None:
            backend.restore(last)
    if finding is None:
        return None
    if training.is_validating:
        finding.notes.append("it is in the validation data")
    elif training.epoch is not None:
        finding.notes.append(f"it is in batch {training.batches} of fit's epoch {training.epoch}, counting from 0")
    incident = Incident(finding, fatal=True, place=training.place)
    if bad is not None:
        good, incident.save_capsule = bad.before, functools.partial(keep_capsule, training, bad, finding)
    if good is not None and training.model.built:
        incident.save_weights = functools.partial(save_last_good, training.session, backend, good)
    return incident
