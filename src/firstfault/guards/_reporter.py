"""Reports what a guard does: in its framework's log, in its list of rejections, and in a watched run's report."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from firstfault._base import VERSION
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._numeric.aggregation.outcome import Reason, fault_kind
from firstfault._runtime import process
from firstfault._runtime.session import Session


class Rejection(NamedTuple):
    """Describes one update that a guard left out."""

    round: int | None
    client: str
    reason: Reason


def log_warning(log: logging.Logger, message: Message) -> None:
    """Write a coded warning to a framework's log."""
    log.warning("firstfault[%s]: %s", message.code, message.cause)


class Reporter:
    """Reports for one guard of OpenFL or NVFlare."""

    def __init__(self, framework: str, log: logging.Logger) -> None:
        self.rejected: list[Rejection] = []
        self._framework, self._log = framework, log
        self._remarks: set[tuple[str, str | None]] = set()
        self._tracker: tuple[Session, RoundTracker] | None = None
        self._recorded = 0  # how many of the rejections the history has

    def reject(self, round: int | None, client: str, reason: Reason) -> None:
        """Report an update that is left out."""
        if reason.kind == "state":  # the engine's text quotes one of the client's values
            reason = Reason(f"{reason.tensor} is negative, which a variance cannot be", "state", reason.tensor)
        self.rejected.append(Rejection(round, client, reason))
        advice = Message(f"guards.fix_{reason.code}")
        message = Message("guards.left_out", code=reason.code, client=client, round=round, reason=reason, advice=advice)
        self._report(round, Finding.of(message, fault_kind(reason), "observed", client=client, tensor=reason.tensor))

    def keep_model(self, round: int | None, why: Message) -> None:
        """Report a round after which the previous model is kept."""
        self._report(round, Finding.of(why.with_parameters(round=round), "silent", "observed"))

    def outlier(self, round: int | None, client: str, distance: str) -> None:
        """Report a valid update that is far from its peers."""
        log_warning(self._log, message := Message("guards.outlier", client=client, round=round, distance=distance))
        if (session := self._session()) and self._is_new(message.code, client):
            session.warn(message.code, message.cause)

    def close_round(self, round: int | None, valid: Mapping[str, float], *, invalid: bool = False) -> None:
        """Add the round to the report's history. `valid` has the weight of each update that was not rejected."""
        rejected, self._recorded = self.rejected[self._recorded :], len(self.rejected)
        if round is None or (session := self._session()) is None:
            return
        if self._tracker is None or self._tracker[0] is not session:
            self._tracker = session, RoundTracker(session, self._framework)
        tracker = self._tracker[1]
        entry = tracker.open(round, "train")
        entry.outcome = "invalid" if invalid else "aggregated" if any(valid.values()) else "nothing"
        for client, weight in valid.items():
            tracker.turn_of(entry, client).weight = weight
        for _, client, reason in rejected:
            tracker.turn_of(entry, client).reject(reason)
        tracker.write(entry, entry.turns.values())

    def remark(self, text: str) -> None:
        """Log a line that has no code, once."""
        if self._is_new(text, None):
            self._log.warning("firstfault: %s", text)

    def _report(self, round: int | None, finding: Finding) -> None:
        log_warning(self._log, finding.message)
        finding.round, finding.phase = round, "aggregate"
        if (session := self._session()) and not session.ignores(finding):
            # A client that is bad in every round must not use up the report's warnings.
            session.averted(finding, repeated=not self._is_new(finding.code, finding.client))

    def _is_new(self, what: str, client: str | None) -> bool:
        new = (what, client) not in self._remarks
        self._remarks.add((what, client))
        return new

    def _session(self) -> Session | None:
        session = process.current() or _join_run()
        if session is not None:
            session.record(self._framework)
        return session


def _join_run() -> Session | None:
    """Return the session of `firstfault run`, which a server that imports no watched framework lacks until now."""
    if os.environ.get("FIRSTFAULT_DISABLE", "") not in ("", "0"):
        return None
    if "FIRSTFAULT_RUN" not in os.environ or os.environ.get("FIRSTFAULT_VERSION") != VERSION:
        return None
    return process.join_run()
