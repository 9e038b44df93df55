"""Between a diagnosis and the run's policy, whatever the framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from firstfault._native import Divergence, History
from firstfault.findings import Finding
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.session import Session


class _Judge(Protocol):
    session: Session
    resting: bool


def may_follow_divergence(fault: Finding) -> bool:
    return fault.phase not in ("input", "state") and fault.code != "FF1209"


def first_divergence(histories: Iterable[History]) -> Divergence | None:
    climbs = filter(None, (each.diverged([]) for each in histories if each.steps))
    return min(climbs, key=lambda each: each.onset, default=None)


def as_divergence(found: Divergence, fault: Finding, place: Place) -> Finding:
    """The finding to give in place of this fault, as the run was already blowing up. `place` is the update's."""
    ending = f"it ended at step {fault.step}" + (f", at {Place([fault.location])}" if fault.location else "")
    finding = Finding(found.code, "divergence", found.cause, found.fix, "observed", found.onset, "optimizer")
    finding.location, finding.stack, finding.notes = place.location, place.stack, [f"{ending}: {fault.cause}"]
    return finding


def find_round_and_client(finding: Finding) -> None:
    from firstfault.handwritten.rounds import identify

    with contextlib.suppress(Exception):  # what is known so far must be told in any case
        identify(finding)


def sentence(judge: _Judge, framework: str, finding: Finding, droppable: bool = False, **how: bool) -> bool:
    """True if what caused it is to be dropped. Raises if the run is to stop."""
    session = judge.session
    session.record(framework)
    if session.may_skip and droppable:
        session.skipped(finding)
        return True
    judge.resting = True
    session.fault(finding, **how)
    return False
