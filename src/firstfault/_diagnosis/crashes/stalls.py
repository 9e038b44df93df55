"""Measures how long the program has gone without progress, and how long it usually does."""

import time

LEAST_WARNING_SECONDS = 30.0
WARNING_FACTOR = 20
_LONGEST_TICK = 2.0  # after a longer one, the whole job was suspended, or we were busy


class StallClock:
    """Counts the seconds since the last progress."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.reported = False
        self._progress: object = None
        self._longest = 0.0  # between two steps
        self._training = False
        self._ticked = time.monotonic()

    def tick(self, progress: object, *, training: bool, paused: bool) -> None:
        """Add the time since the last call, or start again if `progress` has changed or the timer is `paused`."""
        now = time.monotonic()
        passed, self._ticked = min(now - self._ticked, _LONGEST_TICK), now
        if paused:
            self.seconds = 0.0
        elif progress == self._progress:
            self.seconds += passed
        else:
            if self._training:
                self._longest = max(self._longest, self.seconds)
            self._progress, self._training, self.seconds, self.reported = progress, training, 0.0, False

    @property
    def is_unusual(self) -> bool:
        """Return whether training has stood still far longer than it ever has."""
        return self._training and self.seconds > max(LEAST_WARNING_SECONDS, WARNING_FACTOR * self._longest)
