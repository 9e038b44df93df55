"""Lays out the history of a run as line charts and heat maps, whose size does not grow with the run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstfault._report.formats._axes import Axis
from firstfault._report.formats._heat import HeatMap, heat_map

if TYPE_CHECKING:
    from firstfault._report.model import Report

SERIES = {"loss": "Loss", "gradient_norm": "Gradient norm", "learning_rate": "Learning rate"}
_MOST_OPTIMIZERS = 4
_MOST_SKIPS = 50
_COLUMNS = 400
_CLOSE_STEPS = 30  # how much of the time before a fault its close view shows, at least


@dataclass
class Line:
    """Draws one series."""

    title: str
    log: bool
    ticks: list[tuple[float, str]]
    path: str
    bad: list[int]  # where it was NaN or Inf


@dataclass
class Mark:
    """Marks a step on the charts."""

    sort: str  # onset, fault or skip
    step: int
    label: str = ""


@dataclass
class View:
    """Groups the charts of one optimizer over one span of steps."""

    title: str
    axis: Axis
    marks: list[Mark]
    lines: list[Line]
    heat: HeatMap | None
    coarse: bool  # some points stand for many steps


def views(report: Report) -> tuple[list[View], int]:
    """Return the views, those of the process with the fault first, and the number of optimizers that are left out."""
    entries = [entry for entry in report["history"] if entry["steps"]]
    pids = [(entry["pid"], entry.get("namespace")) for entry in entries]
    pid = (fault["pid"], fault.get("namespace")) if (fault := report["fault"]) and fault["pid"] else None
    if len(set(pids)) == 1 and report["fault"] and report["fault"]["kind"] in ("crash", "hang"):
        pid = pids[0]  # a loader's worker counts the steps of the process that it feeds
    shown = []
    for position in sorted(range(len(entries)), key=lambda index: pids[index] != pid)[:_MOST_OPTIMIZERS]:
        entry = entries[position]
        names = [f"process {entry['pid']}" if entry["rank"] is None else f"rank {entry['rank']}"] * (len(set(pids)) > 1)
        names += [f"optimizer {pids[: position + 1].count(pids[position])}"] * (pids.count(pids[position]) > 1)
        marks = _marks(report, entry) if pids[position] == pid or (len(set(pids)) == 1 and pid is None) else []
        shown += _views_of(entry, names, marks)
    return shown, max(len(entries) - _MOST_OPTIMIZERS, 0)


def _marks(report: Report, entry: dict[str, Any]) -> list[Mark]:
    fault = report["fault"]
    marks = [Mark("skip", skip["step"]) for skip in report["skips"][:_MOST_SKIPS] if skip["step"] is not None]
    onsets = [early["step"] for early in report["warnings"] if early["code"] == "FF0702" and early["step"] is not None]
    step = fault["step"] if fault else None
    if fault and step is not None and fault["kind"] == "divergence":
        finite = [at for at, value in points(entry, "gradient_norm") if math.isfinite(value)]
        onsets, step = [step], None
        marks += [Mark("fault", at, f"last finite step, {at:,}") for at in finite[-1:]]
    if step is not None:
        marks.append(Mark("fault", step, f"fault, step {step:,}"))
    return [Mark("onset", at, f"onset, step {at:,}") for at in onsets[:1]] + marks


def _views_of(entry: dict[str, Any], names: list[str], marks: list[Mark]) -> list[View]:
    events = [mark.step for mark in marks if mark.label]
    first, last = min([entry["steps"][0], *events]), max([entry["steps"][-1], *events])
    spans = [("the whole run", first, last)]
    if events:
        reach = max(2 * (max(events) - min(events)), _CLOSE_STEPS)
        start, end = max(min(events) - reach, first), min(max(events) + reach // 3, last)
        if (end - start) * 5 < last - first and sum(start <= step <= end for step in entry["steps"]) > 3:
            spans.insert(0, (f"steps {start:,} to {end:,}", start, end))
    found: list[View] = []
    for title, start, end in spans:
        axis = Axis(start, max(end, start + 1), whole=True)
        series = {name: [point for point in points(entry, name) if start <= point[0] <= end] for name in SERIES}
        if len({value for _, value in series["learning_rate"]}) < 2:
            del series["learning_rate"]
        lines = [line for name, own in series.items() if (line := line_of(SERIES[name], own, axis))]
        heat = None if found else heat_map(entry, axis, min(events, default=None))
        title = ", ".join([*names, title]) if len(spans) > 1 or not names else ", ".join(names)
        if lines or heat:
            near = [mark for mark in marks if start <= mark.step <= end]
            gaps = [after - step for step, after in itertools.pairwise(entry["steps"]) if start <= step < end]
            found.append(View(title.capitalize(), axis, near, lines, heat, bool(gaps) and max(gaps) > min(gaps)))
    return found


def points(entry: dict[str, Any], name: str) -> list[tuple[int, float]]:
    """Return the step and value of each known point of a series."""
    values = zip(entry["steps"], entry.get(name) or (), strict=False)
    return [(step, float(value)) for step, value in values if value is not None]


def line_of(title: str, values: Sequence[tuple[int, float]], across: Axis) -> Line | None:
    """Return the chart of a series, or None if it has no finite value."""
    finite = [(step, value) for step, value in values if math.isfinite(value)]
    if not finite:
        return None
    axis = Axis.around([value for _, value in finite])
    bad = sorted({round(across.at(step)) for step, value in values if not math.isfinite(value)})
    return Line(title, axis.log, axis.ticks(), path_of(finite, across, axis), bad)


def path_of(values: Sequence[tuple[int, float]], across: Axis, up: Axis) -> str:
    """Return an SVG path that keeps the least and the greatest value of each column, so that no spike is lost."""
    placed = [(across.at(step), round(100 - up.at(value), 1)) for step, value in values]
    kept = []
    for _, column in itertools.groupby(placed, lambda point: int(point[0] * _COLUMNS / 100)):
        ranked = sorted(column, key=lambda point: point[1])
        kept += sorted({ranked[0], ranked[-1]})
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in kept) + "h0"  # h0 makes a dot of a single point
