"""The server's account of who was asked and what came back."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from firstfault._base import notes
from firstfault._store.ledger import Ledger
from firstfault._store.rounds import Arrays, Round, Stage, Turn

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_MOST_PENDING = 100_000  # a program need never collect its replies


class RoundTracker:
    def __init__(self, session: Session, framework: str) -> None:
        self.lock = threading.RLock()
        self.round: Round | None = None
        self.partitions: dict[str, str] = {}  # in a simulation, what the user calls each node
        self._session, self._framework = session, framework
        self._ledger = Ledger(session.folder)
        self._serials = itertools.count()
        self._pending: dict[str, tuple[Round, Turn]] = {}

    def open(self, number: int, stage: Stage, model: Arrays | None = None, *, managed: bool = True) -> Round:
        self.round = Round(next(self._serials), number, stage, model, managed)
        notes.note(round=number)
        return self.round

    def finish(self) -> None:
        self.round = None
        notes.note(round=None)

    def ask(self, round: Round, node: str, message: str | None = None) -> Turn:
        round.simulated = node in self.partitions
        turn = round.turns[node] = Turn(node, self.partitions.get(node, node), message)
        return turn

    def expect(self, round: Round, turn: Turn, message: str) -> None:
        turn.message = message
        self._pending[message] = round, turn
        if len(self._pending) > _MOST_PENDING:
            del self._pending[next(iter(self._pending))]

    def pending(self, message: str) -> tuple[Round, Turn] | None:
        return self._pending.get(message)

    def take(self, message: str) -> tuple[Round, Turn] | None:
        return self._pending.pop(message, None)

    def turn_of(self, round: Round, node: str) -> Turn:
        """A transport that is not watched shows its clients only when their updates are aggregated."""
        if node not in round.turns:
            self.ask(round, node).status = "answered"
        return round.turns[node]

    def write(self, round: Round, turns: Iterable[Turn] = ()) -> None:
        """The round as it stands, with the turns that have changed."""
        brief = not self._ledger.has_room
        rows = [turn.row() for turn in turns if not brief or turn.status not in ("waiting", "answered")]
        self.note({"type": "round", "serial": round.serial, **round.heading(), "clients": rows})

    def note(self, event: dict[str, Any]) -> None:
        self._session.record(self._framework)
        try:
            self._ledger.write(event)
        except OSError as error:
            self._session.unwatched(f"the history of rounds (cannot write it: {error.strerror})")
