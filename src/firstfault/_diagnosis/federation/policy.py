"""Hands a federation's findings to the session, as the run's policy has it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._diagnosis.federation import causes
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._store.rounds import ABSENT, Round, Turn

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session


class FederationPolicy:
    def __init__(self, session: Session) -> None:
        self._session, self._handler = session, FaultHandler(session)
        self._warned: set[tuple[str, str | None]] = set()

    def convict(self, finding: Finding, *, droppable: bool = False, fatal: bool = False) -> bool:
        """True if it is skipped. Raises if the run is to stop."""
        return self._handler.handle(Incident(finding, droppable=droppable, fatal=fatal, final=True)) is Action.SKIP

    def avert(self, finding: Finding, turn: Turn) -> None:
        if not self._session.ignores(finding):
            self._session.averted(finding, repeated=not self._is_new(finding.code, turn))

    def warn_once(self, code: str, turn: Turn | None, message: str) -> None:
        if self._is_new(code, turn):
            self._session.warn(code, message)

    def call_roll(self, round: Round) -> None:
        """Report the clients whose work did not arrive."""
        for status in ABSENT:
            turns = [turn for turn in round.having(status) if not turn.told]
            if not turns or (status == "lost" and round.having("died", "stopped")):
                continue
            turns.sort(key=lambda turn: -(turn.ran or 0) if status == "late" else turn.asked + (turn.seconds or 0))
            for turn in turns:
                turn.told = True
            finding = causes.lost(round, turns) if status == "lost" else causes.absent(round, turns)
            if round.stage == "train":
                self.convict(finding, droppable=True)
            else:
                self.warn_once(finding.code, None, f"In the evaluation of round {round.number}: {finding.cause}")
        for turn in round.having("rejected"):
            if not turn.told:
                turn.told = True
                self.avert(causes.withheld(round, turn), turn)

    def _is_new(self, code: str, turn: Turn | None) -> bool:
        key = code, turn.node if turn else None
        new = key not in self._warned
        self._warned.add(key)
        return new
