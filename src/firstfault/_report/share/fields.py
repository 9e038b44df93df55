"""The types of a shared field. None of them takes free text, and a group takes only the fields that it declares."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Gate:
    """One pass through the allow-list. `refused` names each declared field whose value was not of its type."""

    strict: bool = False
    refused: list[str] = field(default_factory=list)


@dataclass
class Field:
    label: str  # what the owner's page calls it
    telling: bool = field(default=False, kw_only=True)  # allowed, but it can hint at the data, so --strict hides it
    required: bool = field(default=False, kw_only=True)

    def admit(self, value: Any, gate: Gate, where: str = "") -> Any:
        """The value as it may be shared, or else this type's blank."""
        if self.telling and gate.strict:
            return self.blank()
        if value is not None and self.fits(value):
            return self.passed(value, gate, where)
        if value is not None or self.required:
            gate.refused.append(where)
        return self.blank()

    def fits(self, value: Any) -> bool:
        raise NotImplementedError

    def passed(self, value: Any, gate: Gate, where: str) -> Any:
        return value

    def blank(self) -> Any:
        return None


class Flag(Field):
    def fits(self, value: Any) -> bool:
        return isinstance(value, bool)


class Whole(Field):
    def fits(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < 2**48


class Limit(Field):
    """Seconds that a setting gives."""

    def fits(self, value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value < 1e12


class Seconds(Limit):
    """Seconds that were measured. They grow with the data, so few digits are kept."""

    def passed(self, value: Any, gate: Gate, where: str) -> float:
        return float(f"{value:.{1 if gate.strict else 4 if value >= 100 else 3}g}")


@dataclass
class Choice(Field):
    choices: Iterable[str]

    def fits(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.choices


@dataclass
class Token(Field):
    """A name from the code."""

    pattern: str

    def fits(self, value: Any) -> bool:
        return isinstance(value, str) and value.isprintable() and re.fullmatch(self.pattern, value) is not None


class Size(Field):
    """What `size_class` gives."""

    def fits(self, value: Any) -> bool:
        return value in _CLASSES


class Extent(Size):
    """The size of one dimension, or "?"."""

    def fits(self, value: Any) -> bool:
        return value == "?" or super().fits(value)


@dataclass
class Many(Field):
    item: Field
    most: int

    def fits(self, value: Any) -> bool:
        return isinstance(value, list)

    def passed(self, value: Any, gate: Gate, where: str) -> list[Any]:
        gate.refused += [where] * (None in value)
        items = (self.item.admit(each, gate, where) for each in value[: self.most])
        return [each for each in items if each is not None]

    def blank(self) -> list[Any]:
        return []


@dataclass
class Named(Field):
    """A mapping whose keys are names from the code."""

    key: Field
    item: Field
    most: int

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict)

    def passed(self, value: Any, gate: Gate, where: str) -> dict[str, Any]:
        pairs = [(self.key.admit(key, gate, where), self.item.admit(each, gate, where)) for key, each in value.items()]
        return dict([pair for pair in pairs if None not in pair][: self.most])

    def blank(self) -> dict[str, Any]:
        return {}


@dataclass
class Group(Field):
    fields: dict[str, Field]

    def fits(self, value: Any) -> bool:
        return isinstance(value, dict)

    def passed(self, value: Any, gate: Gate, where: str) -> dict[str, Any] | None:
        inside = f"{where}." if where else ""
        group = {name: each.admit(value.get(name), gate, inside + name) for name, each in self.fields.items()}
        return None if any(each.required and group[name] is None for name, each in self.fields.items()) else group


_CLASSES = ("0", *(f"{10**power}-{10 ** (power + 1) - 1}" for power in range(19)))


def size_class(number: object) -> str | None:
    """Only how many digits it has: "0", "1-9", "10-99" and so on."""
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e19:
        return None
    return _CLASSES[len(str(math.floor(number))) if number >= 1 else 0]


def size_floor(size: str) -> int:
    """The least number of a class."""
    return int(size.partition("-")[0])
