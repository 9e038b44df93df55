"""Limits the time that goes into following each line's warnings, so that a noisy program stays fast."""

from __future__ import annotations

import collections
import time

LONGEST_FOLLOWING = 0.25  # seconds of our own work, from a warning until its values are let go
_FOR_A_SITE, _FOR_ALL = 0.5, 2.0  # before only a share of the run's time is allowed
_SHARE = 0.02
# A warning that leaves nothing behind, such as the overflow in a sigmoid, is the least likely to matter next time.
_WEIGHT_OF_IDLE = 20


class Budget:
    """Counts the seconds spent on each site, which is an instruction that warns, and on all."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent: collections.defaultdict[int, float] = collections.defaultdict(float)
        self._total = 0.0

    def knows(self, site: int) -> bool:
        """Return whether this site's warnings have been followed before."""
        return site in self._spent

    def pause(self, site: int) -> float:
        """Return the seconds for which this site is to be ignored. A new one never is."""
        if not self.knows(site):
            return 0.0
        earned = _SHARE * (time.monotonic() - self._began)
        debt = max(self._spent[site] - _FOR_A_SITE - earned, self._total - _FOR_ALL - earned)
        return max(debt, 0.0) / _SHARE

    def allowance(self) -> float:
        """Return the seconds that following one warning may take."""
        spare = _FOR_ALL + _SHARE * (time.monotonic() - self._began) - self._total
        return LONGEST_FOLLOWING if spare > 0 else LONGEST_FOLLOWING / 10

    def charge(self, site: int, seconds: float, *, idle: bool) -> None:
        """Count time spent on a site. `idle` says that no bad value outlived its statement."""
        self._spent[site] += min(seconds * _WEIGHT_OF_IDLE, _FOR_A_SITE / 10) if idle else seconds
        self._total += seconds
