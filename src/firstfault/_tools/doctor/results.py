"""Defines what `doctor` finds. Fields keep their names in its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from firstfault._base.catalogue import Message

FRAMEWORKS = ("torch", "jax", "tensorflow", "keras")
Outcome = Literal["ok", "wrong", "raised", "crashed", "hung", "skipped"]


@dataclass
class Check:
    """Holds the outcome of one operation in one precision, forward and backward."""

    op: str
    precision: str
    outcome: Outcome
    detail: str | None = None
    error: float | None = None  # the largest, as a share of the largest right value
    tolerance: float | None = None


@dataclass
class Problem:
    """Describes one fault or warning."""

    code: str
    cause: str
    fix: str
    device: str | None = None
    op: str | None = None

    @staticmethod
    def of(message: Message, device: str | None = None, op: str | None = None) -> Problem:
        """Make a problem whose code, cause and fix come from the catalogue."""
        return Problem(message.code, message.cause, message.fix, device, op)


@dataclass
class Device:
    """Holds the checks of one device."""

    name: str
    model: str | None = None
    checks: list[Check] = field(default_factory=list)


@dataclass
class Installation:
    """Holds the results of one framework. A fault was seen to go wrong, and a warning is advice."""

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
        """Return "fault", "ok", or "untested" if no check passed."""
        if self.faults:
            return "fault"
        return "ok" if any(check.outcome == "ok" for device in self.devices for check in device.checks) else "untested"


def overall(installations: list[Installation]) -> str:
    """Return "fault" if any framework has one, else "ok" if any passed, else "untested"."""
    statuses = {found.status for found in installations}
    return next((status for status in ("fault", "ok") if status in statuses), "untested")
