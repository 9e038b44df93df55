"""Validates a federation's rounds on the server.

A program may deal with a bad update itself, so one is a fault only once it has done damage.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation import causes, screening
from firstfault._diagnosis.federation.causes import bad_update
from firstfault._diagnosis.federation.policy import FederationPolicy
from firstfault._diagnosis.federation.rescaling import RescalingCheck
from firstfault._diagnosis.federation.screening import Update
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import find_outliers
from firstfault._runtime.session import Session
from firstfault._store.rounds import Arrays, Round, Stage

_DISTORTING = ("names", "shape", "weight")  # the defects that spoil a result even when it looks valid


@dataclass
class AggregationState:
    """Holds what is known of one aggregation, from the arrival of its updates to its result."""

    round: Round
    updates: list[Update]
    strategy: str | None = None
    stock: bool = False  # the aggregation is the framework's own, so what it requires of an update is known
    guarded: bool = False
    all_read: bool = True
    differences: bool = False  # the updates are changes to the model
    echoed: bool = False  # every update is the model that was sent
    delegated: bool = False  # a stock aggregation was called
    produced: bool = False  # and it gave a model
    reached: list[Update] = field(default_factory=list)  # the bad updates that it was given
    decided: bool = False

    def is_clearly_bad(self, update: Update) -> bool:
        """Return whether this strategy cannot use the update. One of the user's may take parts or differences."""
        return update.reason is not None and (self.stock or update.has_defect("nan", "inf", "weight"))

    def behind(self, result: Reason) -> list[Update]:
        """Return the updates that explain an invalid result."""
        if result.kind != "state":
            return _having(self.updates, "nan", "inf") or _having(self.reached, "weight")
        return _having(self.updates, "state") or _having(self.reached, *_DISTORTING)

    def left_model_alone(self, *, returned: bool) -> bool:
        """Return whether the model is known to be unchanged. A strategy of the user's may keep one elsewhere."""
        known = self.delegated or not self.round.having("answered")
        return bool(self.round.turns) and known and (self.echoed or not (returned or self.produced))


