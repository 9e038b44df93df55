"""Measures each round on a framework's server, to tell whether its aggregation rescales the model."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from firstfault._base.source import Place, is_users
from firstfault._diagnosis.federation import growth
from firstfault._diagnosis.federation.growth import RoundNorms, Weights
from firstfault._numeric.aggregation.round import inspect_update
from firstfault._store.serialize import describe

if TYPE_CHECKING:
    from firstfault._diagnosis.federation.screening import Update
    from firstfault._diagnosis.federation.tracker import RoundTracker
    from firstfault._runtime.session import Session
    from firstfault._store.rounds import Arrays, Round

_MOST_BYTES = 8 * 1024
_MOST_SAMPLED = 64  # clients in a round


class RescalingCheck:
    """A client that overflows is in another process, so the report decides, from what this leaves in the ledger."""

    def __init__(self, session: Session, register: RoundTracker) -> None:
        self._session, self._register = session, register
        self._rounds: collections.deque[RoundNorms] = collections.deque(maxlen=growth.MOST_ROUNDS)
        self._serial: int | None = None
        self._before: Weights | None = None
        self._smallest, self._largest = math.inf, 0.0
        self._updates: list[Weights] = []
        self._has_warned = False

    def received(self, round: Round, updates: Sequence[Update]) -> None:
        """Take the norms of these updates, which have been screened."""
        if round.serial != self._serial:
            self._serial, self._before = round.serial, _weights_of(round.model or {})
            self._smallest, self._largest, self._updates = math.inf, 0.0, []
        if (before := self._before) is None:
            return
        for update in (update for update in updates if update.statistics and not update.is_poison):
            assert update.statistics is not None
            if (own := _weights_of(update.arrays, update.statistics["norm"])) is None:
                continue
            norm = own.norm
            if len(self._updates) < _MOST_SAMPLED:
                self._updates.append(own)
            if own.is_version_of(before):
                self._smallest, self._largest = min(self._smallest, norm), max(self._largest, norm)
            else:  # it may be a change to the model, or a part of it
                self._smallest, self._largest = 0.0, max(self._largest, before.norm + norm)

    def aggregated(self, round: Round, result: Arrays) -> None:
        """Judge the round's valid result."""
        before, self._before = self._before, None
        if round.serial != self._serial or before is None or not self._largest or not round.result:
            return
        if (after := _weights_of(result, norm=round.result["norm"])) is None or after.shape != before.shape:
            return
        stack = [frame for frame in Place.here().stack if is_users(frame.file)]
        place = Place(round.aggregator + stack, {"round": round.number})
        norms = before.norm, self._smallest, self._largest, after.norm
        is_noise = growth.is_noise(before, after, self._updates)
        self._rounds.append(RoundNorms(*norms, before.cosine(after), place, round=round.number, is_noise=is_noise))
        if inflating := growth.inflating_rounds(self._rounds):
            fault = describe(growth.finding_of(inflating), self._session.started, _MOST_BYTES)
            self._register.note({"type": "inflated", "round": round.number, "origin": fault})
        if not self._has_warned and (finding := growth.warning_about(self._rounds)) is not None:
            self._has_warned = True
            self._session.warn(finding.code, f"From round {finding.round}: {finding.cause}", location=finding.location)


def _weights_of(arrays: Arrays, norm: float | None = None) -> Weights | None:
    """Sample the same tensor whatever the order of the arrays. The `norm` is computed unless it is given."""
    floats = [arrays[name] for name in sorted(arrays) if arrays[name].dtype.kind == "f"]
    if not floats:
        return None
    if norm is None:
        norm = inspect_update(arrays).norm
    # A counter such as `num_batches_tracked` can outweigh all the weights.
    counters = math.hypot(*filter(math.isfinite, (abs(array.item()) for array in arrays.values() if array.size == 1)))
    if counters < norm and any(array.size > 1 for array in floats):
        norm *= math.sqrt(1 - (counters / norm) ** 2)
    return Weights.of(norm, floats[growth.position_to_sample(floats)])
