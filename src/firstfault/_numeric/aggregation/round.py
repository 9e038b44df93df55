"""Aggregates one round's updates, all at once."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from firstfault import _native
from firstfault._native import AggregationMethod
from firstfault._numeric.aggregation.outcome import Inspection, Outcome, Reason, invalid_result, nothing_to_aggregate
from firstfault._numeric.aggregation.reference import (
    Reference,
    own_problem,
    read_model,
    read_threads,
    read_weight,
    whole_number,
)
from firstfault._numeric.aggregation.roles import Roles
from firstfault._numeric.aggregation.trees import Flat, Template, flatten


def aggregate(
    updates: Iterable[Any],
    weights: Iterable[Any] | None = None,
    method: str = "mean",
    *,
    like: Any = None,
    roles: Any = None,
    deltas: bool = False,
    trim: float | None = None,
    malicious: int | None = None,
    select: int | None = None,
    threads: int | None = None,
) -> Outcome:
    """Combine the valid updates, and say why each other one was left out.

    An update is a mapping or a list of NumPy, PyTorch or JAX arrays. It must match `like`, the global model, or else
    most of the updates. `method` is "mean", "median", "trimmed_mean" (with `trim`, 0.2 from each end), "krum" (with
    `malicious`, 0, and `select`, 1) or "similarity". `deltas` says that the updates are changes to a model, and not
    models. Raises `Fault` if there is nothing valid to aggregate.
    """
    recipe = Recipe(method, trim, malicious, select, threads)
    known = Roles(roles, like, deltas)
    outcome, template, arrays = Round(updates, weights, _model(like, known), known, recipe).combine()
    outcome.result = template.fill(arrays)
    return outcome


def find_outliers(
    updates: Iterable[Any],
    like: Any = None,
    *,
    weights: Iterable[Any] | None = None,
    roles: Any = None,
    deltas: bool = False,
    threads: int | None = None,
) -> dict[int, str]:
    """Return the `outliers` that `aggregate` would give: the valid updates that are far from their peers."""
    recipe, known = Recipe("mean", None, None, None, threads), Roles(roles, like, deltas)
    round = Round(updates, weights, _model(like, known), known, recipe)
    return round.run([])[1] if round.orders else {}


def inspect_update(
    update: Any,
    weight: Any = 1.0,
    like: Any = None,
    roles: Any = None,
    *,
    deltas: bool = False,
    threads: int | None = None,
) -> Inspection:
    """Check one update as `aggregate` would, in one pass, and measure it."""
    limit, known = read_threads(threads), Roles(roles, like, deltas)
    reference = _model(like, known)
    flat, number = flatten(update), read_weight(weight)
    reason: Reason | None
    if isinstance(flat, Reason):
        reason, stats = flat, _native.Stats()
    else:
        reason, stats = _inspect(flat, 1 if isinstance(number, Reason) else number, reference, known, limit)
        reason = number if isinstance(number, Reason) else reason
    return Inspection(reason, stats.count, stats.nan, stats.inf, stats.min, stats.max, stats.norm)


def _inspect(
    flat: Flat, weight: float, model: Reference | None, roles: Roles, threads: int
) -> tuple[Reason | None, _native.Stats]:
    try:
        reference = model or Reference(flat, roles, is_model=False)
        order = reference.align(flat)
    except ValueError as error:  # with no peers to ask, a client must not be able to make the server raise
        order = Reason(str(error), "names")
    if isinstance(order, Reason):
        return order, own_problem(flat, weight, roles, threads)[1]
    problem, stats = _native.inspect_update(reference.schema, [flat.arrays[key] for key in order], weight, threads)
    return None if problem is None else reference.reason(problem), stats


def _model(like: Any, roles: Roles) -> Reference | None:
    return None if like is None else Reference(read_model(like, "like"), roles, is_model=True)


class Recipe:
    """Checks and holds a method and its options."""

    def __init__(
        self, method: str, trim: float | None, malicious: int | None, select: int | None, threads: int | None
    ) -> None:
        methods = AggregationMethod.__members__
        if not isinstance(method, str) or method not in methods:
            raise ValueError(f"method must be one of {', '.join(methods)}, not {method!r}")
        options = ("trim", trim, "trimmed_mean"), ("malicious", malicious, "krum"), ("select", select, "krum")
        for option, value, owner in options:
            if value is not None and method != owner:
                raise ValueError(f"{option} is an option of the method {owner!r}, not of {method!r}")
        trim = 0.2 if trim is None else float(trim)
        if not 0 <= trim < 0.5:
            raise ValueError(f"trim must be at least 0 and below 0.5, not {trim}")
        self.is_krum = method == "krum"
        self.malicious = 0 if malicious is None else min(whole_number(malicious, "malicious", 0), sys.maxsize)
        select = 1 if select is None else min(whole_number(select, "select", 1), sys.maxsize)
        self.threads = read_threads(threads)
        self.options = _native.AggregationOptions(methods[method], trim, self.malicious, select, self.threads)


def _as_list(values: Any, argument: str) -> list[Any]:
    if isinstance(values, Mapping | str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{argument} must be a list with an item for each client, not {type(values).__name__}")
    return list(values)


class Round:
    """Sorts out the updates that do not have the right structure, and gives the others to the engine."""

    def __init__(self, updates: Any, weights: Any, model: Reference | None, roles: Roles, recipe: Recipe) -> None:
        updates = _as_list(updates, "updates")
        weights = [1] * len(updates) if weights is None else _as_list(weights, "weights")
        if len(weights) != len(updates):
            raise ValueError(f"there are {len(updates)} updates but {len(weights)} weights")
        self.count, self.recipe = len(updates), recipe
        self.rejected: dict[int, Reason] = {}
        self.notes: list[str] = []
        self.flats: dict[int, Flat] = {}
        self.weights: dict[int, float] = {}
        self.orders: dict[int, list[str]] = {}
        for position, (update, weight) in enumerate(zip(updates, weights, strict=True)):
            flat, number = flatten(update), read_weight(weight)
            if isinstance(flat, Reason):
                self.rejected[position] = flat
            elif isinstance(number, Reason):
                self.rejected[position] = number
            else:
                self.flats[position], self.weights[position] = flat, number
        if not self.flats:
            return
        self.reference = model or Reference(self._commonest(roles, recipe.threads), roles, is_model=False)
        for position, flat in self.flats.items():
            order = self.reference.align(flat)
            if isinstance(order, Reason):
                self.rejected[position] = order
            else:
                self.orders[position] = order

    def _commonest(self, roles: Roles, threads: int) -> Flat:
        """Return an update with the structure that most of the valid ones have."""
        first = next(iter(self.flats.values()))
        if all(flat.forms == first.forms for flat in self.flats.values()):
            return first
        groups: dict[object, list[int]] = {}
        for position, flat in self.flats.items():
            groups.setdefault(frozenset(flat.forms.items()), []).append(position)

        def strength(group: list[int]) -> tuple[int, int, float]:
            valid = [at for at in group if own_problem(self.flats[at], self.weights[at], roles, threads)[0] is None]
            return len(valid), len(group), sum(self.weights[at] for at in valid)

        ranked = sorted(((strength(group), group[0]) for group in groups.values()), key=lambda r: r[0], reverse=True)
        (best, winner), (second, _) = ranked[:2]
        if best[0] == second[0]:
            self.notes.append(
                "As many valid updates have another structure, so which is right is unknown; "
                f"that of update {winner} was taken. Pass the global model as like=."
            )
        return self.flats[winner]

    def run(self, results: list[Any]) -> tuple[_native.AggregationOutcome, dict[int, str]]:
        """Have the engine aggregate into `results`, take in what it rejects, and return its outcome and outliers."""
        arrays = [[self.flats[at].arrays[key] for key in order] for at, order in self.orders.items()]
        weights = [self.weights[at] for at in self.orders]
        found = _native.aggregate(self.reference.schema, arrays, weights, self.recipe.options, results)
        positions = list(self.orders)
        self.rejected.update({positions[bad.update]: self.reference.reason(bad.problem) for bad in found.rejected})
        return found, {positions[outlier.update]: outlier.text for outlier in found.outliers}

    def combine(self) -> tuple[Outcome, Template, list[Any]]:
        """Aggregate, and return an outcome with no result yet, and the template and the arrays to make it from."""
        if not self.orders:
            raise nothing_to_aggregate(self.count, self.rejected)
        positions, recipe = list(self.orders), self.recipe
        template = Template(self.flats[positions[0]], self.orders[positions[0]])
        arrays = template.empty()
        found, outliers = self.run(arrays)
        if not found.used:
            raise nothing_to_aggregate(self.count, self.rejected)
        if found.invalid is not None:
            raise invalid_result(self.reference.reason(found.invalid), self.rejected)
        valid = [position for position in positions if position not in self.rejected]
        if valid[0] != positions[0]:
            hoped, template = template, Template(self.flats[valid[0]], self.orders[valid[0]])
            if template.moulds != hoped.moulds:
                arrays = template.copies(arrays)
        outcome = Outcome(None, dict(sorted(self.rejected.items())), outliers, self.notes + self.reference.notes())
        if recipe.is_krum:
            outcome.selected = [positions[row] for row in found.used]
            if recipe.malicious and len(valid) < 2 * recipe.malicious + 3:
                outcome.notes.append(
                    f"Krum needs {2 * recipe.malicious + 3} valid updates to withstand {recipe.malicious} malicious, "
                    f"and had {len(valid)}."
                )
        return outcome, template, arrays
