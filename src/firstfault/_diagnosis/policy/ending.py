"""Judges, when a program or a `watch` block ends, the damage that it was left to deal with."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from firstfault._base.source import Place
from firstfault._diagnosis.policy.handler import as_fault
from firstfault._diagnosis.policy.program import loops_of
from firstfault._diagnosis.policy.signs import is_under_search

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


def at_exception(session: Session, error: BaseException) -> None:
    """Make the damage a fault if an exception that nothing caught has come out of the damaged model's training."""
    log = session.damage
    if not log.open or not (log.is_muted or log.open[-1].gave_up) or (damage := log.open[-1]).is_repaired():
        return
    # A traceback that has reached a `watch` block lacks the frames around that block.
    stack = [*Place.of_traceback(error.__traceback__).stack, *Place.here().stack]
    loops = loops_of(damage.place.stack)
    if loops[0] in loops_of(stack) if loops else damage.place.location in stack:
        note = f"it made the program raise {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        session.fault(dataclasses.replace(as_fault(session, damage, note), ended_by_program=True), fatal=True)


def at_end(session: Session) -> None:
    """Record a fault if the program has no sound model."""
    if session.has_fault or (damage := session.damage.left_at_end()) is None:
        return
    here = Place.here()
    # A block may be one trial or one epoch of a program that goes on.
    if session.is_block and (is_under_search(here) or set(loops_of(here.stack)) & set(loops_of(damage.place.stack))):
        return
    finding = as_fault(session, damage, "" if damage.gave_up else "the program ended with no sound model")
    if session.is_block or session.policy == "warn":
        session.fault(finding, ending=True)
    else:
        session.left_unsound(finding, is_trial=damage.is_trial, seconds_ago=damage.seconds)
