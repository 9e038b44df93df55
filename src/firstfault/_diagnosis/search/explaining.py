"""Turns the engine's answers into findings, for every framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from firstfault._base.catalogue import Message
from firstfault._base.findings import Confidence, Finding
from firstfault._base.source import Place
from firstfault._native import isolate_origin

Key = TypeVar("Key")


def finding_of(message: Message, kind: Any, confidence: Confidence, place: Place, **fields: Any) -> Finding:
    """Make a finding at this place."""
    fields |= {"location": place.location, "stack": place.stack, "context": place.context}
    return Finding.of(message, kind, confidence, **fields)


def make_silent(finding: Finding, damage: Message, tensor: str) -> Finding:
    """Put the damage to a state tensor first and its origin second, for a step whose loss and weights are finite."""
    finding.notes.append(f"it began here: {finding.cause}")
    finding.kind, finding.tensor = "silent", tensor
    return finding.reword(damage)


def benign(first: Key, origin_without: Callable[[list[Key]], Key | None]) -> list[Key]:
    """The bad values that are not to blame. `origin_without` runs the step again with those that it is given finite."""
    origins = [first]

    def trial(sanitized: list[int]) -> int | None:
        origin = origin_without([origins[number] for number in sanitized])
        if origin is not None and origin not in origins:
            origins.append(origin)
        return None if origin is None else origins.index(origin)

    return [origins[number] for number in isolate_origin(0, trial).benign]
