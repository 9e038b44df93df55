"""Lays out a federation as pictures: who did what in each round, and how long they took."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from firstfault._report.formats._axes import Axis, number
from firstfault._report.formats._charts import path_of
from firstfault._report.formats._federation import durations_of

Round = dict[str, Any]

# The worst first, which is what a cell of several rounds or clients shows. Each has a sign and a meaning.
STATUSES = {
    "died": ("\u2715", "its process died"),
    "stopped": ("S", "stopped at a fault of its own"),
    "raised": ("E", "failed with an error"),
    "rejected": ("R", "its update was rejected"),
    "late": ("L", "late"),
    "lost": ("\u2013", "lost when another client's process died"),
    "waiting": ("?", "not yet heard from"),
    "answered": ("\u2713", "answered"),
}
_SEVERITY = {status: position for position, status in enumerate(STATUSES)}
_MOST_CLIENTS = 30
_UNTROUBLED = 5  # how many of a larger federation are shown for comparison
_MOST_COLUMNS = 30
_WORDS_UP_TO = 6  # columns
_MOST_BARS = 12
_FAR = 20  # a limit this many times the slowest client would leave nothing to see


@dataclass
class Grid:
    """Shows the status of each client in each round of one stage."""

    stage: str
    columns: list[str]
    rows: list[tuple[str, list[tuple[str, str] | None]]]  # a client, and in each column its status and what to write
    invalid: list[bool]  # whether the aggregation of that column gave an invalid model
    rounds_in_column: int
    others: int  # how many clients share the last row
    statuses: list[str]


@dataclass
class Durations:
    """Shows how long each client took in one round."""

    round: Round
    bars: list[tuple[str, str, float, str]]  # client, status, length, words
    limit: float | None  # its position, unless it is off the scale
    others: int


@dataclass
class Trend:
    """Shows how long the rounds took."""

    across: Axis
    up: Axis
    paths: dict[str, str]


def grids(rounds: list[Round]) -> list[Grid]:
    """Return the grid of training, and that of evaluation if something went wrong in it or there was no training."""
    training, evaluation = ([round for round in rounds if round["stage"] == stage] for stage in ("train", "evaluate"))
    shown = [training, evaluation if not training or any(map(_is_troubled, evaluation)) else []]
    return [_grid(rounds_of_stage) for rounds_of_stage in shown if rounds_of_stage]


def _grid(rounds: list[Round]) -> Grid:
    size = math.ceil(len(rounds) / _MOST_COLUMNS)
    columns = [rounds[start : start + size] for start in range(0, len(rounds), size)]
    names, trouble = {}, dict[str, int]()
    for position, round in enumerate(rounds):
        for turn in round["clients"]:
            names[turn["node"]] = turn["client"]
            if turn["status"] != "answered":
                trouble.setdefault(turn["node"], position)
    by_name = sorted(names, key=lambda node: (len(names[node]), names[node]))
    if len(by_name) > _MOST_CLIENTS:
        by_name.sort(key=lambda node: trouble.get(node, math.inf))
        del by_name[min(len(trouble) + _UNTROUBLED, _MOST_CLIENTS - 1) :]
    row_of = {node: row for row, node in enumerate(by_name)}
    others = len(names) - len(by_name)
    labels = [names[node] for node in by_name] + [f"{others:,} others"] * bool(others)
    cells: list[list[tuple[str, str] | None]] = [[None] * len(columns) for _ in labels]
    for column, covered in enumerate(columns):
        turns: dict[int, list[dict[str, Any]]] = {}
        for turn in (turn for round in covered for turn in round["clients"]):
            turns.setdefault(row_of.get(turn["node"], -1), []).append(turn)
        for row, own in turns.items():
            cells[row][column] = _cell(own, len(columns) <= _WORDS_UP_TO)
    seen = {cell[0] for row in cells for cell in row if cell}
    return Grid(
        rounds[0]["stage"],
        [str(covered[0]["round"]) for covered in columns],
        list(zip(labels, cells, strict=True)),
        [any(round["outcome"] == "invalid" for round in covered) for covered in columns],
        size,
        others,
        [status for status in reversed(STATUSES) if status in seen],
    )


def _cell(turns: list[dict[str, Any]], in_words: bool) -> tuple[str, str]:
    counts = Counter(turn["status"] for turn in turns)
    status = min(counts, key=_SEVERITY.__getitem__)
    if not in_words:
        return status, STATUSES[status][0]
    if len(turns) > 1:
        return status, f"{counts[status]:,} {status}"
    timed = status == "answered" and turns[0]["seconds"] is not None
    return status, f"{STATUSES[status][0]} {seconds(turns[0]['seconds'])}" if timed else status


def durations(rounds: list[Round], fault: dict[str, Any] | None) -> Durations | None:
    """Return the durations of the round with the fault, or else of the first with trouble, or else of the slowest."""
    timed = [round for round in rounds if durations_of(round)]
    troubled = list(filter(_is_troubled, timed))
    faulty = [round for round in (*troubled, *timed) if fault and round["round"] == fault["round"]]
    if not timed:
        return None
    round = (faulty or troubled or [max(timed, key=lambda round: max(durations_of(round)))])[0]
    turns = [turn for turn in round["clients"] if turn["seconds"] is not None]
    turns.sort(key=lambda turn: (turn["status"] == "answered", -turn["seconds"]))
    slowest, limit = max(durations_of(round)), round["limit"]
    near = isinstance(limit, int | float) and 0 <= limit <= slowest * _FAR
    axis = Axis(0, max(slowest, limit if near else 0) * 1.04)
    bars = [
        (turn["client"], turn["status"], axis.at(turn["seconds"]), seconds(turn["seconds"]))
        for turn in turns[:_MOST_BARS]
    ]
    return Durations(round, bars, axis.at(limit) if near else None, len(turns) - len(bars))


def trend(rounds: list[Round]) -> Trend | None:
    """Return the times of the slowest and the median client in each round of training, if there are enough rounds."""
    timed = [(round, durations_of(round)) for round in rounds if round["stage"] == "train" and durations_of(round)]
    if len(timed) <= _WORDS_UP_TO:
        return None
    numbers = [round["round"] for round, _ in timed]
    if numbers != sorted(set(numbers)):  # several trainings, whose numbers start again
        numbers = list(range(1, len(timed) + 1))
    series = {"slowest": [max(own) for _, own in timed], "median": [statistics.median(own) for _, own in timed]}
    limits = [round["limit"] for round, _ in timed]
    if all(isinstance(limit, int | float) and 0 <= limit <= max(series["slowest"]) * _FAR for limit in limits):
        series["limit"] = limits
    across, up = Axis(numbers[0], numbers[-1], whole=True), Axis(0, 1.1 * max(map(max, series.values())) or 1)
    paths = {name: path_of(list(zip(numbers, own, strict=True)), across, up) for name, own in series.items()}
    return Trend(across, up, paths)


def seconds(value: float | str) -> str:
    """Format a duration with its unit."""
    return f"{number(value)} s"


def _is_troubled(round: Round) -> bool:
    return any(turn["status"] != "answered" for turn in round["clients"])
