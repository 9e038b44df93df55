"""One call of a strategy's aggregation, with the calls of other strategies that it makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._diagnosis.federation import causes, screening
from firstfault._diagnosis.federation.aggregation_state import AggregationState
from firstfault._diagnosis.federation.carefulness import server_tests_for_nan
from firstfault._integrations.flower import records, state
from firstfault._integrations.flower.state import Function
from firstfault._store.rounds import Arrays


class Aggregation:
    """Updates are read before the strategy has them, because some strategies empty or change them."""

    def __init__(self, strategy: Any, method: Function, number: int, replies: Iterable[Any]) -> None:
        self._referee = referee = state.referee()
        round = referee.register.round
        if round is None or round.stage != "train":
            round = referee.open(number, "train", None)
        if (code := getattr(method, "__code__", None)) is not None and source.is_users(code.co_filename):
            round.aggregator = [Frame(code.co_name, code.co_filename, code.co_firstlineno)]
        pairs = records.paired(replies, strategy)
        updates = [update for _, update in pairs if update is not None]
        self._names = records.names_for(updates)
        round.model = round.model and records.renamed(round.model, self._names)
        for update in updates:
            update.arrays = records.renamed(update.arrays, self._names)
        self._layouts = {update.node: update.layout for update in updates}
        layers = records.layers(strategy)
        self._guards = [(each, len(each.rejected)) for each in layers if hasattr(each, "_firstfault")]
        self._hearing = hearing = AggregationState(
            round, updates, type(layers[-1]).__name__, guarded=bool(self._guards)
        )
        hearing.stock = _is_stock(method) and not hearing.guarded
        hearing.all_read = not any(update is None and records.is_unreadable(reply) for reply, update in pairs)
        if not hearing.all_read:
            referee.session.unwatched("the values of updates that are not plain NumPy arrays")
        referee.receive(hearing)
        self.replies = replies
        if len(hearing.updates) < len(updates):
            kept = {update.node for update in hearing.updates}
            self.replies = [reply for reply, update in pairs if update is None or update.node in kept]
        # Whole updates would stay in memory while a strategy frees them one by one.
        for update in updates:
            update.arrays = {}

    def enter(self, strategy: Any, method: Function, replies: Iterable[Any]) -> None:
        hearing = self._hearing
        hearing.delegated |= _is_stock(method)
        if not _is_stock(method) or (self._guards and not hasattr(strategy, "_firstfault")):
            return
        if hearing.bad and not hearing.reached:
            given = {each.node: each for reply in replies if (each := self._update_of(reply, strategy))}
            mixed = len({each.layout for each in given.values()}) > 1
            for update in hearing.bad:
                other = given.get(update.node)
                same = other and (other.layout, repr(other.weight)) == (self._layouts[update.node], repr(update.weight))
                if same and update.reason and (mixed or update.reason.kind not in ("names", "shape")):
                    hearing.reached.append(update)
        if getattr(strategy, "server_opt", False) and hasattr(strategy, "current_arrays"):
            self._check_order(strategy, replies)

    def _update_of(self, reply: Any, strategy: Any) -> screening.Update | None:
        if (update := records.update_of(reply, strategy)) is not None:
            update.arrays = records.renamed(update.arrays, self._names)
        return update

    def _check_order(self, strategy: Any, replies: Iterable[Any]) -> None:
        """FedAvgM takes its order from the first reply."""
        round, first = self._hearing.round, next(filter(None, map(records.update_of, replies)), None)
        own = list(strategy.current_arrays or ())
        if first and not self._hearing.decided and set(first.arrays) == set(own) and list(first.arrays) != own:
            self._hearing.decided = True
            self._referee.verdicts.convict(causes.misordered(round, round.turns[first.node], type(strategy).__name__))

    def leave(self, result: Any) -> None:
        """An inner strategy has returned. The outer one is often about to save what it got."""
        hearing = self._hearing
        hearing.produced |= bool(_model_in(result))
        if hearing.decided or not any(update.is_poison for update in hearing.reached):
            return
        arrays = self._arrays_of(result)
        reason = screening.check(arrays, hearing.round.model, deltas=True)[0] if arrays else None
        if reason and not server_tests_for_nan():
            self._referee.conclude(hearing, arrays)

    def conclude(self, result: Any) -> None:
        self._referee.register.round = None
        try:
            if reasons := {node: reason for guard, old in self._guards for _, node, reason in guard.rejected[old:]}:
                self._referee.left_out(self._hearing, reasons)
            self._referee.conclude(self._hearing, self._arrays_of(result), returned=bool(_model_in(result)))
        finally:
            self._hearing.round.model = None

    def failed(self, error: Exception) -> None:
        self._referee.failed(self._hearing, error)

    def _arrays_of(self, result: Any) -> Arrays | None:
        arrays = records.of_model(_model_in(result))
        return arrays and records.renamed(arrays, self._names)


def _model_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else None


def _is_stock(method: Function) -> bool:
    """Those for XGBoost take models of any size."""
    return method.__module__.startswith("flwr.") and "xgb" not in method.__module__
