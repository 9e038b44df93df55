"""Tracks which clients the server asked, and what came back."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable

from firstfault._base import notes
from firstfault._base.findings import Finding
from firstfault._runtime.session import Session
from firstfault._store.ledger import Ledger
from firstfault._store.rounds import Arrays, Round, Stage, Turn
from firstfault._store.serialize import serialize

_MOST_PENDING = 100_000  # a program need never collect its replies
_MOST_BYTES = 8 * 1024  # of a finding


class RoundTracker:
    """Keeps the open round and the messages that await replies, and writes them to this process's ledger."""

    def __init__(self, session: Session, framework: str) -> None:
        self.lock = threading.RLock()
        self.round: Round | None = None
        self.partitions: dict[str, str] = {}  # in a simulation, what the user calls each node
        self._session, self._framework = session, framework
        self._ledger = Ledger(session.folder)
        self._serials = itertools.count()
        self.pending: dict[str, tuple[Round, Turn]] = {}  # by the id of the message that awaits its reply

    def open(self, number: int, stage: Stage, model: Arrays | None = None, *, managed: bool = True) -> Round:
        """Begin a round, and add its number to the context of any fault."""
        self.round = Round(next(self._serials), number, stage, model, managed)
        notes.note(round=number)
        return self.round

    def finish(self) -> None:
        """Leave the last round."""
        self.round = None
        notes.note(round=None)

    def ask(self, round: Round, node: str, message: str | None = None) -> Turn:
        """Begin a client's turn."""
        round.simulated = node in self.partitions
        turn = round.turns[node] = Turn(node, self.partitions.get(node, node), message)
        return turn

    def expect(self, round: Round, turn: Turn, message: str) -> None:
        """Remember the id of the message whose reply will end the turn."""
        turn.message = message
        self.pending[message] = round, turn
        if len(self.pending) > _MOST_PENDING:
            del self.pending[next(iter(self.pending))]

    def turn_of(self, round: Round, node: str) -> Turn:
        """Return a client's turn. It begins now if the transport that carried its update is not watched."""
        if node not in round.turns:
            self.ask(round, node).status = "answered"
        return round.turns[node]

    def write(self, round: Round, turns: Iterable[Turn] = ()) -> None:
        """Write the round as it stands, with the turns that have changed."""
        brief = not self._ledger.has_room
        rows = [turn.row() for turn in turns if not brief or turn.status not in ("waiting", "answered")]
        self.note("round", serial=round.serial, **round.heading(), clients=rows)

    def note(self, type: str, origin: Finding | None = None, **fields: object) -> None:
        """Write an event to the ledger."""
        self._session.record(self._framework)
        if origin is not None:
            fields["origin"] = serialize(origin, self._session.started, _MOST_BYTES)
        try:
            self._ledger.write({"type": type, **fields})
        except OSError as error:
            self._session.unwatched(f"the history of rounds (cannot write it: {error.strerror})")
