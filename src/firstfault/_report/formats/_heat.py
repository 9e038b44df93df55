"""Lays out a heat map of each layer's gradient norm at each step, against what is usual for that layer."""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

from firstfault._report.formats._axes import Axis

_MOST_ROWS = 48
COLUMNS = 120
_FALLS, _RISES = (100, 10, 3, 1.5), (1.5, 3, 10, 100, 10_000)
_RATIOS = (*(1 / factor for factor in _FALLS), *_RISES)
LEGEND = (
    "0",
    *(f"\u00f7{factor}" for factor in _FALLS),
    "usual",
    *(f"\u00d7{factor:,}" for factor in _RISES),
    "NaN, Inf",
)
_ZERO, _USUAL, _BAD = 0, LEGEND.index("usual"), len(LEGEND) - 1


@dataclass
class HeatMap:
    """Holds the rows' names, and an SVG path for each level."""

    names: list[str]
    paths: dict[int, str]  # the cells of each level in LEGEND
    layers_in_row: int


def heat_map(entry: dict[str, Any], axis: Axis, trouble: int | None) -> HeatMap | None:
    """Return the heat map. A cell shows its most unusual value, and values before step `trouble` count as usual."""
    steps, layers = entry["steps"], list((entry.get("layers") or {}).items())
    if not layers or len(steps) < 2:
        return None
    # A value stands for all the steps up to the next.
    edges = [round(axis.at(step - 0.5) * COLUMNS / 100) for step in (*steps, steps[-1] + 1)]
    inside = [position for position, step in enumerate(steps) if axis.low <= step <= axis.high]
    calm = max(bisect.bisect_left(steps, trouble), 1) if trouble is not None else len(steps)
    size = math.ceil(len(layers) / _MOST_ROWS)
    names, paths = [], dict[int, str]()
    for row, start in enumerate(range(0, len(layers), size)):
        group = layers[start : start + size]
        names.append((group[0][0] or "(model)") + (f" +{len(group) - 1}" if len(group) > 1 else ""))
        cells: list[int | None] = [None] * COLUMNS
        for _, values in group:
            usual = _usual(values[:calm]) or _usual(values)
            for position in inside:
                if position < len(values) and values[position] is not None:
                    level, end = _level(float(values[position]), usual), max(edges[position + 1], 1)
                    for column in range(min(edges[position], end - 1), end):
                        known = cells[column]
                        cells[column] = level if known is None else max(known, level, key=_strangeness)
        column = 0
        for shade, same in itertools.groupby(cells):
            width = len(list(same))
            if shade is not None:
                paths[shade] = paths.get(shade, "") + f"M{column} {row}h{width}v.94h-{width}z"
            column += width
    return HeatMap(names, paths, size) if paths else None


def _usual(values: list[Any]) -> float:
    positive = [value for value in values if isinstance(value, int | float) and 0 < value < math.inf]
    return statistics.median_low(positive) if positive else 0


def _level(value: float, usual: float) -> int:
    if not math.isfinite(value):
        return _BAD
    return 1 + bisect.bisect(_RATIOS, value / usual) if value > 0 else _ZERO


def _strangeness(level: int) -> tuple[int, int]:
    return abs(level - _USUAL), level
