"""Defines what aggregation returns, and what it raises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.errors import REPORT_SCHEMA, Fault
from firstfault._base.findings import Finding, Kind, as_dict

_CODES = {
    **dict.fromkeys(("nan", "inf", "state"), "FF1101"),
    **dict.fromkeys(("names", "shape", "type"), "FF1102"),
    "weight": "FF1103",
}
_KINDS: dict[str, Kind] = {"nan": "nan", "inf": "inf"}
_SHOWN = 3


class Reason(str):
    """Says why an update was rejected. `tensor` is the name of the tensor at fault, or its position as text."""

    kind: str
    tensor: str | None

    def __new__(cls, text: str, kind: str, tensor: str | None = None) -> Reason:
        reason = super().__new__(cls, text)
        reason.kind, reason.tensor = kind, tensor
        return reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Reason, (str(self), self.kind, self.tensor)

    @property
    def code(self) -> str:
        """Return the fault code."""
        return _CODES[self.kind]


@dataclass
class Outcome:
    """Holds a round's result. Updates are known by their position among those given."""

    result: Any = field(repr=False)
    rejected: dict[int, Reason] = field(default_factory=dict)
    outliers: dict[int, str] = field(default_factory=dict)  # valid, and not left out for it
    notes: list[str] = field(default_factory=list)  # what could not be known
    selected: list[int] | None = None  # the updates that Krum chose

    @property
    def warnings(self) -> list[str]:
        """Return a sentence for each outlier."""
        return [f"update {position} is far from its peers: {text}" for position, text in self.outliers.items()]


@dataclass(frozen=True)
class Inspection:
    """Holds one update's `reason` for rejection, and its statistics. `min`, `max` and `norm` cover finite values."""

    reason: Reason | None
    count: int
    nan: int
    inf: int
    min: float
    max: float
    norm: float


def fault_kind(reason: Reason) -> Kind:
    """Return the kind of fault that a rejection stands for."""
    return _KINDS.get(reason.kind, "silent")


def nothing_to_aggregate(count: int, rejected: Mapping[int, Reason]) -> Fault:
    """Return the exception for a round whose `count` updates leave no valid weight."""
    reasons = [f"update {position}: {reason}" for position, reason in sorted(rejected.items())[:_SHOWN]]
    if len(rejected) > _SHOWN:
        reasons.append(f"and {len(rejected) - _SHOWN:,} more")
    if count == 0:
        message = Message("guards.no_update")
    elif len(rejected) == count:
        check, negative = Message(f"guards.check_{rejected[0].code}"), {r.kind for r in rejected.values()} == {"state"}
        message = Message("guards.no_valid_update", reasons=reasons, check=check, may_be_deltas=negative)
    else:
        message = Message("guards.no_weight", reasons=reasons)
    return fault(message, "dropped", rejected)


def invalid_result(reason: Reason, rejected: Mapping[int, Reason]) -> Fault:
    """Return the exception for an invalid result of valid updates."""
    return fault(Message("guards.invalid_result", reason=reason), fault_kind(reason), rejected, reason.tensor)


def fault(message: Message, kind: Kind, rejected: Mapping[int, Reason], tensor: str | None = None) -> Fault:
    """Return the exception for a fault of aggregation, with a report in the form of report.json."""
    finding = Finding.of(message, kind, "observed", phase="aggregate", tensor=tensor)
    report = {"schema": REPORT_SCHEMA, "verdict": "fault", "fault": as_dict(finding)}
    text = f"fault[{finding.code}]: {finding.cause} {finding.fix}".rstrip()
    return Fault(text, {**report, "rejected": dict(sorted(rejected.items()))})