class RoundValidator:
    """Checks each round's updates and result, as a framework's hooks report them."""

    def __init__(self, session: Session, framework: str) -> None:
        self.session = session
        self.tracker = RoundTracker(session, framework)
        self.policy = FederationPolicy(session)
        self._forget_training()

    def _forget_training(self) -> None:
        self._last: Round | None = None
        self._rescaling = RescalingCheck(self.session, self.tracker)
        self._is_valid = True  # the model that the clients are given
        self._had_arrays = False
        self._accepted: set[str] = set()  # tensors whose faults the user's rules accept
        # Rounds in all; those known to have left the model as it was; and of them, those in which no client changed it.
        self._rounds = self._idle = self._echoes = 0
        self._deferred: AggregationState | None = None
        self._unseen = False  # the program aggregated the last round without its strategy

    def next_number(self, stage: Stage) -> int:
        """Return the number of a round for which the program states none."""
        return (self._last.number if self._last else 0) + (stage == "train")

    def open(self, number: int, stage: Stage, model: Arrays | None, *, managed: bool = True) -> Round:
        """Begin a round. Its model is checked if it is the first, or the result of a deferred aggregation."""
        self.close()
        state, self._deferred = self._deferred, None
        if state and model and model.keys() - self._accepted == set(state.round.model or ()) - self._accepted:
            self.conclude(state, model)
        if stage != "train":
            return self.tracker.open(number, stage, managed=managed)
        first, round = self._last is None, self.tracker.open(number, stage, model, managed=managed)
        self._last, round.unseen = round, self._unseen or not managed
        self._had_arrays |= bool(model)
        self._rounds += 1
        if first and model:
            self._check_model(model, model, lambda reason: causes.finding("bad_start", round, None, reason))
        return round

    def close(self) -> None:
        """End the open round, whether or not it has been aggregated, and report its absent clients."""
        round, self.tracker.round = self.tracker.round, None
        if round is None or not round.managed:
            return
        if round.stage == "train" and round.having("answered") and round.outcome is None:
            self._unseen = True
            self._deferred = self._deferred or AggregationState(round, [], all_read=False)
        self.policy.report_absent(round)

    def receive(self, state: AggregationState) -> None:
        """Check a round's updates. Under skip, the bad ones are taken out of `state.updates`."""
        round, updates = state.round, state.updates
        model = self._without_accepted(round.model or {})
        for update in updates:
            update.arrays = self._without_accepted(update.arrays)
        screening.screen(updates, model or None)
        state.differences = 2 * len(_having(updates, "state")) > len(updates)  # most hold a negative variance
        if state.differences:
            screening.screen(updates, model or None, deltas=True)
        turns = [self.tracker.turn_of(round, update.node) for update in updates]
        for update, turn in zip(updates, turns, strict=True):
            turn.weight, turn.update = update.weight, update.statistics
            if self._is_valid and state.is_clearly_bad(update):
                turn.reject(str(update.reason))
            self._had_arrays |= bool(update.arrays)
        if self._idle == self._rounds - 1 and updates and len(updates) == len(round.having("answered")):
            state.echoed = all(screening.holds_same_values(update.arrays, model) for update in updates)
        self._rescaling.add_updates(round, updates)
        self.tracker.write(round, turns)
        self.policy.report_absent(round)
        self._warn_of_outliers(state)
        if self.session.policy == "skip" and self._is_valid and not state.guarded:
            bad = filter(state.is_clearly_bad, updates)
            dropped = {update.node for update in bad if self.policy.handle(bad_update(round, [update]), droppable=True)}
            state.updates = [update for update in updates if update.node not in dropped]

    def conclude(self, state: AggregationState, result: Arrays | None, *, returned: bool = True) -> None:
        """Check an aggregation's result, which is None if nothing was `returned` or if it cannot be read."""
        round = state.round
        differences = state.differences and (state.stock or (state.guarded and state.delegated))
        checked = self._without_accepted(result or {})
        reason, round.result = screening.check(checked, round.model, deltas=differences) if checked else (None, None)
        round.outcome = "invalid" if reason else "aggregated" if returned else "nothing"
        self.tracker.write(round)
        if result and not reason:
            self._rescaling.add_result(round, result)
        if state.strategy is not None:
            self._unseen, self._deferred = False, None
        if state.decided or not self._is_valid:
            return
        state.decided = True
        if state.left_model_alone(returned=returned):
            self._idle, self._echoes = self._idle + 1, self._echoes + returned
        if reason:
            self._check_model(checked, round.model, lambda reason: _explain_result(state, reason), differences)
        elif returned and (distorting := _having(state.reached, *_DISTORTING)):
            self.policy.handle(bad_update(round, distorting))
        elif not returned and round.turns and self._had_arrays and (state.stock or not round.having("answered")):
            self.policy.handle(causes.nothing(round, state.strategy), droppable=True)
        else:
            self._warn_of_survived(state)

    def defer(self, state: AggregationState, *, tests_for_nan: bool) -> None:
        """Keep an aggregation that the program makes unseen. The model that it sends out next is the result."""
        earlier = self._deferred
        if earlier is not None and earlier.round is state.round:
            state.updates, state.decided = [*earlier.updates, *state.updates], earlier.decided
        self._deferred = state if state.updates else None
        for update in state.updates:
            update.arrays = {}
        if state.decided or not self._is_valid:
            return
        if (non_finite := _having(state.updates, "nan", "inf")) and not tests_for_nan:
            state.decided = True
            self.policy.handle(bad_update(state.round, non_finite))
        else:
            self._warn_of_survived(state)

    def explain_error(self, state: AggregationState, error: BaseException) -> None:
        """Report the updates, if any, that made the aggregation raise."""
        state.round.outcome = "nothing"
        self.tracker.write(state.round)
        if not state.decided and (finding := _blame_updates_or_weights(state, state.reached)):
            finding.notes.insert(0, f"it made the aggregation raise {type(error).__name__}: {str(error)[:200]}")
            self.policy.handle(finding, fatal=True)

    def report_left_out(self, state: AggregationState, reasons: Mapping[str, Reason]) -> None:
        """Report the updates that the program's guard has left out. `reasons` is by node."""
        round = state.round
        state.updates = [update for update in state.updates if update.node not in reasons]
        turns = [self.tracker.turn_of(round, node) for node in reasons]
        for turn in turns:
            turn.reject(reasons[turn.node])
            self.policy.report_averted(causes.finding("left_out", round, turn, reasons[turn.node]))
        self.tracker.write(round, turns)

    def finish(self, *, empty: bool) -> None:
        """End a training that has run all its rounds. It is a fault if none changed the model."""
        self.close()
        last, echoed, untrained = self._last, self._echoes > 0, self._had_arrays and self._idle == self._rounds
        self.reset()
        if last is not None and untrained:
            self.policy.handle(causes.finding("echoed" if echoed else "untrained", last, empty=empty))

    def reset(self) -> None:
        """Forget the training so far, with no further check."""
        self.tracker.finish()
        self._forget_training()

    def _check_model(
        self, arrays: Arrays, before: Arrays | None, explain: Callable[[Reason], Finding], differences: bool = False
    ) -> None:
        """Report the first invalid tensor. One that the user's rules accept must not hide the others, now or later."""
        while (rest := self._without_accepted(arrays)) and (
            reason := screening.check(rest, before, deltas=differences)[0]
        ):
            finding = explain(reason)
            if reason.tensor is None or not self.session.ignores(finding):
                self._is_valid = False
                self.policy.handle(finding)
                return
            self._accepted.add(reason.tensor)

    def _without_accepted(self, arrays: Arrays) -> Arrays:
        return {name: array for name, array in arrays.items() if name not in self._accepted}

    def _warn_of_survived(self, state: AggregationState) -> None:
        for update in state.updates:
            if update.reason and (turn := state.round.turns[update.node]).status == "rejected":
                facts = {"code": update.reason.code, "client": turn.client, "reason": turn.reason}
                self.policy.warn_once(Message("federation.survived", round=state.round.number, **facts), turn.node)

    def _warn_of_outliers(self, state: AggregationState) -> None:
        good = [update for update in state.updates if update.reason is None and update.arrays]
        if len({(update.layout, frozenset((n, a.dtype) for n, a in update.arrays.items())) for update in good}) != 1:
            return
        weights = [1 if update.weight is None else update.weight for update in good]
        found = find_outliers([update.arrays for update in good], weights=weights, deltas=state.differences)
        for position, distance in found.items():
            turn = state.round.turns[good[position].node]
            message = Message("federation.outlier", client=turn.client, round=state.round.number, distance=distance)
            self.policy.warn_once(message, turn.node)


def _having(updates: list[Update], *defects: str) -> list[Update]:
    return [update for update in updates if update.has_defect(*defects)]


def _explain_result(state: AggregationState, reason: Reason) -> Finding:
    blamed = _blame_updates_or_weights(state, state.behind(reason))
    key = "bad_result" if state.all_read else "bad_result_unchecked"
    return blamed or causes.finding(key, state.round, None, reason, strategy=state.strategy)


def _blame_updates_or_weights(state: AggregationState, bad: Sequence[Update]) -> Finding | None:
    if bad:
        return bad_update(state.round, bad)
    weightless = state.updates and all(update.weight == 0 for update in state.updates)
    return causes.finding("weightless", state.round, kind="nan") if weightless else None
