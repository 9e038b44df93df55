"""Where the invalid values came from that a program is loading into a model, if NumPy made them."""

from __future__ import annotations

import dataclasses
from typing import Any

from firstfault._native import Stats
from firstfault.adapters import numpy
from firstfault.findings import Finding
from firstfault.source import Place


def with_origin(seen: Finding, values: list[Any], stats: Stats) -> Finding | None:
    from firstfault.adapters.numpy.writers import writer_of

    if stats.bad:
        finding = numpy.origin_in_model(values, seen.stack)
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
    from firstfault.handwritten import rounds

    if finding.code != "FF0603":
        rounds.set_phase(finding)
    return finding
