"""Adds to a diagnosis what the run's history and the program's loops show, whatever the framework."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._native import Divergence, History


@dataclass
class Progress:
    """Holds what is known of one model's training so far."""

    history: History = field(default_factory=History)
    wasted: int = 0  # steps in a row that gave no usable weights
    training: int | None = None  # its number in the session's `DamageLog`

    def add_loss(self, step: int, loss: float, rate: float = math.nan) -> Divergence | None:
        """Add a step to the history. Return the divergence if this step is the one that reveals it."""
        return self.history.diverged([]) if self.history.add(step, loss, rate, math.nan, None, b"") else None


def may_follow_divergence(fault: Finding) -> bool:
    """Return whether a blown-up loss could have led to this fault."""
    return fault.phase not in ("input", "state") and fault.code != "FF1209"


def blow_up(found: Divergence, place: Place) -> Finding:
    """Return the finding for a run whose loss is blowing up. `place` is the update's."""
    finding = Finding.of(found.message, "divergence", "observed", step=found.onset, phase="optimizer")
    finding.location, finding.stack = place.location, place.stack
    return finding


def as_divergence(found: Divergence, fault: Finding, place: Place) -> Finding:
    """Return the finding to give in place of this fault, as the run was already blowing up."""
    ending = f"it ended at step {fault.step}" + (f", at {Place([fault.location])}" if fault.location else "")
    finding = blow_up(found, place)
    finding.notes = [f"{ending}: {fault.cause}"]
    return finding


def with_divergence(fault: Finding, histories: Iterable[History], place: Place) -> Finding:
    """Return the divergence that led to this fault, or else the fault itself."""
    climbs = (history.diverged([]) for history in histories if history.steps and may_follow_divergence(fault))
    found = min(filter(None, climbs), key=lambda climb: climb.onset, default=None)
    return fault if found is None else as_divergence(found, fault, place)


def find_round_and_client(finding: Finding) -> None:
    """Fill in the finding's round and client from the loops of a hand-written federation."""
    from firstfault._diagnosis.handwritten.rounds import identify

    with debug.tolerate():  # it reads the program's variables
        identify(finding)
