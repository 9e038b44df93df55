"""Reads arguments, and matches updates against the names, shapes and types that they must have."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from firstfault import _native
from firstfault._native import TensorRole
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.roles import Roles
from firstfault._numeric.aggregation.trees import Flat, flatten, label

_SHOWN = 3
_MAX_THREADS = 1 << 16


def listing(names: Sequence[str]) -> str:
    """Name the first few tensors, and count the rest."""
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(map(label, names[:_SHOWN])) + more


def read_model(model: Any, argument: str) -> Flat:
    """Flatten a model, or raise TypeError."""
    flat = flatten(model)
    if isinstance(flat, Reason):
        raise TypeError(f"{argument} must be a model, or a mapping or list of arrays, but {flat}")
    return flat


def read_weight(weight: Any) -> float | Reason:
    """Return a weight as a float. It comes from a client, so a bad one gives a Reason and raises nothing."""
    try:
        number = weight.item() if hasattr(weight, "item") else weight
        if not isinstance(number, str | bytes | bytearray):
            return float(number)
    except OverflowError:
        return math.inf if weight > 0 else -math.inf
    except (RuntimeError, TypeError, ValueError):
        pass
    return Reason(f"its weight is of type {type(weight).__name__}, not a number", "weight")


def whole_number(value: Any, argument: str, least: int) -> int:
    """Return an argument that must be an integer of at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{argument} must be {least} or more, not {number}")
    return number


def read_threads(threads: int | None) -> int:
    """Return the engine's limit on threads, where 0 means every processor."""
    return 0 if threads is None else min(whole_number(threads, "threads", 0), _MAX_THREADS)


class Reference:
    """Describes the tensors of the global model, or else of an update that stands for the others."""

    def __init__(self, flat: Flat, roles: Roles, *, is_model: bool, tentative: bool = False) -> None:
        self.forms = flat.forms
        self.keys = list(flat.forms)
        self.is_model = is_model
        entries = roles.guess(self.keys) if tentative else roles.assign(self.keys)
        self.names = [name for name, _ in entries]
        self.roles = [
            TensorRole.statistic if roles.deltas and role == TensorRole.variance else role for _, role in entries
        ]
        # Detached, as a parameter's memory is freed when the program gives it other data.
        model = [a.detach() if hasattr(a, "detach") else a for a in flat.arrays.values()] if is_model else None
        self.schema = _native.Schema([label(name) for name in self.names], self.roles, model)

    def align(self, flat: Flat) -> list[str] | Reason:
        """Return the update's own names in the order of the reference, or why it does not match."""
        if flat.forms == self.forms:
            return self.keys
        order, theirs = self.keys, "the model" if self.is_model else "the other updates"
        if flat.forms.keys() != self.forms.keys():
            listed = flat.forms.keys() == {str(position) for position in range(len(flat.forms))}
            if listed and len(flat.forms) != len(order):
                return Reason(f"it lists {len(flat.forms):,} tensors, against {len(order):,} in {theirs}", "names")
            if listed and self.is_model:
                order = [str(position) for position in range(len(order))]
            elif flat.forms.keys() == set(self.names) and len(flat.forms) == len(order) and self.is_model:
                order = self.names
            else:
                return self._other_names(flat, theirs)
        for key, name, (shape, dtype) in zip(order, self.names, self.forms.values(), strict=True):
            own_shape, own_dtype = flat.forms[key]
            if own_shape != shape:
                return Reason(f"{label(name)} has shape {own_shape}, against {shape} in {theirs}", "shape", name)
            if own_dtype != dtype:
                return Reason(f"{label(name)} has type {own_dtype}, against {dtype} in {theirs}", "type", name)
        return order

    def _other_names(self, flat: Flat, theirs: str) -> Reason:
        missing = [key for key in self.forms if key not in flat.forms]
        extra = [key for key in flat.forms if key not in self.forms]
        parts = [f"lacks {listing(missing)}"] if missing else []
        parts += [f"has {listing(extra)}, not found in {theirs}"] if extra else []
        return Reason(f"it {', and '.join(parts)}", "names", (missing or extra)[0])

    def reason(self, problem: _native.UpdateProblem) -> Reason:
        """Turn the engine's problem into a Reason."""
        return Reason(problem.text, problem.defect.name, None if problem.tensor is None else self.names[problem.tensor])

    def notes(self) -> list[str]:
        """Return a note if the roles of some tensors are unknown."""
        unknown = sum(
            role == TensorRole.unknown and "float" in dtype
            for role, (_, dtype) in zip(self.roles, self.forms.values(), strict=True)
        )
        if not unknown:
            return []
        return [
            f"The roles of unnamed tensors are unknown ({unknown:,} here): running statistics cannot be told from "
            "parameters for certain, and a negative variance would not be noticed. "
            "Pass the model, or its names, as roles=."
        ]


def own_problem(flat: Flat, weight: float, roles: Roles, threads: int) -> tuple[Reason | None, _native.Stats]:
    """Return what is wrong with an update's values whatever its structure, and its statistics."""
    reference = Reference(flat, roles, is_model=False, tentative=True)
    problem, stats = _native.inspect_update(reference.schema, list(flat.arrays.values()), weight, threads)
    return None if problem is None else reference.reason(problem), stats
