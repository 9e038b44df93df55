"""Formats a federation's rounds as a table of text."""

from typing import Any

from firstfault._report.formats._wording import first_few

_MOST_ROWS = 20
_MOST_NAMED = 5
_COLUMNS = ("round", "asked", "answered", "slowest", "result", "clients")


def table(federation: dict[str, Any] | None) -> list[str]:
    """Return the table's lines. A long run keeps the first rounds in which something went wrong, and the last ones."""
    rounds = [round for round in (federation["rounds"] if federation else ()) if round["stage"] == "train"]
    if not rounds:
        return []
    troubled = [position for position, round in enumerate(rounds) if _trouble(round) or round["outcome"] == "invalid"]
    shown = sorted({*troubled[: _MOST_ROWS // 2], *range(len(rounds))[-_MOST_ROWS // 2 :]})
    rows = [_COLUMNS, *(_row(rounds[position]) for position in shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_COLUMNS))]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return lines + ([f"and {len(rounds) - len(shown):,} more, in --format json"] if len(shown) < len(rounds) else [])


def durations_of(round: dict[str, Any]) -> list[float]:
    """Return the seconds that the clients of a round took, as far as they are known."""
    return [turn["seconds"] for turn in round["clients"] if turn["seconds"] is not None]


def _row(round: dict[str, Any]) -> tuple[str, ...]:
    slowest = max(durations_of(round), default=None)
    counts = (str(round[name]) for name in ("round", "asked", "answered"))
    return (*counts, "" if slowest is None else f"{slowest:.1f} s", round["outcome"] or "", _trouble(round))


def _trouble(round: dict[str, Any]) -> str:
    names: dict[str, list[str]] = {}
    for turn in sorted(round["clients"], key=lambda turn: (turn["status"], len(turn["client"]), turn["client"])):
        if turn["status"] != "answered":
            names.setdefault(turn["status"], []).append(turn["client"])
    return "; ".join(f"{status}: {first_few(clients, _MOST_NAMED)}" for status, clients in names.items())
