"""What the server has to say of a round that went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from firstfault._base.findings import Finding, Kind
from firstfault._base.source import Place, is_users

if TYPE_CHECKING:
    from firstfault._numeric.aggregation.outcome import Reason
    from firstfault._store.rounds import Round, Turn

_MOST_NAMED = 8
_GO_ON = " To train on without such updates, use firstfault.guards.flower.guard(strategy) or --on-fault skip."
_FIXES = {
    "FF1101": f"Find what makes that value in the client's code or data.{_GO_ON}",
    "FF1102": "Have every client build the same model as the server, and send its tensors under the same names.",
    "FF1103": "Have the client report how many examples it trained on: a finite number of 0 or more.",
}
_KINDS: dict[str, Kind] = {"nan": "nan", "inf": "inf"}


def absent(round: Round, turns: Sequence[Turn]) -> Finding:
    """For clients whose work is missing for the same reason. The first is the one that is named."""
    turn = turns[0]
    said = f": {turn.reason}" if turn.reason else "."
    if turn.status == "late":
        code, cause = "FF1106", _late(round, turn)
        fix = f"Raise the limit, which is {round.setting}, or give each client less work in a round."
    elif turn.status == "raised":
        code, cause = "FF1107", f"Client {turn.client} failed instead of answering{said}"
        fix = "Fix the error in that client."
    elif turn.status == "stopped":
        code, cause = "FF1107", f"Client {turn.client} was stopped by its own firstfault, at fault {turn.reason}."
        fix = "Read that client's report. `firstfault report` joins it to this one, given both folders."
    else:
        code, cause = "FF1108", f"The process of client {turn.client} ended before it answered{said}"
        fix = "Look for a crash, an exit or a lack of memory in that client, and in a deployment check its network."
    finding = _finding(round, turn, code, "dropped", cause, fix)
    if len(turns) > 1:
        finding.notes.append(f"the same happened to {_clients(turns[1:])}")
    if benign := round.having("lost"):
        finding.notes.append(f"through no fault of theirs, that cost the work of {_clients(benign)}")
    finding.notes.append(attendance(round))
    return finding


def lost(round: Round, turns: Sequence[Turn]) -> Finding:
    """For clients that did nothing wrong, in a round in which no other client died."""
    cost = f"the work of {_clients(turns)} in round {round.number}"
    if turns[0].lost_with is None:
        cause, fix = f"The run lost {cost}: {_sentence(turns[0].reason or '')}", "Flower's log says more."
        return _finding(round, None, "FF1105", "dropped", cause, fix)
    earlier, turn = turns[0].lost_with
    finding = absent(earlier, [turn])
    finding.notes = [
        f"it died in that round's {'training' if earlier.stage == 'train' else 'evaluation'}",
        f"that cost {cost}",
    ]
    return finding


def _late(round: Round, turn: Turn) -> str:
    ending = f"when the server stopped waiting, at its limit of {round.limit:g} s."
    if turn.ran is not None:
        return f"Client {turn.client} had been running for {turn.ran:.1f} s {ending}"
    if round.simulated:
        return f"Client {turn.client} was still queued for a worker of the simulation {ending}"
    return f"Client {turn.client} had been asked {turn.seconds:.1f} s before, and had not answered {ending}"


def attendance(round: Round) -> str:
    answered, asked = len(round.having("answered", "rejected")), len(round.turns)
    if not answered:
        return f"none of the {asked:,} clients answered, so round {round.number} had nothing to aggregate"
    return f"{answered:,} of the {asked:,} clients answered in round {round.number}"


def bad_update(round: Round, turn: Turn, reason: Reason, others: Sequence[Turn] = ()) -> Finding:
    cause = f"Client {turn.client} sent a bad update: {_sentence(reason)}"
    kind = _KINDS.get(reason.kind, "silent")
    finding = _finding(round, turn, reason.code, kind, cause, _FIXES[reason.code], phase="aggregate")
    finding.tensor = reason.tensor
    if others:
        finding.notes.append(f"bad updates also came from {_clients(others)}")
    if others and len(others) + 1 == len(round.having("answered", "rejected")):
        finding.notes.append("every update was bad, so look for a cause that they share, such as the learning rate")
    return finding


def left_out(round: Round, turn: Turn, reason: Reason) -> Finding:
    finding = bad_update(round, turn, reason)
    finding.cause = f"The guard left client {turn.client} out of round {round.number}: {_sentence(reason)}"
    finding.fix = finding.fix.removesuffix(_GO_ON)
    return finding


def withheld(round: Round, turn: Turn) -> Finding:
    tensor, _, value = (turn.reason or "").rpartition(" holds ")
    cause = f"Client {turn.client} withheld its update of round {round.number}: {turn.reason}."
    fix = _FIXES["FF1101"].removesuffix(_GO_ON)
    kind: Kind = "inf" if value == "Inf" else "nan"
    return _finding(round, turn, "FF1101", kind, cause, fix, phase="aggregate", tensor=tensor or None)


def misordered(round: Round, turn: Turn, strategy: str) -> Finding:
    cause = (
        f"Client {turn.client} sent the model's tensors in another order, and {strategy} pairs them with its own by "
        "position."
    )
    return _finding(round, turn, "FF1102", "silent", cause, _FIXES["FF1102"], phase="aggregate")


def bad_result(round: Round, reason: Reason, strategy: str | None, *, all_read: bool) -> Finding:
    maker = strategy or "the server"
    if not all_read:
        cause = f"What {maker} made of the updates is invalid: {_sentence(reason)} The updates could not be checked."
        fix = "Check each update where it is plain, as firstfault.aggregate does, and then the aggregation."
        kind = _KINDS.get(reason.kind, "silent")
        return _finding(round, None, "FF1104", kind, cause, fix, phase="aggregate", tensor=reason.tensor)
    cause = f"Every update that was used is valid, but what {maker} made of them is not: {_sentence(reason)}"
    if reason.kind == "state":
        cause += " Server momentum and noise can push a running statistic past anything that a client sent."
        fix = "Give running statistics a plain weighted mean, as firstfault.guards.flower.guard(strategy) does."
    else:
        fix = "Look for a division by 0 or an overflow in the aggregation. firstfault.aggregate has neither."
    finding = _finding(round, None, "FF1104", _KINDS.get(reason.kind, "silent"), cause, fix, phase="aggregate")
    finding.tensor = reason.tensor
    return finding


def bad_start(round: Round, reason: Reason) -> Finding:
    cause = f"The model was invalid before any client had trained it: {_sentence(reason)}"
    fix = "Check how the initial model is built or loaded. `firstfault scan` checks a checkpoint."
    code = "FF0604" if reason.kind == "state" else "FF0603"
    finding = _finding(round, None, code, _KINDS.get(reason.kind, "silent"), cause, fix, phase="state")
    finding.tensor = reason.tensor
    return finding


def weightless(round: Round) -> Finding:
    cause = f"Every update of round {round.number} has a weight of 0, so their weighted mean is 0 divided by 0."
    fix = "Choose clients that have data, or keep the model as it is in a round in which none has."
    return _finding(round, None, "FF1105", "nan", cause, fix, phase="aggregate")


def nothing(round: Round, strategy: str) -> Finding:
    cause = f"{strategy} aggregated nothing in round {round.number}, so the model stays as it was."
    fix = "Find out why updates are missing, and whether the strategy accepts a round without them."
    finding = _finding(round, None, "FF1105", "silent", cause, fix, phase="aggregate")
    finding.notes.append(attendance(round))
    return finding


def untrained(round: Round, *, empty: bool, echoed: bool) -> Finding:
    state = "empty" if empty else "the initial one"
    if echoed:
        cause = f"The final model is {state}: every client sent back exactly the model that it was given."
        fix = "Check that the client trains, with a learning rate above 0, and replies with the model that it trained."
    else:
        cause = f"The final model is {state}: no round up to {round.number} gave a new one."
        fix = "The report's rounds say what became of each client."
    return _finding(round, None, "FF1109", "silent", cause, fix, phase="aggregate")


def _finding(round: Round, turn: Turn | None, code: str, kind: Kind, cause: str, fix: str, **fields: Any) -> Finding:
    place = Place.here()
    stack = [frame for frame in place.stack if is_users(frame.file)]
    finding = Finding(code, kind, cause, fix, "observed", round=round.number, context=place.context, **fields)
    finding.location, finding.stack = next(iter(stack), None), stack
    if turn is not None:
        finding.client, finding.node = turn.client, turn.node
    return finding


def _clients(turns: Sequence[Turn]) -> str:
    names = sorted((turn.client for turn in turns), key=lambda name: (len(name), name))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"client{'s' if len(names) > 1 else ''} {', '.join(names[:_MOST_NAMED])}{more}"


def _sentence(text: str) -> str:
    return text if text.endswith(".") else f"{text}."
