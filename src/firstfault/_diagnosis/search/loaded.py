"""Explains invalid values that a program is loading into a model, and finds where NumPy made them."""

from __future__ import annotations

import dataclasses
from typing import Any

from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._native import Stats, check_state
from firstfault._runtime import integration


def explain(
    name: str, stats: Stats, step: int, given: list[Any], *, trainable: bool, framework: str | None = None
) -> Finding:
    """Return the finding for an invalid tensor that is being loaded, at the origin of the arrays `given` if known."""
    from firstfault._diagnosis.handwritten import rounds

    message = check_state(name, stats)
    assert message is not None
    kind = kind_of(stats) if trainable and stats.bad else "silent"
    fields = {"phase": "state", "tensor": name, "step": step, "label": "the state that this line loads is invalid"}
    seen = finding_of(message.worded_for(framework), kind, "observed", Place.here(), **fields)
    finding = (_at_origin(seen, given, stats) if given else None) or seen
    if finding.code != "FF0603":
        rounds.set_phase(finding)
    return finding


def _at_origin(seen: Finding, values: list[Any], stats: Stats) -> Finding | None:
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
    finding.tensor = seen.tensor
    finding.step, finding.phase = seen.step if finding.step is None else finding.step, "state"
    finding.path = [*finding.path, *filter(None, [seen.tensor])]
    if finding.location != seen.location:
        finding.notes.append(f"it reaches the model at {Place(seen.stack)}")
    return finding
