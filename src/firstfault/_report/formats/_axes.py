"""Scales the charts. A position is a percentage, so that a chart takes any width while its text keeps its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_LARGEST = 1e300  # so that the difference of two values is finite
_LOG_BEYOND = 50


@dataclass(frozen=True)
class Axis:
    """Maps values to positions, on a linear or a logarithmic scale."""

    low: float
    high: float
    log: bool = False  # then `low` and `high` are exponents
    whole: bool = False

    @classmethod
    def around(cls, values: Sequence[float]) -> Axis:
        """Choose an axis for these finite values. A logarithmic one puts zeros at its foot."""
        low, high = _bounded(min(values)), _bounded(max(values))
        least = min((value for value in values if value > 0), default=math.inf)
        if low >= 0 and high > least * _LOG_BEYOND:
            return cls(math.floor(math.log10(least)), math.ceil(math.log10(high)), log=True, whole=True)
        margin = max((high - low) / 20, abs(high) / 100) or 1
        return cls(max(low - margin, 0) if low >= 0 else low - margin, high + margin)

    def at(self, value: float) -> float:
        """Return the position of a value, from 0 to 100."""
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        return self._position(_bounded(value))

    def ticks(self, most: int = 4) -> list[tuple[float, str]]:
        """Return the position and label of each round value on the axis."""
        rough = max((self.high - self.low) / most, 1 if self.whole else 1 / _LARGEST)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        values = [gap * index for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(self._position(value), self._label(value)) for value in values]

    def _position(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low or 1), 0), 1), 2)

    def _label(self, value: float) -> str:
        return number(10.0**value) if self.log else f"{value:,.0f}" if self.whole else number(value)


def number(value: float | str | None) -> str:
    """Format a number briefly. A report holds NaN and the infinities as strings."""
    if value is None or isinstance(value, str):
        return value or ""
    if 1000 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)
