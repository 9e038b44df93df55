"""Judges a federation's rounds on the server.

A program may deal with a bad update itself, so one is a fault only once it has done damage.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from firstfault._diagnosis.federation import causes, screening
from firstfault._diagnosis.federation.aggregation_state import AggregationState
from firstfault._diagnosis.federation.policy import FederationPolicy
from firstfault._diagnosis.federation.rescaling import RescalingCheck
from firstfault._diagnosis.federation.screening import Update
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import find_outliers
from firstfault._store.rounds import Arrays, Round, Stage

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session


class RoundValidator:
    def __init__(self, session: Session, framework: str) -> None:
        self.session = session
        self.register = RoundTracker(session, framework)
        self.verdicts = FederationPolicy(session)
        self._begin()

    def _begin(self) -> None:
        self._last: Round | None = None
        self._rescaling = RescalingCheck(self.session, self.register)
        self._sound = True  # whether the model that the clients are given is valid
        self._had_arrays = False
        self._accepted: set[str] = set()  # tensors whose faults the user's rules accept
        # Rounds in all; those known to have left the model as it was; and of them, those in which no client changed it.
        self._rounds = self._idle = self._echoes = 0
        self._adjourned: AggregationState | None = None
        self._unseen = False  # the program aggregated the last round without its strategy

    def next_number(self, stage: Stage) -> int:
        return (self._last.number if self._last else 0) + (stage == "train")

    def open(self, number: int, stage: Stage, model: Arrays | None, *, managed: bool = True) -> Round:
        self.close()
        hearing, self._adjourned = self._adjourned, None
        if hearing and model and self._without_accepted(model).keys() == self._names_in(hearing.round):
            self.conclude(hearing, model)
        if stage != "train":
            return self.register.open(number, stage, managed=managed)
        first, round = self._last is None, self.register.open(number, stage, model, managed=managed)
        self._last, round.unseen = round, self._unseen or not managed
        self._had_arrays |= bool(model)
        self._rounds += 1
        if first and model:
            self._judge_model(model, model, lambda reason: causes.bad_start(round, reason))
        return round

    def close(self) -> None:
        """The program has moved on, whether or not it has had this round aggregated."""
        round, self.register.round = self.register.round, None
        if round is None or not round.managed:
            return
        if round.stage == "train" and round.having("answered") and round.outcome is None:
            self._unseen = True
            self._adjourned = self._adjourned or AggregationState(round, [], all_read=False)
        self.verdicts.call_roll(round)

    def receive(self, hearing: AggregationState) -> None:
        """Under skip, the hearing is left with the updates that are to be aggregated."""
        round, updates = hearing.round, hearing.updates
        model = self._without_accepted(round.model or {})
        for update in updates:
            update.arrays = self._without_accepted(update.arrays)
        hearing.differences = screening.screen_models_or_differences(updates, model or None)
        turns = [self.register.turn_of(round, update.node) for update in updates]
        for update, turn in zip(updates, turns, strict=True):
            turn.weight, turn.update = update.weight, update.statistics
            if self._sound and hearing.is_clearly_bad(update):
                turn.status, turn.reason, turn.told = "rejected", str(update.reason), True
            self._had_arrays |= bool(update.arrays)
        if self._idle == self._rounds - 1 and updates and len(updates) == len(round.having("answered")):
            hearing.echoed = all(screening.holds_same_values(each.arrays, model) for each in updates)
        self._rescaling.received(round, updates)
        self.register.write(round, turns)
        self.verdicts.call_roll(round)
        self._name_outliers(hearing)
        if self.session.policy == "skip" and self._sound and not hearing.guarded:
            dropped = {each.node for each in filter(hearing.is_clearly_bad, updates) if self._drop(round, each)}
            hearing.updates = [each for each in updates if each.node not in dropped]

    def conclude(self, hearing: AggregationState, result: Arrays | None, *, returned: bool = True) -> None:
        """`result` is None if nothing was `returned`, or if it cannot be read."""
        round = hearing.round
        differences = hearing.differences and (hearing.stock or (hearing.guarded and hearing.delegated))
        checked = self._without_accepted(result or {})
        reason, round.result = screening.check(checked, round.model, deltas=differences) if checked else (None, None)
        round.outcome = "invalid" if reason else "aggregated" if returned else "nothing"
        self.register.write(round)
        if result and not reason:
            self._rescaling.aggregated(round, result)
        if hearing.strategy is not None:
            self._unseen, self._adjourned = False, None
        if hearing.decided or not self._sound:
            return
        hearing.decided = True
        if hearing.left_model_alone(returned=returned):
            self._idle, self._echoes = self._idle + 1, self._echoes + returned
        if reason:
            self._judge_model(checked, round.model, lambda reason: self._explain(hearing, reason), differences)
        elif returned and (culprits := hearing.distorting()):
            self.verdicts.convict(self._accuse(round, culprits))
        elif not returned and round.turns and self._had_arrays and (hearing.stock or not round.having("answered")):
            self.verdicts.convict(causes.nothing(round, hearing.strategy or "The server"), droppable=True)
        else:
            self._excuse(hearing)

    def adjourn(self, hearing: AggregationState, *, careful: bool) -> None:
        """The program will aggregate in a way that is not seen, and what it sends out next is the result.

        It is `careful` if it looks for NaN itself.
        """
        earlier = self._adjourned
        if earlier is not None and earlier.round is hearing.round:
            hearing.updates, hearing.decided = [*earlier.updates, *hearing.updates], earlier.decided
        self._adjourned = hearing if hearing.updates else None
        for update in hearing.updates:
            update.arrays = {}
        if hearing.decided or not self._sound:
            return
        if (poison := [each for each in hearing.bad if each.is_poison]) and not careful:
            hearing.decided = True
            self.verdicts.convict(self._accuse(hearing.round, poison))
        else:
            self._excuse(hearing)

    def failed(self, hearing: AggregationState, error: Exception) -> None:
        """The aggregation raised."""
        hearing.round.outcome = "nothing"
        self.register.write(hearing.round)
        if not hearing.decided and (finding := self._blame(hearing, hearing.reached)):
            finding.notes.insert(0, f"it made the aggregation raise {type(error).__name__}: {str(error)[:200]}")
            self.verdicts.convict(finding, fatal=True)

    def left_out(self, hearing: AggregationState, reasons: Mapping[str, Reason]) -> None:
        """By the program's guard. `reasons` is by node."""
        round = hearing.round
        hearing.updates = [update for update in hearing.updates if update.node not in reasons]
        turns = [self.register.turn_of(round, node) for node in reasons]
        for turn in turns:
            turn.status, turn.reason, turn.told = "rejected", str(reasons[turn.node]), True
            self.verdicts.avert(causes.left_out(round, turn, reasons[turn.node]), turn)
        self.register.write(round, turns)

    def finish(self, *, empty: bool) -> None:
        """A training has run all its rounds."""
        self.close()
        last, echoed, untrained = self._last, self._echoes > 0, self._had_arrays and self._idle == self._rounds
        self.end()
        if last is not None and untrained:
            self.verdicts.convict(causes.untrained(last, empty=empty, echoed=echoed))

    def end(self) -> None:
        self.register.finish()
        self._begin()

    def _judge_model(
        self, arrays: Arrays, before: Arrays | None, explain: Callable[[Reason], Finding], differences: bool = False
    ) -> None:
        """A tensor that the user accepts must not hide the others, now or in any later round."""
        while (rest := self._without_accepted(arrays)) and (
            reason := screening.check(rest, before, deltas=differences)[0]
        ):
            finding = explain(reason)
            if reason.tensor is None or not self.session.ignores(finding):
                self._sound = False
                self.verdicts.convict(finding)
                return
            self._accepted.add(reason.tensor)

    def _without_accepted(self, arrays: Arrays) -> Arrays:
        return {name: array for name, array in arrays.items() if name not in self._accepted}

    def _names_in(self, round: Round) -> set[str]:
        return set(round.model or ()) - self._accepted

    def _explain(self, hearing: AggregationState, reason: Reason) -> Finding:
        blamed = self._blame(hearing, hearing.behind(reason))
        return blamed or causes.bad_result(hearing.round, reason, hearing.strategy, all_read=hearing.all_read)

    def _blame(self, hearing: AggregationState, culprits: Sequence[Update]) -> Finding | None:
        if culprits:
            return self._accuse(hearing.round, culprits)
        weightless = hearing.updates and all(update.weight == 0 for update in hearing.updates)
        return causes.weightless(hearing.round) if weightless else None

    @staticmethod
    def _accuse(round: Round, updates: Sequence[Update]) -> Finding:
        turns = [round.turns[update.node] for update in updates]
        assert updates[0].reason is not None
        return causes.bad_update(round, turns[0], updates[0].reason, turns[1:])

    def _drop(self, round: Round, update: Update) -> bool:
        return self.verdicts.convict(self._accuse(round, [update]), droppable=True)

    def _excuse(self, hearing: AggregationState) -> None:
        round = hearing.round
        for update in hearing.bad:
            if update.reason and (turn := round.turns[update.node]).status == "rejected":
                message = f"Client {turn.client} sent a bad update in round {round.number}, and the run went on"
                self.verdicts.warn_once(update.reason.code, turn, f"{message}: {turn.reason}")

    def _name_outliers(self, hearing: AggregationState) -> None:
        round = hearing.round
        good = [update for update in hearing.updates if update.reason is None and update.arrays]
        types = {frozenset((name, each.shape, each.dtype) for name, each in update.arrays.items()) for update in good}
        if len(types) != 1:
            return
        weights = [1 if update.weight is None else update.weight for update in good]
        found = find_outliers([update.arrays for update in good], weights=weights, deltas=hearing.differences)
        for position, text in found.items():
            turn = round.turns[good[position].node]
            self.verdicts.warn_once("FF1110", turn, f"Client {turn.client}, in round {round.number}: {text}")
