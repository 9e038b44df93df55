"""Decides, when a program or a `watch` block ends, whether the damage that it was left to deal with is a fault."""

from __future__ import annotations

import dataclasses
import os
import shutil
from typing import TYPE_CHECKING

from firstfault._base.source import Place

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.damage import Damage
    from firstfault._runtime.session import Session


def at_exception(session: Session, error: BaseException) -> None:
    """Make the damage a fault if an exception that nothing caught has come out of the damaged model's training."""
    from firstfault._diagnosis.policy.program import loops_of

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
    from firstfault._diagnosis.policy.program import loops_of, share_a_loop
    from firstfault._diagnosis.policy.signs import is_under_search

    if session.has_fault or (damage := session.damage.left_at_end()) is None:
        return
    siblings = (share_a_loop(place.stack, damage.place.stack) for place in session.damage.sound_trainings())
    if damage.is_trial and any(damage.signs.is_search or is_sibling for is_sibling in siblings):
        return  # another trial of the same loop or search was sound
    here = Place.here()
    # A block may be one trial or one epoch of a program that goes on.
    if session.is_block and (is_under_search(here) or set(loops_of(here.stack)) & set(loops_of(damage.place.stack))):
        return
    finding = as_fault(session, damage, "" if damage.gave_up else "the program ended with no sound model")
    if session.is_block or session.policy == "warn":
        session.fault(finding, ending=True)
    else:
        session.left_unsound(finding, is_trial=damage.is_trial, seconds_ago=damage.seconds)


def as_fault(session: Session, damage: Damage, note: str) -> Finding:
    """Return the fault for damage that the program has not dealt with."""
    if damage.is_carried:  # it has come back in an average, which the first damage of its round had spoiled
        damage = next(iter(session.damage.of_round(damage.place)), damage)
    if session.damage.saved_for is not damage.finding:
        discard_capsule(session)
    why = "" if damage.gave_up else f"the run went on, because the program {damage.signs.reason}"
    return dataclasses.replace(damage.finding, notes=[*damage.finding.notes, *filter(None, [why, note])])


def discard_capsule(session: Session) -> None:
    """Delete this process's capsule. It has only one, and `replay` must get that of the fault in the report."""
    if session.damage.saved_for is not None:
        from firstfault._diagnosis.capsule import store

        shutil.rmtree(folder := store.folder_for(session.folder), ignore_errors=True)
        session.fact({"type": "unsaved", "path": os.path.abspath(folder)})
