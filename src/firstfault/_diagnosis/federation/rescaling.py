"""Measures each round on a framework's server, to tell whether its aggregation rescales the model."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from firstfault._base.catalogue import Message
from firstfault._base.source import Place, is_users
from firstfault._diagnosis.federation import growth
from firstfault._diagnosis.federation.growth import RoundNorms, Weights
from firstfault._diagnosis.federation.screening import Update
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._numeric.aggregation.round import inspect_update
from firstfault._runtime.session import Session
from firstfault._store.rounds import Arrays, Round

_MOST_SAMPLED = 64  # clients in a round


class RescalingCheck:
    """Warns of rescaling, and logs it for the report, as a client that then overflows is in another process."""

    def __init__(self, session: Session, tracker: RoundTracker) -> None:
        self._session, self._tracker = session, tracker
        self._rounds: collections.deque[RoundNorms] = collections.deque(maxlen=growth.MOST_ROUNDS)
        self._serial: int | None = None
        self._before: Weights | None = None
        self._smallest, self._largest = math.inf, 0.0
        self._updates: list[Weights] = []
        self._has_warned = False

    def add_updates(self, round: Round, updates: Sequence[Update]) -> None:
        """Take the norms of these updates, which have been screened."""
        if round.serial != self._serial:
            self._serial, self._before = round.serial, _weights_of(round.model or {})
            self._smallest, self._largest, self._updates = math.inf, 0.0, []
        if (before := self._before) is None:
            return
        for update in updates:
            if update.has_defect("nan", "inf") or not (own := _weights_of(update.arrays, update.statistics["norm"])):
                continue
            if len(self._updates) < _MOST_SAMPLED:
                self._updates.append(own)
            if own.is_version_of(before):
                self._smallest, self._largest = min(self._smallest, own.norm), max(self._largest, own.norm)
            else:  # it may be a change to the model, or a part of it
                self._smallest, self._largest = 0.0, max(self._largest, before.norm + own.norm)

    def add_result(self, round: Round, result: Arrays) -> None:
        """Measure the round's valid result, and decide whether the aggregation has rescaled the model."""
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
            self._tracker.note("inflated", growth.finding_of(inflating), round=round.number)
        if not self._has_warned and (finding := growth.warning_about(self._rounds)) is not None:
            self._has_warned = True
            message = Message("federation.since_round", round=finding.round, inner=finding.message)
            self._session.warn(message.code, message.cause, location=finding.location)


def _weights_of(arrays: Arrays, norm: float | None = None) -> Weights | None:
    """Measure arrays, from the same tensor whatever their order. The `norm` is computed unless it is given."""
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
