"""Invalid values that a program is loading into a model, and where they came from if NumPy made them."""

from __future__ import annotations

import dataclasses
from typing import Any

from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._native import Stats, check_state
from firstfault._runtime import integration


def seen_here(name: str, stats: Stats, step: int, *, trainable: bool, framework: str | None = None) -> Finding:
    """Return the finding for an invalid tensor that the program is loading at this moment."""
    message = check_state(name, stats)
    assert message is not None
    kind = kind_of(stats) if trainable and stats.bad else "silent"
    fields = {"phase": "state", "tensor": name, "step": step, "label": "the state that this line loads is invalid"}
    return finding_of(message.worded_for(framework), kind, "observed", Place.here(), **fields)


def with_origin(seen: Finding, values: list[Any], stats: Stats) -> Finding | None:
    from firstfault._diagnosis.handwritten.writers import writer_of

    if stats.bad:
        finding = integration.origin_of_given(values, seen.stack)
    elif (place := writer_of(stats, Place(seen.stack, seen.context))) is None:
        return None
    else:
        where: dict[str, Any] = {"location": place.location, "stack": place.stack, "context": place.context}
        finding = dataclasses.replace(seen, confidence="inferred", notes=[], **where)
        finding.label = "this is the last arithmetic on it, and its result is negative"
    if finding is None:
        return None
    finding.tensor, finding.weights_intact = seen.tensor, seen.weights_intact
    finding.step, finding.phase = seen.step if finding.step is None else finding.step, "state"
    finding.path = [*finding.path, *filter(None, [seen.tensor])]
    if finding.location != seen.location:
        finding.notes.append(f"it reaches the model at {Place(seen.stack)}")
    return finding


def phased(finding: Finding) -> Finding:
    from firstfault._diagnosis.handwritten import rounds

    if finding.code != "FF0603":
        rounds.set_phase(finding)
    return finding
