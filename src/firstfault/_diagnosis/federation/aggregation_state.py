"""One aggregation, from the arrival of its updates to its result, and which of them can be blamed for what."""

from __future__ import annotations

from dataclasses import dataclass, field

from firstfault._diagnosis.federation.screening import Update
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._store.rounds import Round


@dataclass
class AggregationState:
    round: Round
    updates: list[Update]
    strategy: str | None = None
    stock: bool = False  # the aggregation is the framework's own, so what it requires of an update is known
    guarded: bool = False
    all_read: bool = True
    # What was learned on the way.
    differences: bool = False  # the updates are changes to the model
    echoed: bool = False  # every update is the model that was sent
    delegated: bool = False  # a stock aggregation was called
    produced: bool = False  # and it gave a model
    reached: list[Update] = field(default_factory=list)  # the bad updates that it was given
    decided: bool = False

    @property
    def bad(self) -> list[Update]:
        return [update for update in self.updates if update.reason is not None]

    def is_clearly_bad(self, update: Update) -> bool:
        """A strategy of the user's may take parts of a model, or differences, in which a variance can be negative."""
        return update.reason is not None and (self.stock or update.reason.kind in ("nan", "inf", "weight"))

    def behind(self, result: Reason) -> list[Update]:
        """The updates that explain an invalid result."""
        if result.kind != "state":
            return _of_kind(self.bad, "nan", "inf") or _of_kind(self.reached, "weight")
        return _of_kind(self.bad, "state") or self.distorting()

    def distorting(self) -> list[Update]:
        """Those that spoil a result even when it looks valid."""
        return _of_kind(self.reached, "names", "shape", "weight")

    def left_model_alone(self, *, returned: bool) -> bool:
        """A strategy of the user's may keep a model elsewhere."""
        known = self.delegated or not self.round.having("answered")
        return bool(self.round.turns) and known and (self.echoed or not (returned or self.produced))


def _of_kind(updates: list[Update], *kinds: str) -> list[Update]:
    return [update for update in updates if update.reason and update.reason.kind in kinds]
