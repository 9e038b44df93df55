"""Describes a round as the server sees it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from firstfault._base.findings import Frame

Arrays = dict[str, Any]
Stage = Literal["train", "evaluate"]
# lost: its message went to a process that another client's fault had ended. stopped: by firstfault, on the client.
Status = Literal["waiting", "answered", "rejected", "late", "raised", "stopped", "died", "lost"]
ABSENT: tuple[Status, ...] = ("stopped", "raised", "died", "lost", "late")  # those that may cause the others come first


@dataclass
class Turn:
    """Holds one client's part in a round."""

    node: str
    client: str
    message: str | None = None
    status: Status = "waiting"
    seconds: float | None = None  # from being asked until its answer, or until the server gave up
    ran: float | None = None  # in a simulation, how much of that it had a worker
    reason: str | None = None
    weight: float | None = None
    update: dict[str, Any] | None = None

    asked: float = field(default_factory=time.monotonic)
    began: float | None = None
    ttl: float | None = None
    is_reported: bool = False
    lost_with: tuple[Round, Turn] | None = None  # the client that was running when the process died

    def end(self, status: Status, reason: str | None = None) -> None:
        """End the turn, unless it has ended: a simulation knows more than the reply that follows."""
        if self.status == "waiting":
            now = time.monotonic()
            self.status, self.reason, self.seconds = status, reason, round(now - self.asked, 3)
            self.ran = None if self.began is None else round(now - self.began, 3)

    def reject(self, reason: str) -> None:
        """Mark the update as bad. The caller reports it."""
        self.status, self.reason, self.is_reported = "rejected", reason, True

    def row(self) -> dict[str, Any]:
        """Return the fields that the ledger keeps."""
        return {name: value for name in TURN_FIELDS if (value := getattr(self, name)) is not None}


TURN_FIELDS = ("node", "client", "message", "status", "seconds", "ran", "reason", "weight", "update")


@dataclass
class Round:
    """Holds one round's training, or its evaluation."""

    serial: int  # numbers start again with each training
    number: int
    stage: Stage
    model: Arrays | None = None
    managed: bool = True  # a strategy will aggregate it
    unseen: bool = False  # or else the program will, or did so in the round before
    simulated: bool = False
    limit: float | None = None
    setting: str | None = None  # what sets the limit
    outcome: Literal["aggregated", "nothing", "invalid"] | None = None
    result: dict[str, Any] | None = None
    turns: dict[str, Turn] = field(default_factory=dict)
    aggregator: list[Frame] = field(default_factory=list)  # the user's own aggregating method, if there is one

    @property
    def answered(self) -> int:
        """Return how many clients sent an update, good or bad."""
        return len(self.having("answered", "rejected"))

    def having(self, *statuses: Status) -> list[Turn]:
        """Return the turns with any of these statuses."""
        return [turn for turn in self.turns.values() if turn.status in statuses]

    def heading(self) -> dict[str, Any]:
        """Return the fields that the ledger keeps, without the turns."""
        return {
            "round": self.number,
            "stage": self.stage,
            "limit": self.limit,
            "setting": self.setting,
            "asked": len(self.turns),
            "answered": self.answered,
            "outcome": self.outcome,
            "result": self.result,
        }


def may_follow_from_growth(kind: str, phase: str | None, code: str, client: str | None) -> bool:
    """Return whether too large a model can explain a fault that does not blame the aggregation already."""
    is_numeric = kind in ("nan", "inf", "divergence") and code != "FF1209"
    return is_numeric and phase != "input" and (phase != "aggregate" or client is not None)
