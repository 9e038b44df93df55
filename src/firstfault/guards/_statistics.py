"""Repairs what a Flower strategy makes of the tensors that are not parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._diagnosis.federation.screening import Update
from firstfault._numeric.aggregation.roles import is_statistic
from firstfault._numeric.aggregation.round import aggregate
from firstfault._numeric.arrays import scan
from firstfault._store.rounds import Arrays

_OPTIMIZERS = {"FedAvgM", "FedOpt", "QFedAvg"}
_ROBUST = {"Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum"}


def repaired_statistics(result: Arrays, kinds: set[str], updates: Sequence[Update], model: Arrays) -> Arrays:
    """Return the tensors to put in place of the result's. `kinds` names the classes of the strategy and its layers."""
    repaired: Arrays = {}
    is_private = any(kind.startswith(("DifferentialPrivacy", "DPFed")) for kind in kinds)
    for name, array in result.items():
        sent: list[Any] = [update.arrays.get(name) for update in updates]
        is_everywhere = all(value is not None and value.shape == array.shape for value in sent)
        if is_private:  # a clean mean would undo the noise, so a variance that has gone negative keeps its last value
            if name in model and model[name].shape == array.shape and _is_negative_variance(name, array):
                repaired[name] = np.where(array < 0, model[name], array)
        elif is_everywhere and _needs_mean(name, array, sent, optimizes=bool(kinds & _OPTIMIZERS)):
            common = np.result_type(*{value.dtype for value in sent})
            columns = [{name: np.asarray(value, common)} for value in sent]
            masked = columns[0] if scan(columns[0][name]).inf else None  # these updates have passed their checks
            weights = [1.0 if update.weight is None else update.weight for update in updates]
            recipe: dict[str, Any] = {"method": "median"} if kinds & _ROBUST else {"weights": weights}
            repaired[name] = np.asarray(aggregate(columns, like=masked, **recipe).result[name])
    return repaired


def _needs_mean(name: str, array: Any, sent: list[Any], *, optimizes: bool) -> bool:
    if array.dtype.kind == "c":
        return False
    if sent[0].dtype.kind in "biu":
        return is_statistic(name) or all(np.array_equal(value, sent[0]) for value in sent)
    if not optimizes:
        return _is_negative_variance(name, array) and all(scan(value).min >= 0 for value in sent)
    if is_statistic(name) or scan(sent[0]).inf:
        return True
    # Without a name, this is all that tells a variance from a weight.
    return name.isdecimal() and scan(array).min < 0 and all(scan(value).min >= 0 for value in sent)


def _is_negative_variance(name: str, array: Any) -> bool:
    stats = scan(array)
    return stats.min < 0 and _native.check_state(name, stats) is not None
