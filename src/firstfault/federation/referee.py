"""Judges a federation's rounds on the server, and applies the run's policy.

A program may deal with a bad update itself, so one is a fault only once it has done damage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from firstfault.aggregation import Reason, find_outliers
from firstfault.federation import causes, screening
from firstfault.federation.register import Register
from firstfault.federation.rounds import ABSENT, Arrays, Round, Stage, Turn
from firstfault.federation.screening import Update

if TYPE_CHECKING:
    from firstfault.findings import Finding
    from firstfault.session import Session


@dataclass
class Hearing:
    """One aggregation, from the arrival of its updates to its result."""

    round: Round
    updates: list[Update]
    strategy: str | None
    stock: bool  # the aggregation is the framework's own, so what it requires of an update is known
    reached: list[Update] = field(default_factory=list)  # the bad updates that a stock aggregation was given
    delegated: bool = False  # a stock aggregation was called
    echoed: bool = False  # every update is the model that was sent
    decided: bool = False

    @property
    def bad(self) -> list[Update]:
        return [update for update in self.updates if update.reason is not None]


class Referee:
    def __init__(self, session: Session, framework: str) -> None:
        self.session = session
        self.register = Register(session, framework)
        self._warned: set[tuple[str, str | None]] = set()
        self.begin()

    def begin(self) -> None:
        self._last: Round | None = None
        self._sound = True  # whether the model that the clients are given is valid
        self._had_arrays = False
        # Rounds in all; those known to have left the model as it was; and of them, those in which no client changed it.
        self._rounds = self._idle = self._echoes = 0
        self._adjourned: Hearing | None = None

    def next_number(self, stage: Stage) -> int:
        return (self._last.number if self._last else 0) + (stage == "train")

    def open_training(self, number: int, model: Arrays | None, *, managed: bool = True) -> Round:
        first = self._last is None
        self._last = round = self.register.open(number, "train", model, managed=managed)
        self._had_arrays |= bool(model)
        self._rounds += 1
        if first and model and (reason := screening.check(model, model)[0]):
            self._sound = False
            self.convict(causes.bad_start(round, reason))
        return round

    def call_roll(self, round: Round) -> None:
        """Report the clients whose work did not arrive."""
        for status in ABSENT:
            turns = [turn for turn in round.having(status) if not turn.told]
            if not turns or (status == "lost" and round.having("died", "stopped")):
                continue
            turns.sort(key=lambda turn: -(turn.ran or 0) if status == "late" else turn.asked + (turn.seconds or 0))
            for turn in turns:
                turn.told = True
            finding = causes.absent(round, turns)
            if round.stage == "train":
                self.convict(finding, droppable=True)
            else:
                self._warn_once(finding.code, None, f"In the evaluation of round {round.number}: {finding.cause}")
        for turn in round.having("rejected"):
            if not turn.told:
                turn.told = True
                self._avert(causes.withheld(round, turn), turn)

    def receive(
        self, round: Round, updates: list[Update], strategy: str | None, *, stock: bool, guarded: bool = False
    ) -> Hearing:
        """Under skip, the hearing's updates are those that are to be aggregated."""
        hearing = Hearing(round, updates, strategy, stock)
        screening.screen(updates, round.model)
        turns = [self.register.turn_of(round, update.node) for update in updates]
        for update, turn in zip(updates, turns, strict=True):
            turn.weight, turn.update = update.weight, update.statistics
            if self._sound and self._is_clearly_bad(update, hearing):
                turn.status, turn.reason, turn.told = "rejected", str(update.reason), True
            self._had_arrays |= bool(update.arrays)
        if self._idle == self._rounds - 1 and len(updates) == len(round.having("answered")):
            hearing.echoed = all(screening.holds_same_values(each.arrays, round.model or {}) for each in updates)
        self.register.write(round, turns)
        self.call_roll(round)
        self._name_outliers(hearing)
        if self.session.policy == "skip" and self._sound and not guarded:
            dropped = [each for each in hearing.bad if self._is_clearly_bad(each, hearing) and self._drop(round, each)]
            hearing.updates = [each for each in updates if not any(each is other for other in dropped)]
        return hearing

    def conclude(self, hearing: Hearing, result: Arrays | None, *, returned: bool = True) -> None:
        """`result` is None if nothing was `returned`, or if it cannot be read."""
        round = hearing.round
        reason, round.result = screening.check(result, round.model) if result else (None, None)
        round.outcome = "invalid" if reason else "aggregated" if returned else "nothing"
        known = hearing.delegated or not round.having("answered")  # a strategy of the user's may keep a model elsewhere
        if not hearing.decided and round.turns and known and (hearing.echoed or not returned):
            self._idle, self._echoes = self._idle + 1, self._echoes + returned
        self.register.write(round)
        if hearing.decided or not self._sound:
            return
        hearing.decided, self._sound = True, reason is None
        if reason:
            culprits = [each for each in hearing.bad if each.is_poison] or hearing.reached
            odd = [each for each in hearing.bad if each.reason and each.reason.kind != "names"]
            culprits = culprits or (odd if 2 * len(odd) < len(hearing.updates) else [])  # else they are differences
            self.convict(self._blame(hearing, culprits) or causes.bad_result(round, reason, hearing.strategy))
        elif returned and (culprits := [each for each in hearing.reached if not each.is_poison]):
            self.convict(self.accuse(round, culprits))
        elif not returned and round.turns and (hearing.stock or not round.having("answered")):
            self.convict(causes.nothing(round, hearing.strategy or "The server"), droppable=True)
        else:
            self.excuse(hearing)

    def adjourn(self, hearing: Hearing, *, careful: bool) -> None:
        """The program will aggregate in a way that is not seen. It is `careful` if it looks for NaN itself."""
        earlier = self._adjourned
        if earlier is not None and earlier.round is hearing.round:
            hearing.updates = [*earlier.updates, *hearing.updates]
        self._adjourned = hearing
        for update in hearing.updates:
            update.arrays = {}
        if (poison := [each for each in hearing.bad if each.is_poison]) and self._sound and not careful:
            hearing.decided = True
            self.convict(self.accuse(hearing.round, poison))
        elif not hearing.decided:
            self.excuse(hearing)

    def see_next_model(self, model: Arrays | None) -> None:
        """What is sent out after an adjourned hearing is its result."""
        hearing, self._adjourned = self._adjourned, None
        if hearing and hearing.updates and model and model.keys() == (hearing.round.model or {}).keys():
            self.conclude(hearing, model)

    def failed(self, hearing: Hearing, error: Exception) -> None:
        """The aggregation raised."""
        hearing.round.outcome = "nothing"
        self.register.write(hearing.round)
        if not hearing.decided and (finding := self._blame(hearing, hearing.reached)):
            finding.notes.insert(0, f"it made the aggregation raise {type(error).__name__}: {str(error)[:200]}")
            self.convict(finding, fatal=True)

    def left_out(self, hearing: Hearing, reasons: Mapping[str, Reason]) -> None:
        """By the program's guard. `reasons` is by node."""
        round = hearing.round
        hearing.updates = [update for update in hearing.updates if update.node not in reasons]
        turns = [self.register.turn_of(round, node) for node in reasons]
        for turn in turns:
            turn.status, turn.reason, turn.told = "rejected", str(reasons[turn.node]), True
            self._avert(causes.left_out(round, turn, reasons[turn.node]), turn)
        self.register.write(round, turns)

    def excuse(self, hearing: Hearing) -> None:
        round = hearing.round
        for update in hearing.bad:
            if update.reason and (turn := round.turns[update.node]).status == "rejected":
                message = f"Client {turn.client} sent a bad update in round {round.number}, and the run went on"
                self._warn_once(update.reason.code, turn, f"{message}: {turn.reason}")

    def accuse(self, round: Round, updates: Sequence[Update]) -> Finding:
        turns = [round.turns[update.node] for update in updates]
        assert updates[0].reason is not None
        return causes.bad_update(round, turns[0], updates[0].reason, turns[1:])

    def finish(self, *, empty: bool) -> None:
        """A training has run all its rounds."""
        last, echoed, untrained = self._last, self._echoes > 0, self._had_arrays and self._idle == self._rounds
        self.end()
        if last is not None and untrained:
            self.convict(causes.untrained(last, empty=empty, echoed=echoed))

    def end(self) -> None:
        self.register.finish()
        self.begin()

    def convict(self, finding: Finding, *, droppable: bool = False, fatal: bool = False) -> bool:
        """True if it is skipped. Raises if the run is to stop."""
        session = self.session
        if session.ignores(finding):
            return False
        if session.policy == "skip" and droppable and session.skips < session.max_skips:
            session.skipped(finding)
            return True
        session.fault(finding, fatal=fatal)
        return False

    def _blame(self, hearing: Hearing, culprits: Sequence[Update]) -> Finding | None:
        if culprits:
            return self.accuse(hearing.round, culprits)
        weightless = hearing.updates and all(update.weight == 0 for update in hearing.updates)
        return causes.weightless(hearing.round) if weightless else None

    def _drop(self, round: Round, update: Update) -> bool:
        return self.convict(self.accuse(round, [update]), droppable=True)

    @staticmethod
    def _is_clearly_bad(update: Update, hearing: Hearing) -> bool:
        """A strategy of the user's may take parts of a model, or differences, in which a variance can be negative."""
        return update.reason is not None and (hearing.stock or update.is_poison or update.reason.kind == "weight")

    def _name_outliers(self, hearing: Hearing) -> None:
        round = hearing.round
        good = [update for update in hearing.updates if update.reason is None]
        types = {frozenset((name, each.shape, each.dtype) for name, each in update.arrays.items()) for update in good}
        if len(types) == 1:
            for position, text in find_outliers([update.arrays for update in good]).items():
                turn = round.turns[good[position].node]
                self._warn_once("FF1110", turn, f"Client {turn.client}, in round {round.number}: {text}")

    def _avert(self, finding: Finding, turn: Turn) -> None:
        if not self.session.ignores(finding):
            self.session.averted(finding, repeated=(finding.code, turn.node) in self._warned)
            self._warned.add((finding.code, turn.node))

    def _warn_once(self, code: str, turn: Turn | None, message: str) -> None:
        if (key := (code, turn.node if turn else None)) not in self._warned:
            self._warned.add(key)
            self.session.warn(code, message)
