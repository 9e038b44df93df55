"""Builds the server's findings about a round that went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Kind
from firstfault._base.source import Place, is_users
from firstfault._numeric.aggregation.outcome import Reason, fault_kind
from firstfault._report.share.vocabulary import exception_in
from firstfault._store.rounds import Round, Turn

_MOST_NAMED = 8


def absent(round: Round, turns: Sequence[Turn]) -> Finding:
    """Blame the first of the clients whose work is missing for the same reason, and list the others."""
    turn = turns[0]
    if turn.status == "late":
        timing = {"seconds": turn.seconds if turn.ran is None else turn.ran, "limit": round.limit}
        key = "late_running" if turn.ran is not None else "late_queued" if round.simulated else "late"
        message = Message(f"federation.{key}", client=turn.client, setting=round.setting, **timing)
    else:
        message = Message(f"federation.{turn.status}", client=turn.client, reason=turn.reason)
    finding = _finding(message, "dropped", round, turn, phase=None)
    if turn.status == "raised":
        finding.exception_type = exception_in(turn.reason or "")
    if len(turns) > 1:
        finding.notes.append(f"the same happened to {_clients(turns[1:])}")
    if benign := round.having("lost"):
        finding.notes.append(f"through no fault of theirs, that cost the work of {_clients(benign)}")
    finding.notes.append(_attendance(round))
    return finding


def lost(round: Round, turns: Sequence[Turn]) -> Finding:
    """Explain the lost work of clients that did nothing wrong, in a round in which no other client died."""
    if turns[0].lost_with is None:
        reason = (turns[0].reason or "").removesuffix(".")
        message = Message("federation.lost", clients=_clients(turns), round=round.number, reason=reason)
        return _finding(message, "dropped", round, phase=None)
    earlier, turn = turns[0].lost_with
    finding = absent(earlier, [turn])
    finding.notes = [
        f"it died in that round's {'training' if earlier.stage == 'train' else 'evaluation'}",
        f"that cost the work of {_clients(turns)} in round {round.number}",
    ]
    return finding


def bad_update(round: Round, turns: Sequence[Turn], reason: Reason) -> Finding:
    """Blame the first of the clients that sent bad updates, whose `reason` this is, and list the others."""
    advice = Message(f"federation.fix_{reason.code}", is_used=True)
    message = Message("federation.bad_update", code=reason.code, client=turns[0].client, reason=reason, advice=advice)
    finding = _finding(message, fault_kind(reason), round, turns[0], tensor=reason.tensor)
    if len(turns) > 1:
        finding.notes.append(f"bad updates also came from {_clients(turns[1:])}")
    if 1 < len(turns) == round.answered:
        finding.notes.append("every update was bad, so look for a cause that they share, such as the learning rate")
    return finding


def left_out(round: Round, turn: Turn, reason: Reason) -> Finding:
    """Describe an update that the program's guard has left out."""
    facts = {"code": reason.code, "client": turn.client, "round": round.number, "reason": reason}
    message = Message("federation.left_out", advice=Message(f"federation.fix_{reason.code}"), **facts)
    return _finding(message, fault_kind(reason), round, turn, tensor=reason.tensor)


def withheld(round: Round, turn: Turn, reason: Reason) -> Finding:
    """Describe an update that its client did not send, because it held NaN or Inf."""
    message = Message("federation.withheld", client=turn.client, round=round.number, reason=reason)
    return _finding(message, fault_kind(reason), round, turn, tensor=reason.tensor)


def misordered(round: Round, turn: Turn, strategy: str) -> Finding:
    """Describe an update whose order of tensors the strategy would mix up."""
    return _finding(Message("federation.misordered", client=turn.client, strategy=strategy), "silent", round, turn)


def bad_result(round: Round, reason: Reason, strategy: str | None, *, all_read: bool) -> Finding:
    """Describe an invalid result that no update explains."""
    key = "federation.bad_result" if all_read else "federation.bad_result_unchecked"
    message = Message(key, strategy=strategy, reason=reason, is_state=reason.kind == "state")
    return _finding(message, fault_kind(reason), round, tensor=reason.tensor)


def bad_start(round: Round, reason: Reason) -> Finding:
    """Describe an initial model that is invalid."""
    message = Message("federation.bad_start", reason=reason, is_state=reason.kind == "state")
    return _finding(message, fault_kind(reason), round, phase="state", tensor=reason.tensor)


def weightless(round: Round) -> Finding:
    """Describe a round in which every weight is 0."""
    return _finding(Message("federation.weightless", round=round.number), "nan", round)


def nothing(round: Round, strategy: str | None) -> Finding:
    """Describe a round that gave no result."""
    message = Message("federation.nothing", strategy=strategy, round=round.number)
    return _finding(message, "silent", round, notes=[_attendance(round)])


def untrained(round: Round, *, empty: bool, echoed: bool) -> Finding:
    """Describe a training in which no round changed the model."""
    key = "federation.echoed" if echoed else "federation.untrained"
    return _finding(Message(key, empty=empty, round=round.number), "silent", round)


def _finding(message: Message, kind: Kind, round: Round, turn: Turn | None = None, **fields: Any) -> Finding:
    place = Place.here()
    stack = [frame for frame in place.stack if is_users(frame.file)]
    fields = {"phase": "aggregate", "location": next(iter(stack), None), "stack": stack, **fields}
    if turn is not None:
        fields |= {"client": turn.client, "node": turn.node}
    return Finding.of(message, kind, "observed", round=round.number, context=place.context, **fields)


def _attendance(round: Round) -> str:
    if not round.answered:
        return f"none of the {len(round.turns):,} clients answered, so round {round.number} had nothing to aggregate"
    return f"{round.answered:,} of the {len(round.turns):,} clients answered in round {round.number}"


def _clients(turns: Sequence[Turn]) -> str:
    names = sorted((turn.client for turn in turns), key=lambda name: (len(name), name))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"client{'s' if len(names) > 1 else ''} {', '.join(names[:_MOST_NAMED])}{more}"
