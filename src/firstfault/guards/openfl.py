"""Guards OpenFL, with an aggregation function for a task's `aggregation_type` in plan.yaml."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from openfl.interface.aggregation_functions import AggregationFunction, WeightedAverage
from openfl.utilities import LocalTensor, SingletonABCMeta

from firstfault._base.catalogue import Message
from firstfault._numeric.aggregation.outcome import fault
from firstfault.guards._pool import Pool, recipe
from firstfault.guards._reporter import Reporter
from firstfault.guards._tensors import Tensors

__all__ = ["GuardedAggregation"]


class _ManyInstances(SingletonABCMeta):
    """Undoes OpenFL's singletons, under which every task of a plan would get the settings of the first."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(cls, *args, **kwargs)


class GuardedAggregation(AggregationFunction, metaclass=_ManyInstances):
    """Aggregates the valid updates of a round. The arguments are those of `firstfault.aggregate`.

    OpenFL asks for one tensor at a time. At the first, the guard reads each collaborator's whole update from the
    database, so that one that is bad in any tensor is left out of them all.
    """

    def __init__(
        self, method: str = "mean", trim: float | None = None, malicious: int | None = None, select: int | None = None
    ) -> None:
        super().__init__()
        self._recipe = recipe(method, trim, malicious, select)
        self._reporter = Reporter("openfl", logging.getLogger(__name__))
        self.rejected = self._reporter.rejected
        self._task: object = None
        self._results: Tensors = {}
        self._left_out: set[str] = set()

    def call(
        self,
        local_tensors: Sequence[LocalTensor],
        db_iterator: Iterable[Any] | None,
        tensor_name: str,
        fl_round: int,
        tags: Sequence[str],
    ) -> Any:
        """Return one tensor of the round's aggregate."""
        if "metric" in tags:
            return WeightedAverage()(local_tensors, db_iterator, tensor_name, fl_round, tags)
        task = fl_round, tuple(tags), [local.col_name for local in local_tensors]
        if task != self._task:
            self._task, self._results, self._left_out = task, {}, set()
        if tensor_name not in self._results:
            updates = {local.col_name: {tensor_name: np.asarray(local.tensor)} for local in local_tensors}
            model = _read_round(() if db_iterator is None else db_iterator, fl_round, tags, updates)
            self._results = self._aggregate(int(fl_round), updates, _weights(local_tensors), model)
        return self._results.pop(tensor_name)

    def _aggregate(self, round: int, updates: dict[str, Tensors], weights: dict[str, Any], model: Tensors) -> Tensors:
        pool = Pool(self._reporter, round, model, self._recipe, streaming=False)
        for client, update in updates.items():
            if client not in self._left_out:
                pool.add(client, update, weights[client])
        result = pool.finish()
        self._left_out = updates.keys() - pool.used.keys()
        if result is not None:
            return result
        if not model:
            raise fault(Message("guards.nothing_to_keep", round=round), "dropped", {})
        # An optimizer's state is not in the first model, and starts from 0.
        sent = {name: tensor for update in updates.values() for name, tensor in update.items()}
        return {name: model[name].copy() if name in model else np.zeros_like(sent[name]) for name in sent}


def _read_round(rows: Iterable[Any], round: int, tags: Sequence[str], updates: dict[str, Tensors]) -> Tensors:
    """Complete the updates, and return the model that they were trained from."""
    senders = {frozenset((*tags, client)): update for client, update in updates.items()}
    model: Tensors = {}
    if "trained" in tags:
        senders[frozenset(("model",))] = model
    for row in rows:
        if row["round"] < round:  # the newest come first
            break
        if row["round"] == round and (tensors := senders.get(frozenset(row["tags"]))) is not None:
            tensors.setdefault(row["tensor_name"], np.asarray(row["nparray"]))
    # A row does not say which task it is from. What only some have sent is from another.
    common = set.intersection(*map(set, updates.values()))
    for client, update in updates.items():
        updates[client] = {name: tensor for name, tensor in update.items() if name in common}
    return model


def _weights(local_tensors: Sequence[LocalTensor]) -> dict[str, Any]:
    """Return the clients' weights. OpenFL divides by their sum, so one large negative size turns every sign."""
    turned = 2 * sum(local.weight < 0 for local in local_tensors) > len(local_tensors)
    return {local.col_name: -local.weight if turned else local.weight for local in local_tensors}
