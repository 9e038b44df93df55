"""What a capsule runs, as the verdict on an edit sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place


@dataclass
class Outcome:
    finding: Finding | None = None
    error: Exception | None = None
    unclear: bool = False  # the symptom came, but no bad value explains it


class Scene(Protocol):
    def places(self) -> list[Place]:
        """Those whose code is not run again."""

    def after_edit(self) -> None:
        """From now on it is to look for other symptoms too."""

    def play(self) -> Outcome: ...

    def debug(self, finding: Finding) -> None:
        """Stop at the fault that the last play gave."""


def encode_place(place: Place) -> dict[str, Any]:
    return {"stack": [dict(vars(frame)) for frame in place.stack], "context": place.context}


def decode_place(data: dict[str, Any]) -> Place:
    return Place([Frame(**frame) for frame in data["stack"]], data["context"])
