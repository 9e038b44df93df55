"""A federation's rounds, as lines of text."""

from __future__ import annotations

from firstfault._base.terminal import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_ROWS = 20
_MOST_NAMED = 5
_COLUMNS = ("round", "asked", "answered", "slowest", "result", "clients")


def work(federation: dict[str, Any]) -> list[str]:
    if rounds := federation["rounds"]:
        return [counted(sum(each["stage"] == "train" for each in rounds) or len(rounds), "round")]
    return [counted(federation["messages"], "message")] if federation["messages"] else []


def table(federation: dict[str, Any] | None) -> list[str]:
    """Of a long run, the first rounds in which something went wrong, and the last ones."""
    rounds = [each for each in (federation["rounds"] if federation else ()) if each["stage"] == "train"]
    if not rounds:
        return []
    troubled = [position for position, each in enumerate(rounds) if _trouble(each) or each["outcome"] == "invalid"]
    shown = sorted({*troubled[: _MOST_ROWS // 2], *range(len(rounds))[-_MOST_ROWS // 2 :]})
    rows = [_COLUMNS, *(_row(rounds[position]) for position in shown)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_COLUMNS))]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return lines + ([f"and {len(rounds) - len(shown):,} more, in --format json"] if len(shown) < len(rounds) else [])


def _row(round: dict[str, Any]) -> tuple[str, ...]:
    slowest = max((turn["seconds"] for turn in round["clients"] if turn["seconds"] is not None), default=None)
    counts = (str(round[name]) for name in ("round", "asked", "answered"))
    return (*counts, "" if slowest is None else f"{slowest:.1f} s", round["outcome"] or "", _trouble(round))


def _trouble(round: dict[str, Any]) -> str:
    names: dict[str, list[str]] = {}
    for turn in sorted(round["clients"], key=lambda turn: (turn["status"], len(turn["client"]), turn["client"])):
        if turn["status"] != "answered":
            names.setdefault(turn["status"], []).append(turn["client"])
    return "; ".join(
        f"{status}: {', '.join(each[:_MOST_NAMED])}"
        + (f" and {len(each) - _MOST_NAMED:,} more" * (len(each) > _MOST_NAMED))
        for status, each in names.items()
    )
