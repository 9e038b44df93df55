"""What `doctor` found. Fields keep their names in its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FRAMEWORKS = ("torch", "jax", "tensorflow", "keras")
Outcome = Literal["ok", "wrong", "raised", "crashed", "hung", "skipped"]


@dataclass
class Check:
    """One operation in one precision, forward and backward."""

    op: str
    precision: str
    outcome: Outcome
    detail: str | None = None
    error: float | None = None  # the largest, as a share of the largest right value
    tolerance: float | None = None


@dataclass
class Problem:
    code: str
    cause: str
    fix: str
    device: str | None = None
    op: str | None = None


@dataclass
class Device:
    name: str
    model: str | None = None
    checks: list[Check] = field(default_factory=list)


@dataclass
class Installation:
    """One framework. A fault was seen to go wrong; a warning is advice."""

    name: str
    version: str | None = None
    backend: str | None = None  # of Keras
    seconds: float = 0.0
    devices: list[Device] = field(default_factory=list)
    faults: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.faults:
            return "fault"
        return "ok" if any(check.outcome == "ok" for each in self.devices for check in each.checks) else "untested"


def overall(installations: list[Installation]) -> str:
    statuses = {each.status for each in installations}
    return next((status for status in ("fault", "ok") if status in statuses), "untested")
