"""Checks the updates of a round, for a program whose aggregation is not ours and may accept more than ours does."""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import inspect_update
from firstfault._store.rounds import Arrays

Layout = frozenset[tuple[str, tuple[int, ...]]]
_STATISTICS = ("count", "nan", "inf", "min", "max", "norm")
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


@dataclass
class Update:
    """Holds one client's arrays and weight, and what `screen` found in them."""

    node: str
    arrays: Arrays
    weight: float | None = None
    reason: Reason | None = None
    statistics: dict[str, Any] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """Return the names and shapes of its arrays."""
        return layout_of(self.arrays)

    def has_defect(self, *kinds: str) -> bool:
        """Return whether the update was rejected for one of these kinds of `Reason`."""
        return self.reason is not None and self.reason.kind in kinds


def layout_of(arrays: Arrays) -> Layout:
    """Return the names and shapes of the arrays."""
    return frozenset((name, array.shape) for name, array in arrays.items())


def screen(updates: Sequence[Update], model: Arrays | None, *, same_layout: bool = True, deltas: bool = False) -> None:
    """Set each update's `reason` and `statistics`."""
    usual = usual_layout(updates, model) if same_layout else None
    for update in updates:
        update.reason, update.statistics = check(update.arrays, model, update.weight, usual, deltas=deltas)
        non_finite = update.statistics["nan"] or update.statistics["inf"]
        if non_finite and update.reason and not update.has_defect("nan", "inf"):
            own = check(update.arrays, model, deltas=True)[0]  # another layout may be harmless, and NaN never is
            update.reason = own or update.reason


def are_differences(updates: Sequence[Update], model: Arrays | None) -> bool:
    """Tell whether screened updates are changes: most hold a negative variance, and are nearer to 0 than the model."""
    negative = [update for update in updates if update.has_defect("state")]
    return bool(model and 2 * len(negative) > len(updates) and all(_is_change(u.arrays, model) for u in negative))


def are_parts_of(updates: Sequence[Update], model: Arrays | None) -> bool:
    """Tell whether clients train narrower versions of the model. A size that only one client has is a mistake."""
    if model is None or any(update.arrays.keys() != model.keys() for update in updates):
        return False
    counts = collections.Counter(update.layout for update in updates if update.layout != layout_of(model))
    shapes = ((shape, model[name].shape) for layout in counts for name, shape in layout)
    fits = all(len(shape) == len(whole) and all(map(operator.le, shape, whole)) for shape, whole in shapes)
    return fits and min(counts.values(), default=0) > 1


def _is_change(update: Arrays, model: Arrays) -> bool:
    shared = [name for name, array in update.items() if name in model and array.shape == model[name].shape]
    floats = [name for name in shared if model[name].dtype.kind == "f"]
    with np.errstate(all="ignore"):
        return bool(sum(2 * np.vdot(update[n], model[n]) - np.vdot(model[n], model[n]) for n in floats) < 0)


def check(
    arrays: Arrays,
    model: Arrays | None,
    weight: float | None = None,
    layout: Layout | None = None,
    *,
    deltas: bool = False,
) -> tuple[Reason | None, dict[str, Any]]:
    """Return what is wrong with the arrays, and their statistics. Types may differ; the model only identifies masks."""
    like = {}
    for name, shape in sorted(layout or layout_of(arrays)):
        dtype = arrays[name].dtype if name in arrays else np.dtype(np.float32)
        known = (model or {}).get(name)
        if known is None or known.shape != shape or (known.dtype.kind == "c") != (dtype.kind == "c"):
            like[name] = np.broadcast_to(np.zeros((), dtype), shape)
        else:
            with np.errstate(all="ignore"):
                like[name] = known.astype(dtype, copy=False)
    seen = inspect_update(arrays, 1.0 if weight is None else weight, like=like, deltas=deltas)
    return seen.reason, {name: getattr(seen, name) for name in _STATISTICS}


def usual_layout(updates: Sequence[Update], model: Arrays | None) -> Layout | None:
    """Return the model's layout if any client sends that, or else the majority's, if there is one."""
    counts = collections.Counter(update.layout for update in updates)
    if model is not None and layout_of(model) in counts:
        return layout_of(model)
    return next((layout for layout, count in counts.items() if 2 * count > len(updates)), None)


def holds_same_values(update: Arrays, model: Arrays) -> bool:
    """Return whether an update is the model that was sent, up to its types."""
    if update.keys() != model.keys():
        return False
    with np.errstate(all="ignore"):
        return all(np.array_equal(array, model[name].astype(array.dtype, copy=False)) for name, array in update.items())


def guess_names(arrays: Sequence[Any]) -> list[str]:
    """Name arrays by position, and add the roles of PyTorch's BatchNorm: four like vectors, then a lone integer."""
    names = [str(position) for position in range(len(arrays))]
    for end in range(len(_BATCH_NORM), len(arrays) + 1):
        *vectors, counter = arrays[end - len(_BATCH_NORM) : end]
        alike = all(v.ndim == 1 and v.shape == vectors[0].shape and v.dtype.kind == "f" for v in vectors)
        if alike and counter.size == 1 and counter.dtype.kind == "i" and not (vectors[-1] < 0).any():
            for position, role in enumerate(_BATCH_NORM[2:], end - 3):
                names[position] = f"{position}.{role}"
    return names
