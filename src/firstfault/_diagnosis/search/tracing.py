"""Reads the parts of a finding that every framework shares off the engine's graph of a replayed step."""

from __future__ import annotations

from collections.abc import Callable

from firstfault import _native
from firstfault._base.findings import Finding

_LONGEST_PATH = 7


def masked_at(graph: _native.Graph, value: int, place_of: Callable[[int], object]) -> str | None:
    """None unless the value is a mask, and empty if no operation made it one. `place_of` takes an operation's id."""
    known = graph.value(value) if value >= 0 else None
    if known is None or not known.mask:
        return None
    return str(place_of(known.masked_by)) if known.masked_by >= 0 else ""


def set_path(finding: Finding, steps: list[str], ending: str) -> None:
    if len(steps) >= _LONGEST_PATH:
        steps = [*steps[: _LONGEST_PATH - 3], "...", *steps[-2:]]
    finding.path = [*steps, ending]


class ArrivalNote(str):
    """Says where a bad value arrived. It is dropped once the value is traced back to an environment."""


def note_inner_frame(finding: Finding) -> None:
    if finding.stack and (inner := finding.stack[0]) != finding.location:
        finding.notes.append(ArrivalNote(f"the operation is in {inner.function}, at {inner.file}:{inner.line}"))
