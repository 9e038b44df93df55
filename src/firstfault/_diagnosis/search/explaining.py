"""Turns the engine's answers into findings, for every framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from firstfault._base.catalogue import Message
from firstfault._base.findings import Confidence, Finding
from firstfault._base.source import Place
from firstfault._native import Graph, isolate_origin

Key = TypeVar("Key")
_LONGEST_PATH = 7


def finding_of(message: Message, kind: Any, confidence: Confidence, place: Place, **fields: Any) -> Finding:
    """Make a finding at this place."""
    fields |= {"location": place.location, "stack": place.stack, "context": place.context}
    return Finding.of(message, kind, confidence, **fields)


def make_silent(finding: Finding, damage: Message, tensor: str) -> Finding:
    """Put the damage to a state tensor first and its origin second, for a step whose loss and weights are finite."""
    finding.notes.append(f"it began here: {finding.cause}")
    finding.kind, finding.tensor = "silent", tensor
    return finding.reword(damage)


def benign(first: Key, origin_without: Callable[[list[Key]], Key | None]) -> tuple[list[Key], bool]:
    """Return the bad values that are not to blame, and whether the step is healthy without them and the origin.

    `origin_without` replays the step with the given ones finite.
    """
    origins = [first]

    def trial(sanitized: list[int]) -> int | None:
        origin = origin_without([origins[number] for number in sanitized])
        if origin is not None and origin not in origins:
            origins.append(origin)
        return None if origin is None else origins.index(origin)

    isolated = isolate_origin(0, trial)
    return [origins[number] for number in isolated.benign], isolated.confirmed


def masked_at(graph: Graph, value: int, place_of: Callable[[int], object]) -> str | None:
    """Return where a mask was made, or "" if no operation made it. Return None if the value is not a mask."""
    known = graph.value(value) if value >= 0 else None
    if known is None or not known.mask:
        return None
    return str(place_of(known.masked_by)) if known.masked_by >= 0 else ""


def set_path(finding: Finding, steps: list[str], ending: str) -> None:
    """Set the finding's path, and leave out the middle of a long one."""
    if len(steps) >= _LONGEST_PATH:
        steps = [*steps[: _LONGEST_PATH - 3], "...", *steps[-2:]]
    finding.path = [*steps, ending]


def is_from_dataset(finding: Finding) -> bool:
    """Return whether the finding's sample is a dataset's or a stream's, and not a row that the program cut itself."""
    return finding.sample is not None and (finding.blamed is None or finding.blamed.origin != "rows")


class ArrivalNote(str):
    """Says where a bad value arrived. It is dropped once the value is traced back to an environment."""


def note_inner_frame(finding: Finding) -> None:
    """Add a note if the operation is inside a library, below the line that the finding shows."""
    if finding.stack and (inner := finding.stack[0]) != finding.location:
        finding.notes.append(ArrivalNote(f"the operation is in {inner.function}, at {inner.file}:{inner.line}"))
