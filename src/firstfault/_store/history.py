"""Reads the series of steps in the event logs, groups parameters into layers, and thins the series for a report."""

from __future__ import annotations

import os

from firstfault import _native
from firstfault._base.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from firstfault._store.event_log import Log

MOST_CHARTS = 16
POINTS = 200
LAYERS = 48
_THROUGH = " .. "


class StoredSeries:
    """Locates one series in an event log."""

    def __init__(self, log: Log, event: dict[str, Any]) -> None:
        self.pid, self.namespace, self.path = log.pid, log.namespace, log.path or ""
        self.slot: int = event["slot"]
        self.rank: int | None = event["rank"]
        self.layers: list[str] = event["layers"]
        self.time: int = event["time"]

    def read(self) -> _native.Series:
        """Read the series, or raise UsageError."""
        try:
            return _native.read_series(os.fsencode(self.path), self.slot)
        except _native.EventLogError as error:
            raise UsageError(f"cannot read the event log {self.path}: {error}") from None


def stored(logs: Sequence[Log]) -> list[StoredSeries]:
    """Return the series of these logs, by rank and then by when they began."""
    found = [StoredSeries(log, event) for log in logs if log.path for event in log.events if event["type"] == "series"]
    return sorted(found, key=lambda series: (series.rank or 0, series.time))


def layers_of(names: Sequence[str], most: int) -> tuple[list[str], list[int]]:
    """Return at most `most` layers, and each parameter's position. A layer is a name up to its last dot or slash."""
    own = [name[:cut] if (cut := max(name.rfind("."), name.rfind("/"))) > 0 else name for name in names]
    positions = {layer: position for position, layer in enumerate(dict.fromkeys(own))}
    group = _group(len(positions), most)
    return _grouped(list(positions), group), [positions[layer] // group for layer in own]


def charts(logs: Sequence[Log], faulty: tuple[int, str | None] | None, damage: list[str]) -> list[dict[str, Any]]:
    """Return the report's `history`, which begins with the process that has the fault."""
    entries = []
    for series in sorted(stored(logs), key=lambda series: (series.pid, series.namespace) != faulty)[:MOST_CHARTS]:
        group = _group(len(series.layers), LAYERS)
        try:
            steps, columns = series.read().chart(POINTS, group)
        except UsageError as error:
            damage.append(str(error))
            continue
        if steps:
            loss, rate, gradient, _, *norms = columns
            layers = zip(_grouped(series.layers, group), norms, strict=False)
            known = {name: values for name, values in layers if values.count(None) < len(values)}
            curves = {"loss": loss, "learning_rate": rate, "gradient_norm": gradient, "layers": known}
            process = {"pid": series.pid} | ({"namespace": series.namespace} if series.namespace else {})
            entries.append({**process, "rank": series.rank, "steps": steps, **curves})
    return entries


def _group(count: int, most: int) -> int:
    return max(1, -(-count // max(most, 1)))


def _grouped(layers: list[str], group: int) -> list[str]:
    spans = [layers[start : start + group] for start in range(0, len(layers), group)]
    return [
        span[0] if len(span) == 1 else span[0].split(_THROUGH)[0] + _THROUGH + span[-1].split(_THROUGH)[-1]
        for span in spans
    ]
