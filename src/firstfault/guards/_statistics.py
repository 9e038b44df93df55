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


class StatisticsRepair:
    """Recomputes statistics. `kinds` names the classes of the strategy, and of those that it wraps."""

    def __init__(self, kinds: set[str], updates: Sequence[Update], model: Arrays | None) -> None:
        self._private = any(kind.startswith(("DifferentialPrivacy", "DPFed")) for kind in kinds)
        self._optimizes = bool(kinds & _OPTIMIZERS)
        self._method = "median" if kinds & _ROBUST else "mean"
        self._updates, self._model = updates, model or {}

    def replacements(self, result: Arrays) -> Arrays:
        """Return the tensors to put in place of the result's."""
        repaired = {}
        for name, array in result.items():
            if (better := self._kept(name, array) if self._private else self._averaged(name, array)) is not None:
                repaired[name] = np.asarray(better)
        return repaired

    def _kept(self, name: str, array: Any) -> Any | None:
        """Give a variance that has gone negative its last value. A clean mean would undo the noise."""
        before = self._model.get(name)
        if before is None or before.shape != array.shape or not _is_negative_variance(name, array):
            return None
        return np.where(array < 0, before, array)

    def _averaged(self, name: str, array: Any) -> Any | None:
        sent = [update.arrays.get(name) for update in self._updates]
        if any(value is None or value.shape != array.shape for value in sent) or not self._needs_mean(
            name, array, sent
        ):
            return None
        weights = [1.0 if update.weight is None else update.weight for update in self._updates]
        common = np.result_type(*{value.dtype for value in sent if value is not None})
        columns = [{name: np.asarray(value, common)} for value in sent]
        masked = columns[0] if scan(columns[0][name]).inf else None  # these updates have passed their checks
        return aggregate(columns, weights if self._method == "mean" else None, self._method, like=masked).result[name]

    def _needs_mean(self, name: str, array: Any, sent: list[Any]) -> bool:
        if array.dtype.kind == "c":
            return False
        if sent[0].dtype.kind in "biu":
            return is_statistic(name) or all(np.array_equal(value, sent[0]) for value in sent)
        if not self._optimizes:
            return _is_negative_variance(name, array) and all(scan(value).min >= 0 for value in sent)
        if is_statistic(name) or scan(sent[0]).inf:
            return True
        # Without a name, this is all that tells a variance from a weight.
        return name.isdecimal() and scan(array).min < 0 and all(scan(value).min >= 0 for value in sent)


def _is_negative_variance(name: str, array: Any) -> bool:
    stats = scan(array)
    return stats.min < 0 and _native.check_state(name, stats) is not None
