"""Defines what a replayer needs of a framework's stored step."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place


@dataclass
class Outcome:
    """The result of running a stored step."""

    finding: Finding | None = None
    error: Exception | None = None
    unclear: bool = False  # the symptom came, but no bad value explains it


class StoredStep(abc.ABC):
    """A step that a capsule holds, ready to run with the user's code as it is now."""

    place: Place

    def places(self) -> list[Place]:
        """Return the source locations of the calls that a replay does not re-execute."""
        return [self.place]

    def after_edit(self) -> None:  # noqa: B027
        """Look for other symptoms too from now on, as an edit may only have moved the fault."""

    @abc.abstractmethod
    def run(self) -> Outcome:
        """Run the step, and diagnose it if it fails."""

    @abc.abstractmethod
    def debug(self, finding: Finding) -> None:
        """Stop in pdb at the fault that the last run gave."""


def encode_place(place: Place) -> dict[str, Any]:
    """Return a place as plain data."""
    return {"stack": [dict(vars(frame)) for frame in place.stack], "context": place.context}


def decode_place(data: dict[str, Any]) -> Place:
    """Make a place from what `encode_place` returned."""
    return Place([Frame(**frame) for frame in data["stack"]], data["context"])
