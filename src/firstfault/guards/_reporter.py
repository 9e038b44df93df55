"""Reports what a guard does: in its framework's log, in its list of rejections, and in a watched run's report."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from firstfault._base import VERSION
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation.validator import RoundValidator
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
        self._remarks: set[str] = set()
        self._validator: RoundValidator | None = None
        self._logged = 0  # how many of the rejections the history has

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
        if validator := self._watching():
            validator.policy.warn_once(message, client)

    def close_round(self, round: int | None, valid: Mapping[str, float], *, invalid: bool = False) -> None:
        """Add the round to the report's history. `valid` has the weight of each update that was not rejected."""
        rejected, self._logged = self.rejected[self._logged :], len(self.rejected)
        if round is None or (validator := self._watching()) is None:
            return
        tracker = validator.tracker
        entry = tracker.open(round, "train")
        entry.outcome = "invalid" if invalid else "aggregated" if any(valid.values()) else "nothing"
        for client, weight in valid.items():
            tracker.turn_of(entry, client).weight = weight
        for _, client, reason in rejected:
            tracker.turn_of(entry, client).reject(reason)
        tracker.write(entry, entry.turns.values())

    def remark(self, text: str) -> None:
        """Log a line that has no code, once."""
        if text not in self._remarks:
            self._remarks.add(text)
            self._log.warning("firstfault: %s", text)

    def _report(self, round: int | None, finding: Finding) -> None:
        log_warning(self._log, finding.message)
        finding.round, finding.phase = round, "aggregate"
        if validator := self._watching():
            validator.policy.report_averted(finding)

    def _watching(self) -> RoundValidator | None:
        """Return the validator through which to report, if the run is watched."""
        if (session := process.current() or _join_run()) is None:
            return None
        session.record(self._framework)
        if self._validator is None or self._validator.session is not session:
            self._validator = RoundValidator(session, self._framework)
        return self._validator


def _join_run() -> Session | None:
    """Return the session of `firstfault run`, which a server that imports no watched framework lacks until now."""
    if os.environ.get("FIRSTFAULT_DISABLE", "") not in ("", "0"):
        return None
    if "FIRSTFAULT_RUN" not in os.environ or os.environ.get("FIRSTFAULT_VERSION") != VERSION:
        return None
    return process.join_run()
