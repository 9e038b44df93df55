"""Matches a Grid's replies with its messages, and finds the rounds of a ServerApp that uses no strategy."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from firstfault._diagnosis.federation.aggregation_state import AggregationState
from firstfault._diagnosis.federation.carefulness import server_tests_for_nan
from firstfault._integrations.flower import errors, records, state, strategies
from firstfault._integrations.flower.servers import ROUND_TIMEOUT
from firstfault._store.rounds import Round, Stage, Turn

_TTL_SLACK = 0.05


@dataclass
class Asked:
    round: Round
    turn: Turn
    message: Any


def sending(messages: list[Any]) -> list[Asked]:
    register = state.referee().register
    asked = []
    with register.lock:
        for message in messages:
            if (stage := records.stage_of(message)) and (round := _round_for(message, stage)):
                turn = register.ask(round, str(message.metadata.dst_node_id))
                turn.asked -= max(0.0, time.time() - message.metadata.created_at)
                turn.ttl = message.metadata.ttl
                asked.append(Asked(round, turn, message))
    return asked


def _round_for(message: Any, stage: Stage) -> Round | None:
    referee = state.referee()
    current = referee.register.round
    if current is not None and current.managed:
        return current if current.stage == stage else None
    stated = records.round_of(message)
    same = current is not None and current.stage == stage and stated in (None, current.number)
    if same and current is not None and len(current.having("waiting")) == len(current.turns):
        return current
    number = referee.next_number(stage) if stated is None else stated
    model = records.of_message(message) if len(message.content.array_records) == 1 else None
    return referee.open(number, stage, model, managed=False)


def sent(asked: list[Asked], identifiers: list[str | None] | None) -> None:
    """Only now do the messages have their ids. `identifiers` are the ones that were taken, if any were not."""
    register = state.referee().register
    with register.lock:
        for each in asked:
            identifier, each.message = each.message.metadata.message_id, None
            if identifiers is None or identifier in identifiers:
                register.expect(each.round, each.turn, identifier)
            else:
                each.turn.end("lost", "Flower could not send the message, which may be too large.")
        _write((each.round, each.turn) for each in asked)


def arrived(replies: list[Any]) -> list[Round]:
    register = state.referee().register
    changed = []
    with register.lock:
        for reply in replies:
            if (found := register.take(reply.metadata.reply_to_message_id)) is None:
                continue
            round, turn = found
            changed.append(found)
            if not reply.has_error():
                refusal = records.refusal_in(reply)
                turn.end("raised" if refusal else "answered", refusal)
                continue
            expired = turn.ttl is not None and time.monotonic() - turn.asked >= turn.ttl - _TTL_SLACK
            turn.end(*errors.meaning(reply.error, expired=expired))
            if turn.status == "late" and expired:
                round.limit = turn.ttl
                round.setting = ROUND_TIMEOUT if strategies.in_older_server() else "the ttl of each Message"
        return _write(changed)


def gave_up(asked: list[Asked], timeout: float | None) -> list[Round]:
    register = state.referee().register
    with register.lock:
        late = [each for each in asked if timeout is not None and each.turn.status == "waiting"]
        for each in asked if timeout is not None else ():
            each.round.limit = timeout
            each.round.setting = f"the timeout of {'Strategy.start' if strategies.in_start() else 'send_and_receive'}"
        for each in late:
            register.take(each.turn.message or "")
            each.turn.end("late")
        _write((each.round, each.turn) for each in late)
    return list({each.round.serial: each.round for each in asked}.values())


def _write(changes: Iterable[tuple[Round, Turn]]) -> list[Round]:
    rounds: dict[int, tuple[Round, list[Turn]]] = {}
    for round, turn in changes:
        rounds.setdefault(round.serial, (round, []))[1].append(turn)
    for round, turns in rounds.values():
        state.referee().register.write(round, turns)
    return [round for round, _ in rounds.values()]


def review(rounds: list[Round], replies: list[Any], *, mark: bool) -> list[Any] | None:
    """Judges the replies that no strategy will be given. What the program is to get, if some are left out.

    A program that pulls for itself is waiting for each reply, so there a bad one is marked as an error instead.
    """
    referee = state.referee()
    dropped: set[str | None] = set()
    for round in (each for each in rounds if each.unseen or not each.managed):
        if round.stage != "train":
            referee.verdicts.call_roll(round)
            continue
        messages = {turn.message for turn in round.turns.values()}
        own = [reply for reply in replies if reply.metadata.reply_to_message_id in messages]
        updates = [update for _, update in records.paired(own) if update is not None]
        referee.receive(hearing := AggregationState(round, updates))
        kept = {update.node for update in hearing.updates}
        dropped |= {round.turns[update.node].message for update in updates if update.node not in kept}
        careful = server_tests_for_nan()
        referee.adjourn(hearing, careful=careful)
    if not dropped:
        return None
    from flwr.app import Error  # an older Flower has none, and the hooks import this module unguarded

    passed = [reply for reply in replies if reply.metadata.reply_to_message_id not in dropped]
    left_out = [reply for reply in replies if mark and reply.metadata.reply_to_message_id in dropped]
    error = Error(0, "firstfault left out this bad update")
    return [*passed, *(type(reply)(error=error, metadata=reply.metadata) for reply in left_out)]
