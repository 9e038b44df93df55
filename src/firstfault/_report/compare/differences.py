"""Defines a difference between two runs, and formats the values in it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_MOST_LISTED = 5


class Topic(enum.IntEnum):
    """Ranks the subjects of differences, the most important first."""

    OUTCOME = enum.auto()
    CLIENTS = enum.auto()
    FINDINGS = enum.auto()
    MODEL = enum.auto()
    INPUTS = enum.auto()
    NUMBERS = enum.auto()
    WARNINGS = enum.auto()
    DATA = enum.auto()
    CODE = enum.auto()
    VERSIONS = enum.auto()
    SETTINGS = enum.auto()
    ROUNDING = enum.auto()
    LENGTH = enum.auto()
    TIMINGS = enum.auto()
    COVERAGE = enum.auto()


@dataclass
class Difference:
    """Describes one way in which run A differs from run B."""

    topic: Topic
    summary: str
    a: Any = None
    b: Any = None
    matters: bool = True
    round: int | None = None
    step: int | None = None
    last_step: int | None = None  # it lies between `step` and this, where the history is coarse
    layer: str | None = None
    location: dict[str, Any] | None = None
    cause: str | None = None
    fix: str | None = None
    notes: list[str] = field(default_factory=list)
    slower: str | None = None  # the run that this makes slower, or shows to be

    def stored(self) -> dict[str, Any]:
        """Return the fields that the JSON format has."""
        fields = {name: value for name, value in vars(self).items() if name != "slower"}
        return {**fields, "topic": self.topic.name.lower()}


def contrast(topic: Topic, subject: str, a: object, b: object, *, matters: bool = True) -> Difference:
    """Make a difference that states one value of each run."""
    return Difference(topic, f"{subject} is {a} in A and {b} in B", a, b, matters)


def listed(names: Sequence[str]) -> str:
    """Join the first few names with commas and "and", and count the rest."""
    shown = [*names[:_MOST_LISTED], *([f"{len(names) - _MOST_LISTED:,} more"] if len(names) > _MOST_LISTED else [])]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def seconds(stored: float | str) -> str:
    """Format a duration with its unit."""
    if 0 < (value := float(stored)) < 0.1:
        return f"{value * 1000:.2g} ms" if value < 0.0995 else "0.1 s"
    return f"{value:,.0f} s" if value >= 100 else f"{value:.3g} s"


def distinguish(a: float, b: float) -> tuple[str, str]:
    """Format two numbers with as few digits as tell them apart, and at least three."""
    digits = next((digits for digits in range(3, 10) if f"{a:.{digits}g}" != f"{b:.{digits}g}"), 3)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
