"""Builds the server's findings about a round that went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Kind
from firstfault._base.source import Place, is_users
from firstfault._diagnosis.federation.screening import Update
from firstfault._numeric.aggregation.outcome import Reason, fault_kind
from firstfault._report.share.vocabulary import exception_in
from firstfault._store.rounds import Round, Turn

_MOST_NAMED = 8


def finding(
    key: str, round: Round, turn: Turn | None = None, reason: Reason | None = None, kind: Kind = "silent", **facts: Any
) -> Finding:
    """Build the finding with this key in federation.toml, at the server's line. It blames the client of `turn`."""
    place = Place.here()
    stack = [frame for frame in place.stack if is_users(frame.file)]
    if reason is not None:
        advice = Message(f"federation.fix_{reason.code}", is_used=key == "bad_update")
        facts |= {"code": reason.code, "reason": reason, "advice": advice, "is_state": reason.kind == "state"}
    message = Message(f"federation.{key}", round=round.number, client=turn and turn.client, **facts)
    found = Finding.of(message, fault_kind(reason) if reason else kind, "observed", round=round.number, stack=stack)
    found.location, found.context = next(iter(stack), None), place.context
    found.phase = None if kind == "dropped" else "state" if key == "bad_start" else "aggregate"
    found.client, found.node = (turn.client, turn.node) if turn else (None, None)
    found.tensor = reason and reason.tensor
    return found


def absent(round: Round, turns: Sequence[Turn]) -> Finding:
    """Blame the first of the clients whose work is missing for the same reason, and list the others."""
    turn = turns[0]
    timing = {"seconds": turn.seconds, "ran": turn.ran, "simulated": round.simulated, "limit": round.limit}
    found = finding(turn.status, round, turn, None, "dropped", detail=turn.reason, setting=round.setting, **timing)
    if turn.status == "raised":
        found.exception_type = exception_in(turn.reason)
    if len(turns) > 1:
        found.notes.append(f"the same happened to {_clients(turns[1:])}")
    if benign := round.having("lost"):
        found.notes.append(f"through no fault of theirs, that cost the work of {_clients(benign)}")
    found.notes.append(_attendance(round))
    return found


def lost(round: Round, turns: Sequence[Turn]) -> Finding:
    """Explain the lost work of clients that did nothing wrong, in a round in which no other client died."""
    if turns[0].lost_with is None:
        detail = (turns[0].reason or "").removesuffix(".")
        return finding("lost", round, kind="dropped", clients=_clients(turns), detail=detail)
    earlier, turn = turns[0].lost_with
    found = absent(earlier, [turn])
    found.notes = [
        f"it died in that round's {'training' if earlier.stage == 'train' else 'evaluation'}",
        f"that cost the work of {_clients(turns)} in round {round.number}",
    ]
    return found


def bad_update(round: Round, bad: Sequence[Update]) -> Finding:
    """Blame the first of the clients that sent these updates, and list the others."""
    turns = [round.turns[update.node] for update in bad]
    found = finding("bad_update", round, turns[0], bad[0].reason)
    if len(turns) > 1:
        found.notes.append(f"bad updates also came from {_clients(turns[1:])}")
    if 1 < len(turns) == round.answered:
        found.notes.append("every update was bad, so look for a cause that they share, such as the learning rate")
    return found


def nothing(round: Round, strategy: str | None) -> Finding:
    """Describe a round that gave no result."""
    return replace(finding("nothing", round, strategy=strategy), notes=[_attendance(round)])


def _attendance(round: Round) -> str:
    if not round.answered:
        return f"none of the {len(round.turns):,} clients answered, so round {round.number} had nothing to aggregate"
    return f"{round.answered:,} of the {len(round.turns):,} clients answered in round {round.number}"


def _clients(turns: Sequence[Turn]) -> str:
    names = sorted((turn.client for turn in turns), key=lambda name: (len(name), name))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"client{'s' if len(names) > 1 else ''} {', '.join(names[:_MOST_NAMED])}{more}"
