"""Hands a federation's findings to the session, under the run's policy."""

from __future__ import annotations

import functools

from firstfault import _native
from firstfault._base import source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._diagnosis.federation import causes
from firstfault._diagnosis.policy import nan_tests
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.policy.program import Program, sites_of
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._runtime.session import Session
from firstfault._store.rounds import ABSENT, Round


class FederationPolicy:
    """Stops, skips or warns at each finding, and warns only once for each code and client."""

    def __init__(self, session: Session) -> None:
        self._session, self._handler = session, FaultHandler(session)
        self._warned: set[tuple[str, str | None]] = set()

    def handle(self, finding: Finding, *, droppable: bool = False, fatal: bool = False) -> bool:
        """Apply the policy to a fault, and return whether it is skipped. Raise if the run is to stop."""
        return self._handler.handle(Incident(finding, droppable=droppable, fatal=fatal, final=True)) is Action.SKIP

    def report_averted(self, finding: Finding) -> None:
        """Report a fault that a guard has dealt with. A client that is always bad must not use up the warnings."""
        if not self._session.ignores(finding):
            self._session.averted(finding, repeated=not self._is_new(finding.code, finding.node or finding.client))

    def warn_once(self, message: Message, node: str | None = None) -> None:
        """Warn, unless this node has had a warning with the same code."""
        if self._is_new(message.code, node):
            self._session.warn(message.code, message.cause)

    def report_absent(self, round: Round) -> None:
        """Report the clients whose work did not arrive."""
        for status in ABSENT:
            turns = [turn for turn in round.having(status) if not turn.is_reported]
            if not turns or (status == "lost" and round.having("died", "stopped")):
                continue
            turns.sort(key=lambda turn: -(turn.ran or 0) if status == "late" else turn.asked + (turn.seconds or 0))
            for turn in turns:
                turn.is_reported = True
            finding = causes.lost(round, turns) if status == "lost" else causes.absent(round, turns)
            if round.stage == "train":
                self.handle(finding, droppable=True)
            else:
                self.warn_once(Message("federation.in_evaluation", round=round.number, inner=finding.message))
        for turn in round.having("rejected"):
            if not turn.is_reported and isinstance(turn.reason, Reason):
                turn.is_reported = True
                self.report_averted(causes.finding("withheld", round, turn, turn.reason))

    def _is_new(self, code: str, node: str | None) -> bool:
        is_new = (code, node) not in self._warned
        self._warned.add((code, node))
        return is_new


def server_tests_for_nan() -> bool:
    """Return whether a running file of the user's, or a function that it can call, looks for NaN."""
    frames = _native.Stack.capture(source.loop_variables).frames()
    return nan_tests.file_tests_for_nan(frames) or _calls_a_test(tuple(source.Place.of(frames).stack))


@functools.lru_cache(maxsize=32)
def _calls_a_test(stack: tuple[Frame, ...]) -> bool:
    sites = sites_of(list(stack))
    program = Program.loaded(sites)
    return nan_tests.any_test(program, program.reached((site.script, site.scope) for site in sites[:1]))
