"""What a guard says: in its framework's log, in its list of rejections, and in the report of a watched run."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from firstfault._base.findings import Finding, Kind
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._numeric.aggregation.outcome import Reason

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_KINDS: dict[str, Kind] = {"nan": "nan", "inf": "inf"}
_FIXES = {
    "FF1101": "Find the cause in that client's training, which `firstfault run` shows on its own host.",
    "FF1102": "Have every client build the same model as the server, and send its tensors under the same names.",
    "FF1103": "Have the client report how much it trained: a finite number of 0 or more.",
}


class Rejection(NamedTuple):
    round: int | None
    client: str
    reason: Reason


class Account:
    def __init__(self, framework: str, log: logging.Logger) -> None:
        self.rejected: list[Rejection] = []
        self._framework, self._log = framework, log
        self._remarks: set[tuple[str, str | None]] = set()
        self._register: tuple[Session, RoundTracker] | None = None
        self._recorded = 0  # how many of the rejections the history has

    def reject(self, round: int | None, client: str, reason: Reason) -> None:
        if reason.kind == "state":  # the engine's text quotes one of the client's values
            reason = Reason(f"{reason.tensor} is negative, which a variance cannot be", "state", reason.tensor)
        self.rejected.append(Rejection(round, client, reason))
        cause = f"The update of client {client} was left out of {_name(round)}: {reason}."
        finding = Finding(reason.code, _KINDS.get(reason.kind, "silent"), cause, _FIXES[reason.code], "observed")
        finding.client, finding.tensor = client, reason.tensor
        self._tell(round, finding)

    def keep_model(self, round: int | None, code: str, why: str) -> None:
        cause = f"The previous model is kept after {_name(round)}, because {why}."
        fix = "If every client is bad, look for a cause that they share, such as the learning rate or the model."
        self._tell(round, Finding(code, "silent", cause, fix, "observed"))

    def outlier(self, round: int | None, client: str, text: str) -> None:
        message = f"The update of client {client} was used in {_name(round)}, but {text}."
        self._log.warning("firstfault[FF1110]: %s", message)
        if (session := self._session()) and self._is_new("FF1110", client):
            session.warn("FF1110", message)

    def close_round(self, round: int | None, valid: Mapping[str, float], *, invalid: bool = False) -> None:
        """Add the round to the report's history. `valid` has the weight of each update that was not rejected."""
        rejected, self._recorded = self.rejected[self._recorded :], len(self.rejected)
        if round is None or (session := self._session()) is None:
            return
        if self._register is None or self._register[0] is not session:
            self._register = session, RoundTracker(session, self._framework)
        register = self._register[1]
        entry = register.open(round, "train")
        entry.outcome = "invalid" if invalid else "aggregated" if any(valid.values()) else "nothing"
        for client, weight in valid.items():
            register.turn_of(entry, client).weight = weight
        for _, client, reason in rejected:
            turn = register.turn_of(entry, client)
            turn.status, turn.reason = "rejected", str(reason)
        register.write(entry, entry.turns.values())

    def remark(self, text: str) -> None:
        if self._is_new(text, None):
            self._log.warning("firstfault: %s", text)

    def _tell(self, round: int | None, finding: Finding) -> None:
        self._log.warning("firstfault[%s]: %s", finding.code, finding.cause)
        finding.round, finding.phase = round, "aggregate"
        if (session := self._session()) and not session.ignores(finding):
            # A client that is bad in every round must not use up the report's warnings.
            session.averted(finding, repeated=not self._is_new(finding.code, finding.client))

    def _is_new(self, what: str, client: str | None) -> bool:
        new = (what, client) not in self._remarks
        self._remarks.add((what, client))
        return new

    def _session(self) -> Session | None:
        from firstfault._runtime import process

        session = process.current() or _join_run()
        if session is not None:
            session.record(self._framework)
        return session


def _join_run() -> Session | None:
    """A server that imports no watched framework has no session until now."""
    import firstfault._runtime.process

    if os.environ.get("FIRSTFAULT_DISABLE", "") not in ("", "0"):
        return None
    if "FIRSTFAULT_RUN" not in os.environ or os.environ.get("FIRSTFAULT_VERSION") != firstfault.__version__:
        return None
    return firstfault._runtime.process.join_run()


def _name(round: int | None) -> str:
    return "its round" if round is None else f"round {round}"
