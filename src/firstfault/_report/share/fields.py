"""Defines the types of shared fields. None takes free text, and a group takes only the fields that it declares."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

SIZES = ("0", *(f"{10**power}-{10 ** (power + 1) - 1}" for power in range(19)))


@dataclass
class Gate:
    """Tracks one pass through the allow-list. `refused` names each declared field whose value was not of its type."""

    strict: bool = False
    refused: list[str] = field(default_factory=list)


@dataclass
class Field:
    """Declares one field of share.json."""

    label: str  # what the owner's page calls it
    sensitive: bool = field(default=False, kw_only=True)  # allowed, but it can hint at the data, so --strict hides it
    required: bool = field(default=False, kw_only=True)

    def admit(self, value: Any, gate: Gate, where: str = "") -> Any:
        """Return the value as it may be shared, or else this type's blank."""
        if self.sensitive and gate.strict:
            return self.blank()
        if value is not None and self.fits(value):
            return self.passed(value, gate, where)
        if value is not None or self.required:
            gate.refused.append(where)
        return self.blank()

    def fits(self, value: Any) -> bool:
        """Return whether the value is of this type."""
        raise NotImplementedError

    def passed(self, value: Any, gate: Gate, where: str) -> Any:
        """Return what is kept of a value that fits."""
        return value

    def blank(self) -> Any:
        """Return the value that stands for unknown or hidden."""
        return None


class Flag(Field):
    """Takes true or false."""

    def fits(self, value: Any) -> bool:
        return isinstance(value, bool)


class Whole(Field):
    """Takes a whole number."""

    def fits(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < 2**48


class Limit(Field):
    """Takes the seconds that a setting gives."""

    def fits(self, value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value < 1e12


class Seconds(Limit):
    """Takes seconds that were measured. They grow with the data, so few digits are kept."""

    def passed(self, value: Any, gate: Gate, where: str) -> float:
        return float(f"{value:.{1 if gate.strict else 4 if value >= 100 else 3}g}")


@dataclass
class Choice(Field):
    """Takes one of a fixed set of strings."""

    choices: Iterable[str]

    def fits(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.choices


@dataclass
class Token(Field):
    """Takes a name from the code, which must match a pattern."""

    pattern: str

    def fits(self, value: Any) -> bool:
        return isinstance(value, str) and value.isprintable() and re.fullmatch(self.pattern, value) is not None


@dataclass
class Size(Choice):
    """Takes what `size_class` gives."""

    choices: Iterable[str] = SIZES


@dataclass
class Many(Field):
    """Takes a list of bounded length."""

    item: Field
    most: int

    def fits(self, value: Any) -> bool:
        return isinstance(value, list)

    def passed(self, value: Any, gate: Gate, where: str) -> list[Any]:
        gate.refused += [where] * (None in value)
        items = (self.item.admit(item, gate, where) for item in value[: self.most])
        return [item for item in items if item is not None]

    def blank(self) -> list[Any]:
        return []


@dataclass
class Named(Field):
    """Takes a mapping whose keys are names from the code."""

    key: Field
    item: Field
    most: int

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict)

    def passed(self, value: Any, gate: Gate, where: str) -> dict[str, Any]:
        pairs = [(self.key.admit(key, gate, where), self.item.admit(item, gate, where)) for key, item in value.items()]
        return dict([pair for pair in pairs if None not in pair][: self.most])

    def blank(self) -> dict[str, Any]:
        return {}


@dataclass
class Group(Field):
    """Takes the fields that it declares, and drops all others."""

    fields: dict[str, Field]

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict)

    def passed(self, value: Any, gate: Gate, where: str) -> dict[str, Any] | None:
        inside = f"{where}." if where else ""
        group = {name: kind.admit(value.get(name), gate, inside + name) for name, kind in self.fields.items()}
        return None if any(kind.required and group[name] is None for name, kind in self.fields.items()) else group


def size_class(number: object) -> str | None:
    """Return only how many digits a number has: "0", "1-9", "10-99" and so on."""
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e19:
        return None
    return SIZES[len(str(math.floor(number))) if number >= 1 else 0]


def size_text(size: int | str | None) -> str:
    """Format a number or a class of sizes."""
    return "?" if size in (None, "?") else " to ".join(f"{int(end):,}" for end in str(size).split("-"))


def size_floor(size: str) -> int:
    """Return the least number of a class."""
    return int(size.partition("-")[0])
