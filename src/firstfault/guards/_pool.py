"""Collects and aggregates one round's updates, as a framework hands them over.

The frameworks accept more than `aggregate` does: a part of the model, tensors that it lacks, and mixed precisions. So
which tensors belong in an update is settled only when all are in.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.errors import Fault
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import Recipe, aggregate, inspect_update
from firstfault._numeric.aggregation.running import RunningMean
from firstfault.guards import _tensors
from firstfault.guards._reporter import Reporter
from firstfault.guards._tensors import Tensors


def recipe(method: str, trim: float | None, malicious: int | None, select: int | None) -> dict[str, Any]:
    """Return checked arguments for `aggregate`, so that a wrong one fails as the job is built and not a round later."""
    arguments: dict[str, Any] = {"method": method, "trim": trim, "malicious": malicious, "select": select}
    Recipe(**arguments, threads=None)
    return arguments


@dataclass(frozen=True)
class _Form:
    """Holds an update's names and shapes, and whether it is a difference."""

    shapes: frozenset[tuple[str, tuple[int, ...]]]
    difference: bool

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.shapes}


@dataclass
class _Group:
    """Holds the clients whose updates have one form and the same types."""

    form: _Form
    mean: RunningMean | None = None
    votes: int = 0  # a client that sends NaN still knows what the model looks like
    weights: dict[str, float] = field(default_factory=dict)
    updates: list[Tensors] = field(default_factory=list)


class Pool:
    """Checks and aggregates one round. With `streaming`, a mean keeps no update, and so names no outliers."""

    def __init__(
        self, reporter: Reporter, round: int | None, model: Tensors, recipe: dict[str, Any], *, streaming: bool
    ) -> None:
        self.used: dict[str, float] = {}  # the weight of each client in the result
        self.difference = False
        self.round = round
        self._reporter, self._recipe = reporter, recipe
        self._model = {name: tensor for name, tensor in model.items() if _tensors.is_tensor(tensor)}
        self._streaming = streaming and recipe["method"] == "mean"
        self._groups: dict[object, _Group] = {}

    def add(self, client: str, update: Tensors, weight: Any, *, difference: bool = False) -> bool:
        """Take an update in, or reject it and return False."""
        reason = self._misfit(update, difference) or self._place(client, update, weight, difference)
        if reason is not None:
            self._reporter.reject(self.round, client, reason)
        return reason is None

    def finish(self) -> Tensors | None:
        """Return the aggregate, or None if the previous model is to be kept."""
        groups = self._agreeing()
        weights = {client: weight for group in groups for client, weight in group.weights.items()}
        result, has_weight = None, any(weights.values())
        if has_weight:
            self.difference = groups[0].form.difference
            try:
                result, self.used = self._combine(groups, weights), weights
            except Fault as fault:
                code, tensor = fault.report["fault"]["code"], fault.report["fault"]["tensor"]
                self._reporter.keep_model(self.round, Message("guards.kept_invalid", code=code, tensor=tensor))
        else:
            self._reporter.keep_model(self.round, Message("guards.kept_no_update", weightless=bool(weights)))
        self._reporter.close_round(self.round, weights, invalid=has_weight and result is None)
        return result

    def _misfit(self, update: Tensors, difference: bool) -> Reason | None:
        if not update:
            return Reason("it holds no tensor", "names")
        for name, value in update.items():
            if not _tensors.is_tensor(value):
                return Reason(f"{name} is not an array of numbers", "type", name)
            if difference and self._model and name not in self._model:
                return Reason(f"it has a difference for {name}, which is not in the model", "names", name)
        if reason := _tensors.misfit(update, self._model):
            return reason
        return _tensors.invalid_state(update, self._model) if difference else None

    def _place(self, client: str, update: Tensors, weight: Any, difference: bool) -> Reason | None:
        form = _Form(frozenset((name, tuple(tensor.shape)) for name, tensor in update.items()), difference)
        key = form, frozenset((name, _tensors.type_name(tensor)) for name, tensor in update.items())
        group = self._groups.setdefault(key, _Group(form))
        group.votes += 1
        context = _tensors.context(update, self._model, difference=difference)
        if self._streaming:
            group.mean = group.mean or RunningMean(**context)
            reason = group.mean.add(update, weight)
        elif (reason := inspect_update(update, weight, **context).reason) is None:
            group.updates.append(update)
        if reason is None:
            group.weights[client] = float(weight)
        return reason

    def _agreeing(self) -> list[_Group]:
        """Return the groups with the usual form, and reject the rest. Forms that cover the model win, then votes."""
        groups = list(self._groups.values())

        def rank(form: _Form) -> tuple[bool, int, bool]:
            votes = sum(group.votes for group in groups if group.form == form)
            return form.names >= self._model.keys(), votes, form.names == self._model.keys()

        usual = max((group.form for group in groups), key=rank, default=None)
        for group in groups:
            if usual is not None and group.form != usual:
                for client in group.weights:
                    self._reporter.reject(self.round, client, _difference_from(group.form, usual))
        return [group for group in groups if group.form == usual and group.weights]

    def _combine(self, groups: list[_Group], weights: dict[str, float]) -> Tensors:
        if self._streaming:
            means = [(group.mean, total) for group in groups if (total := sum(group.weights.values()))]
            updates: list[Tensors] = [mean.finish().result for mean, _ in means if mean is not None]
            if len(updates) == 1:
                return updates[0]
            shares = [total for _, total in means]
        else:
            updates, shares = [update for group in groups for update in group.updates], list(weights.values())
        updates = _tensors.in_common_types(updates)
        context = _tensors.context(updates[0], self._model, difference=self.difference)
        outcome = aggregate(updates, shares, **self._recipe, **context)
        if not self._streaming:
            clients = list(weights)
            for position, reason in outcome.rejected.items():
                self._reporter.reject(self.round, clients[position], reason)
                del weights[clients[position]]
            for position, text in outcome.outliers.items():
                self._reporter.outlier(self.round, clients[position], text)
        for note in outcome.notes:
            self._reporter.remark(note)
        return dict(outcome.result)


def _difference_from(form: _Form, usual: _Form) -> Reason:
    if form.difference != usual.difference:
        kinds = ("differences", "weights") if form.difference else ("weights", "differences")
        return Reason("it holds {}, where the other updates hold {}".format(*kinds), "type")
    if missing := usual.names - form.names:
        return Reason(f"it lacks {min(missing)}", "names", min(missing))
    if extra := form.names - usual.names:
        return Reason(f"it has {min(extra)}, which the other updates lack", "names", min(extra))
    name, shape = min(form.shapes - usual.shapes)
    return Reason(f"{name} has shape {shape}, against {dict(usual.shapes)[name]} in the other updates", "shape", name)
