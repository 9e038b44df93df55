"""Matches clients' replies with the server's messages, and finds the rounds of a ServerApp that uses no strategy."""

from __future__ import annotations

import time
from typing import Any

from firstfault._diagnosis.federation.policy import server_tests_for_nan
from firstfault._diagnosis.federation.validator import AggregationState
from firstfault._integrations.flower import compat, errors, integration, records
from firstfault._store.rounds import Round, Stage, Turn

Request = tuple[Round, Turn]
_TTL_SLACK = 0.05
_ROUND_TIMEOUT = "round_timeout in ServerConfig"


def sending(messages: list[Any]) -> list[tuple[Any, Request]]:
    """Begin a turn for each message that belongs to a round."""
    tracker, requests = integration.validator.tracker, []
    with tracker.lock:
        for message in messages:
            if (stage := records.stage_of(message)) and (round := _round_for(message, stage)):
                turn = tracker.ask(round, str(message.metadata.dst_node_id))
                turn.asked -= max(0.0, time.time() - message.metadata.created_at)
                turn.ttl = message.metadata.ttl
                requests.append((message, (round, turn)))
    return requests


def _round_for(message: Any, stage: Stage) -> Round | None:
    validator = integration.validator
    current = validator.tracker.round
    if current is not None and current.managed:
        return current if current.stage == stage else None
    stated = records.round_of(message)
    same = current is not None and current.stage == stage and stated in (None, current.number)
    if same and current is not None and len(current.having("waiting")) == len(current.turns):
        return current
    number = validator.next_number(stage) if stated is None else stated
    model = records.of_message(message) if len(message.content.array_records) == 1 else None
    return validator.open(number, stage, model, managed=False)


def sent(asked: list[tuple[Any, Request]], identifiers: list[str | None] | None) -> list[Request]:
    """Take the ids that the messages now have. `identifiers` are the ones that were sent, if any were not."""
    tracker, requests = integration.validator.tracker, [request for _, request in asked]
    with tracker.lock:
        for message, (round, turn) in asked:
            if identifiers is None or message.metadata.message_id in identifiers:
                tracker.expect(round, turn, message.metadata.message_id)
            else:
                turn.end("lost", "Flower could not send the message, which may be too large.")
        _write(requests)
    return requests


def arrived(replies: list[Any]) -> list[Round]:
    """End the turn of each reply, and return their rounds."""
    tracker = integration.validator.tracker
    changed = []
    with tracker.lock:
        for reply in replies:
            if (found := tracker.pending.pop(reply.metadata.reply_to_message_id, None)) is None:
                continue
            round, turn = found
            changed.append(found)
            if not reply.has_error():
                status = reply.content.config_records.get("fitres.status")
                refusal = errors.refusal(status["code"], status["message"]) if status else None
                turn.end("raised" if refusal else "answered", refusal)
                continue
            expired = turn.ttl is not None and time.monotonic() - turn.asked >= turn.ttl - _TTL_SLACK
            turn.end(*errors.meaning(reply.error, expired=expired))
            if turn.status == "late" and expired:
                round.limit = turn.ttl
                round.setting = _ROUND_TIMEOUT if integration.loops["fit"] else "the ttl of each Message"
        return _write(changed)


def gave_up(requests: list[Request], timeout: float | None) -> list[Round]:
    """Mark the clients that had not answered by the timeout as late, and return the rounds of all the requests."""
    tracker, rounds = integration.validator.tracker, {round.serial: round for round, _ in requests}
    setting = f"the timeout of {'Strategy.start' if integration.loops['start'] else 'send_and_receive'}"
    if timeout is not None:
        with tracker.lock:
            for round in rounds.values():
                round.limit, round.setting = timeout, setting
            late = [(round, turn) for round, turn in requests if turn.status == "waiting"]
            for _, turn in late:
                tracker.pending.pop(turn.message or "", None)
                turn.end("late")
            _write(late)
    return list(rounds.values())


def ask_proxy(client: Any, timeout: float | None) -> Request | None:
    """Begin the turn of a client that is reached without a Grid, if a round is open."""
    tracker = integration.validator.tracker
    with tracker.lock:
        if (round := tracker.round) is None:
            return None
        turn = tracker.ask(round, str(client.cid))
        turn.client = str(getattr(client, "partition_id", turn.client))
        round.limit, round.setting = timeout, _ROUND_TIMEOUT
        tracker.write(round, [turn])
        return round, turn


def end_proxy_call(round: Round, turn: Turn, answer: Any) -> None:
    """End such a turn with the call's result, or with the exception that it raised."""
    tracker = integration.validator.tracker
    with tracker.lock:
        if not isinstance(answer, Exception):
            status = answer[1].status
            refusal = errors.refusal(status.code.value, status.message) if round.stage == "train" else None
            turn.end("raised" if refusal else "answered", refusal)
        elif round.limit is not None and time.monotonic() - turn.asked >= round.limit:
            turn.end("late")
        elif type(answer).__name__ in compat.CLOSED_CONNECTIONS:
            turn.end("died", "the connection to it closed.")
        else:
            turn.end(*errors.meaning_of_text(str(answer)))
        tracker.write(round, [turn])


def _write(changes: list[Request]) -> list[Round]:
    rounds: dict[int, tuple[Round, list[Turn]]] = {}
    for round, turn in changes:
        rounds.setdefault(round.serial, (round, []))[1].append(turn)
    for round, turns in rounds.values():
        integration.validator.tracker.write(round, turns)
    return [round for round, _ in rounds.values()]


def review(rounds: list[Round], replies: list[Any], *, mark: bool) -> list[Any] | None:
    """Check the replies that no strategy will get. Return what the program is to get instead, if any is left out.

    A program that pulls for itself is waiting for each reply, so there a bad one is marked as an error instead.
    """
    validator = integration.validator
    dropped: set[str | None] = set()
    for round in (round for round in rounds if round.unseen or not round.managed):
        if round.stage != "train":
            validator.policy.report_absent(round)
            continue
        messages = {turn.message for turn in round.turns.values()}
        own = [reply for reply in replies if reply.metadata.reply_to_message_id in messages]
        updates = records.Replies(own, names={}).updates
        validator.receive(state := AggregationState(round, updates))
        kept = {update.node for update in state.updates}
        dropped |= {round.turns[update.node].message for update in updates if update.node not in kept}
        validator.defer(state, tests_for_nan=server_tests_for_nan())
    if not dropped:
        return None
    from flwr.app import Error  # an older Flower has none, and the hooks import this module unguarded

    passed = [reply for reply in replies if reply.metadata.reply_to_message_id not in dropped]
    left_out = [reply for reply in replies if mark and reply.metadata.reply_to_message_id in dropped]
    error = Error(0, "firstfault left out this bad update")
    return [*passed, *(type(reply)(error=error, metadata=reply.metadata) for reply in left_out)]
