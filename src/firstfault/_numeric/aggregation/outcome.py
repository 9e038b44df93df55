"""What aggregation returns, and what it raises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from firstfault._base.errors import Fault
from firstfault._base.findings import Finding, Kind
from firstfault._report.report import SCHEMA

_CODES = {
    **dict.fromkeys(("nan", "inf", "state"), "FF1101"),
    **dict.fromkeys(("names", "shape", "type"), "FF1102"),
    "weight": "FF1103",
}
_CHECKS = {
    "FF1101": "check that the model sent to the clients was itself valid",
    "FF1102": "check that the server and the clients build the same one, in the same types",
    "FF1103": "check that each client reports how many examples it trained on",
}
_SHOWN = 3


class Reason(str):
    """Why an update was rejected. `tensor` is the name of the tensor at fault, or its position as text."""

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
        return _CODES[self.kind]


@dataclass
class Outcome:
    """A round's result. Updates are known by their position among those given."""

    result: Any = field(repr=False)
    rejected: dict[int, Reason] = field(default_factory=dict)
    outliers: dict[int, str] = field(default_factory=dict)  # valid, and not left out for it
    notes: list[str] = field(default_factory=list)  # what could not be known
    selected: list[int] | None = None  # the updates that Krum chose

    @property
    def warnings(self) -> list[str]:
        return [f"update {position} is far from its peers: {text}" for position, text in self.outliers.items()]


@dataclass(frozen=True)
class Inspection:
    """One update's verdict, and its statistics over all tensors. `min`, `max` and `norm` cover finite values."""

    reason: Reason | None
    count: int
    nan: int
    inf: int
    min: float
    max: float
    norm: float


def nothing_to_aggregate(count: int, rejected: Mapping[int, Reason]) -> Fault:
    reasons = [f"update {position}: {reason}" for position, reason in sorted(rejected.items())[:_SHOWN]]
    if len(rejected) > _SHOWN:
        reasons.append(f"and {len(rejected) - _SHOWN:,} more")
    listed = f" ({'; '.join(reasons)})" if reasons else ""
    if count == 0:
        cause, fix = "There is no update to aggregate.", "Keep the previous model, and find out why no client answered."
    elif len(rejected) == count:
        cause = f"No valid update is left{listed}."
        fix = f"Keep the previous model, and {_CHECKS[rejected[0].code]}."
        if all(reason.kind == "state" for reason in rejected.values()):
            fix += " If the updates are changes to a model, pass deltas=True."
    else:
        cause = f"The weights of the valid updates add up to zero{listed}."
        fix = f"Keep the previous model, and {_CHECKS['FF1103']}."
    return _fault(Finding("FF1105", "dropped", cause, fix, "observed", phase="aggregate"), rejected)


def invalid_result(reason: Reason, rejected: Mapping[int, Reason]) -> Fault:
    kinds: dict[str, Kind] = {"nan": "nan", "inf": "inf"}
    cause = f"Every update that was used is valid, but the result is not: {reason}."
    fix = "Keep the previous model. With a server optimizer, lower its learning rate or momentum, or use a wider type."
    kind = kinds.get(reason.kind, "silent")
    return _fault(Finding("FF1104", kind, cause, fix, "observed", phase="aggregate", tensor=reason.tensor), rejected)


def _fault(finding: Finding, rejected: Mapping[int, Reason]) -> Fault:
    report = {
        "schema": SCHEMA,
        "verdict": "fault",
        "fault": asdict(finding),
        "rejected": dict(sorted(rejected.items())),
    }
    return Fault(f"fault[{finding.code}]: {finding.cause} {finding.fix}", report)
