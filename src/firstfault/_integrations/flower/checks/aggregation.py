"""Checks one call of a strategy's aggregation, with the calls of other strategies that it makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._diagnosis.federation import causes, screening
from firstfault._diagnosis.federation.policy import server_tests_for_nan
from firstfault._diagnosis.federation.validator import AggregationState
from firstfault._integrations.flower import FRAMEWORK, integration, records
from firstfault._runtime.patch import Function
from firstfault._store.rounds import Arrays


class Aggregation:
    """Checks the updates before the strategy has them, as some strategies change them, and then its result."""

    def __init__(self, strategy: Any, method: Function, number: int, replies: Iterable[Any]) -> None:
        self.validator = validator = integration.validator
        round = validator.tracker.round
        if round is None or round.stage != "train":
            round = validator.open(number, "train", None)
        if (code := getattr(method, "__code__", None)) is not None and source.is_users(code.co_filename):
            round.aggregator = [Frame(code.co_name, code.co_filename, code.co_firstlineno)]
        read = records.Replies(replies, strategy)
        updates, self._names = read.updates, read.names
        round.model = round.model and records.renamed(round.model, self._names)
        self._layouts = {update.node: update.layout for update in updates}
        layers = records.layers(strategy)
        self._guards = [(layer, len(layer.rejected)) for layer in layers if hasattr(layer, "_firstfault")]
        self.state = state = AggregationState(round, updates, type(layers[-1]).__name__, guarded=bool(self._guards))
        state.stock, state.all_read = _is_stock(method) and not state.guarded, read.all_read
        if not state.all_read:
            what = "the values of updates that are not plain NumPy arrays"
            validator.session.unwatched(what, "opaque-updates", framework=FRAMEWORK)
        validator.receive(state)
        self.replies = read.keeping(state.updates) if len(state.updates) < len(updates) else replies
        # Whole updates would stay in memory while a strategy frees them one by one.
        for update in updates:
            update.arrays = {}

    def enter(self, strategy: Any, method: Function, replies: Iterable[Any]) -> None:
        """Note which bad updates reach this strategy's method, if it is one of Flower's own."""
        state = self.state
        state.delegated |= _is_stock(method)
        if not _is_stock(method) or (self._guards and not hasattr(strategy, "_firstfault")):
            return
        if not state.reached and (bad := [update for update in state.updates if update.reason is not None]):
            given = {update.node: update for update in records.Replies(replies, strategy, self._names).updates}
            mixed = len({update.layout for update in given.values()}) > 1
            for update in bad:
                other = given.get(update.node)
                same = other and (other.layout, repr(other.weight)) == (self._layouts[update.node], repr(update.weight))
                if same and (mixed or not update.has_defect("names", "shape")):
                    state.reached.append(update)
        if getattr(strategy, "server_opt", False) and hasattr(strategy, "current_arrays"):
            self._check_order(strategy, replies)

    def _check_order(self, strategy: Any, replies: Iterable[Any]) -> None:
        """Report a first reply in another order than the model, as FedAvgM takes its order from that one."""
        round, first = self.state.round, next(filter(None, map(records.update_of, replies)), None)
        own = list(strategy.current_arrays or ())
        if first and not self.state.decided and set(first.arrays) == set(own) and list(first.arrays) != own:
            self.state.decided = True
            turn, name = round.turns[first.node], type(strategy).__name__
            self.validator.policy.handle(causes.finding("misordered", round, turn, strategy=name))

    def leave(self, result: Any) -> None:
        """Check an inner strategy's result, which the outer one is often about to save."""
        state = self.state
        state.produced |= bool(_model_in(result))
        if state.decided or not any(update.has_defect("nan", "inf") for update in state.reached):
            return
        arrays = self._arrays_of(result)
        reason = screening.check(arrays, state.round.model, deltas=True)[0] if arrays else None
        if reason and not server_tests_for_nan():
            self.validator.conclude(state, arrays)

    def conclude(self, result: Any) -> None:
        """Check the outermost strategy's result, and report what its guards left out."""
        self.validator.tracker.round = None
        try:
            if reasons := {node: reason for guard, old in self._guards for _, node, reason in guard.rejected[old:]}:
                self.validator.report_left_out(self.state, reasons)
            self.validator.conclude(self.state, self._arrays_of(result), returned=bool(_model_in(result)))
        finally:
            self.state.round.model = None

    def _arrays_of(self, result: Any) -> Arrays | None:
        arrays = records.of_model(_model_in(result))
        return arrays and records.renamed(arrays, self._names)


def _model_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else None


def _is_stock(method: Function) -> bool:
    """Return whether the method is Flower's own and needs updates of one layout, as those for XGBoost do not."""
    return method.__module__.startswith("flwr.") and "xgb" not in method.__module__
