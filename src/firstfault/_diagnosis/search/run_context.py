"""Adds to a diagnosis what the run's history and the program's loops say, whatever the framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._native import Divergence, History


def may_follow_divergence(fault: Finding) -> bool:
    return fault.phase not in ("input", "state") and fault.code != "FF1209"


def first_divergence(histories: Iterable[History]) -> Divergence | None:
    climbs = filter(None, (each.diverged([]) for each in histories if each.steps))
    return min(climbs, key=lambda each: each.onset, default=None)


def blow_up(found: Divergence, place: Place) -> Finding:
    """Return the finding for a run whose loss is blowing up. `place` is the update's."""
    finding = Finding(found.code, "divergence", found.cause, found.fix, "observed", found.onset, "optimizer")
    finding.location, finding.stack = place.location, place.stack
    return finding


def as_divergence(found: Divergence, fault: Finding, place: Place) -> Finding:
    """Return the finding to give in place of this fault, as the run was already blowing up."""
    ending = f"it ended at step {fault.step}" + (f", at {Place([fault.location])}" if fault.location else "")
    finding = blow_up(found, place)
    finding.notes = [f"{ending}: {fault.cause}"]
    return finding


def find_round_and_client(finding: Finding) -> None:
    from firstfault._diagnosis.handwritten.rounds import identify

    with contextlib.suppress(Exception):  # what is known so far must be told in any case
        identify(finding)
