"""Describes the bad value that a check finds after a step, and holds the tests that every framework's checks share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._native import Stats, check_state

# A search for the loss scale is over long before either: below 1, the scale is not what makes a gradient overflow.
_MANY_SKIPS, TINY_SCALE = 20, 2.0**-6


@dataclass
class Symptom:
    """Describes a bad value in a model's state or loss. A diagnosis starts from it."""

    name: str
    role: str  # "parameter", "gradient", "loss", "optimizer", "buffer", "statistic", "clip", "error" or "other"
    stats: Stats
    variable: Any = None  # in JAX, the position of the result
    invalid: Message | None = None  # why the rules of state refuse it
    error: str = ""  # the type of the exception
    harmless: bool = False  # it is the loss, and every variable is sound
    inherited: bool = False  # it was just as bad before the step


def most_urgent(symptoms: Iterable[Symptom | None], roles: Sequence[str]) -> Symptom | None:
    """Return the symptom whose role comes first in `roles`, preferring one that is older than the step."""
    return min(filter(None, symptoms), key=lambda found: (roles.index(found.role), not found.inherited), default=None)


def holds_squares(name: str) -> bool:
    """Return whether a tensor of this name is a variance or a second moment, which may not be negative."""
    return check_state(name, Stats(1, min=-1.0, max=-1.0)) is not None


def is_unusual(stats: Stats, squares: bool) -> bool:
    """Return whether a tensor holds NaN or Inf, or a negative value although it `squares`."""
    return stats.bad or (squares and stats.min < 0)


def is_invalid(stats: Stats, squares: bool) -> bool:
    """Return whether a tensor is unusual in a way that cannot be deliberate. -inf may be a mask."""
    return stats.nan > 0 or stats.inf > stats.negative_inf or (squares and stats.min < 0)


def is_worse(stats: Stats, before: Stats) -> bool:
    """Return whether a tensor has more bad values than before. Those that it already had may be deliberate."""
    return stats.nan > before.nan or stats.nan + stats.inf > before.nan + before.inf


def is_scale_hopeless(skips: int, scale: float) -> bool:
    """Return whether a loss scaler has skipped so many steps in a row that no scale will help."""
    return skips >= _MANY_SKIPS and scale <= TINY_SCALE
