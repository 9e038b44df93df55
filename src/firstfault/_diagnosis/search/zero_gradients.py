"""Notices state that moves as it would for gradients of 0, which is all that an overflowing clip leaves behind."""

from __future__ import annotations

import math
from collections.abc import Hashable, Set
from typing import Any

import ml_dtypes
import numpy as np

from firstfault._base.findings import Finding

_MOST_COMPARED = 4096
_FREE_REPLAYS = 4


class ClipReplays:
    """Decides which steps are run again in search of an overflow. Dead units and a rate of 0 stand still too."""

    def __init__(self) -> None:
        self._still: Set[Hashable] = frozenset()
        self._is_unexamined = False
        self._since = 0  # the step at which something last began to stand still
        self._idle = 0  # replays that showed no overflow
        self._next = 0  # the step at which the run has doubled in length since the last of them

    def is_due(self, still: Set[Hashable], step: int) -> bool:
        """Note what stood still in this step, and return whether to run it again."""
        if not still <= self._still:
            self._is_unexamined, self._since = True, step
        self._still = still
        return bool(still) and (step >= self._next or (self._is_unexamined and self._idle < _FREE_REPLAYS))

    def found_nothing(self, step: int) -> None:
        """Note a replay that showed no overflow, and put off the next one."""
        self._is_unexamined, self._idle, self._next = False, self._idle + 1, 2 * step + 1

    def note_onset(self, finding: Finding) -> None:
        """Say so if earlier steps, which were not run again, may have overflowed too."""
        if finding.step is not None and finding.step > self._since:
            finding.notes.append(f"weights have stood still since step {self._since}, so it may have begun earlier")


def is_idle(old: Any, new: Any, roundings: int = 1) -> bool:
    """Return whether this one tensor shows a gradient of 0. A single value is a multiple of any other."""
    return bool(old.item(0) == new.item(0)) if old.size == 1 else is_multiple(old, new, roundings)


def is_multiple(old: Any, new: Any, roundings: int = 1) -> bool:
    """Return whether the NumPy array `new` is `old` times one number, which may have been applied in several steps."""
    if old.size == 0 or old.dtype.kind == "c":
        return True
    limits = ml_dtypes.finfo(new.dtype)
    share, tiny = 4 * roundings * float(limits.eps), float(limits.tiny)
    a, b, c, d = float(old.item(0)), float(old.item(-1)), float(new.item(0)), float(new.item(-1))
    if abs(a * d - b * c) > 4 * share * abs(a * b) + 2 * tiny * (abs(a) + abs(b)):  # a healthy step ends here
        return False
    old, new = old.ravel()[:_MOST_COMPARED].astype(np.float64), new.ravel()[:_MOST_COMPARED].astype(np.float64)
    with np.errstate(all="ignore"):
        peak = np.abs(old).argmax()
        factor = new[peak] / old[peak] if old[peak] else 1.0
        return math.isfinite(factor) and bool((np.abs(new - factor * old) <= share * np.abs(old) + tiny).all())
