"""Defines the limits that a fault has shown a field to have, such as its valid range or its greatest length."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from firstfault._base import debug, findings
from firstfault._base.findings import BadValue
from firstfault._diagnosis.quarantine import values

_LARGE, _TINY = 1e3, 1e-30
_MOST_GUESSES = 12
_NUMBER = r"[-+]?(?:inf|[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?)"
_RANGE = re.compile(rf"sample(.*) from ({_NUMBER}) to ({_NUMBER})((?: or {_NUMBER})*)")
_LENGTH = re.compile(r"sample(.*) at most ([0-9]{1,18}) long(?: on axis ([0-9]))?")


@dataclass(frozen=True)
class Range:
    """Says which values a field may have."""

    field: str
    low: float
    high: float
    allowed: tuple[float, ...] = ()

    def __str__(self) -> str:
        others = "".join(f" or {value:.15g}" for value in self.allowed)
        return f"sample{self.field} from {self.low:.15g} to {self.high:.15g}{others}"

    def broken_by(self, value: Any) -> str:
        """Return what is wrong with this value of the field, or "" if nothing is."""
        if isinstance(value, int | float) and self.low <= value <= self.high:
            return ""
        if (array := values.as_numpy(value)) is None or array.dtype.kind not in "iuf":
            return ""
        outside = array[(array < self.low) | (array > self.high)]
        for allowed in self.allowed:
            outside = outside[outside != allowed]
        return f"it holds {outside[0]}" if outside.size else ""


@dataclass(frozen=True)
class Length:
    """Says how long a field may be."""

    field: str
    most: int
    axis: int = 0

    def __str__(self) -> str:
        return f"sample{self.field} at most {self.most} long" + f" on axis {self.axis}" * bool(self.axis)

    def broken_by(self, value: Any) -> str:
        """Return what is wrong with this value of the field, or "" if nothing is."""
        is_flat_list = isinstance(value, list | tuple) and not self.axis
        shape = (len(value),) if is_flat_list else getattr(values.as_numpy(value), "shape", ())
        return f"its length is {shape[self.axis]}" if len(shape) > self.axis and shape[self.axis] > self.most else ""


@dataclass(frozen=True)
class Varied:
    """Says that a field's values are not all the same, as those of a blank image or a fully masked target are."""

    field: str

    def __str__(self) -> str:
        return f"sample{self.field} not constant"

    def broken_by(self, value: Any) -> str:
        """Return what is wrong with this value of the field, or "" if nothing is."""
        if (array := values.as_numpy(value)) is None or array.dtype.kind not in "biuf" or array.size == 1:
            return ""
        return "it is empty" if not array.size else f"all are {array.max()}" if array.min() == array.max() else ""


@dataclass(frozen=True)
class Finite:
    """Says that a field holds no NaN or Inf, for a table whose other columns may."""

    field: str

    def __str__(self) -> str:
        return f"sample{self.field} finite"

    def broken_by(self, value: Any) -> str:
        """Return what is wrong with this value of the field, or "" if nothing is."""
        found = values.first_bad(value, (), ())
        return findings.label(found[1]) if found else ""


Limit = Range | Length | Varied | Finite


def is_bad(sample: object, limits: Iterable[Limit], dataset: object) -> bool:
    """Return whether a sample breaks one of the limits, or holds a NaN or an Inf."""
    with debug.tolerate():  # it may lack the field
        if any(limit.broken_by(values.getter(limit.field)(sample)) for limit in limits):
            return True
    return values.first_bad(sample, (), values.shared_by(dataset)) is not None


def shows_in_outline(limit: Limit, value: Any) -> bool:
    """Return whether every sample with the same outline breaks the limit too. An outline leaves out the floats."""
    return isinstance(limit, Length | Finite) or values.as_numpy(value).dtype.kind in "biu"


def parse(text: str) -> Limit:
    """Read a limit as it is printed, or raise ValueError."""
    limit: Limit
    if found := _RANGE.fullmatch(text):
        limit = Range(found[1], float(found[2]), float(found[3]), tuple(map(float, found[4].split(" or ")[1:])))
    elif found := _LENGTH.fullmatch(text):
        limit = Length(found[1], int(found[2]), int(found[3] or 0))
    elif found := re.fullmatch("sample(.*) (not constant|finite)", text):
        limit = Finite(found[1]) if found[2] == "finite" else Varied(found[1])
    else:
        raise ValueError(f"{text[:80]!r} is not like `sample[1] from 0 to 9` or `sample['ids'] at most 512 long`")
    values.getter(limit.field)
    return limit


def shown_by(bad_values: Iterable[BadValue], fields: list[Any]) -> list[Limit]:
    """Return the limits that the blamed sample itself breaks. `fields` are those of `Blamed.content`."""
    arrays = [field for field in fields if hasattr(field.value, "dtype")]
    return _writable(limit for bad in bad_values for limit in _candidates(bad, arrays))


def not_finite(fields: list[Any]) -> list[Limit]:
    """Return a limit for each field that holds a NaN or an Inf."""
    return _writable(limit for field in fields if (limit := Finite(field.path)).broken_by(field.value))


def guessed_from(fields: list[Any]) -> list[Limit]:
    """Return limits that a sample with no invalid value breaks, likeliest first. A sweep keeps one that others obey."""
    arrays = {field.path: field.value for field in fields if hasattr(field.value, "dtype")}
    floats = {path: array for path, array in arrays.items() if array.dtype.kind == "f" and array.size}
    sizes = {path: float(abs(array).max()) for path, array in floats.items()}
    bounds = {
        path: 10.0 ** (math.floor(math.log10(size)) - 1) for path, size in sizes.items() if _LARGE <= size < math.inf
    }
    guesses: list[Limit] = [*map(Varied, arrays), *(Range(path, -bound, bound) for path, bound in bounds.items())]
    guesses += [Range(path, low, math.inf) for low in (0, _TINY) for path in floats]
    return _writable(guess for guess in guesses if guess.broken_by(arrays[guess.field]))[:_MOST_GUESSES]


def _writable(limits: Iterable[Limit]) -> list[Limit]:
    found = []
    for limit in limits:
        with debug.tolerate():  # a key may be an object that cannot be written down
            found.append(parse(str(limit)))
    return found


def _candidates(bad: BadValue, fields: list[Any]) -> Iterator[Limit]:
    from firstfault._diagnosis.samples import marks

    fields = [field for field in fields if bad.field in (None, field.path)]
    if bad.problem == "range":
        bounds = -math.inf if bad.low is None else bad.low, math.inf if bad.high is None else bad.high
        yield from (Range(field.path, *bounds, bad.allowed) for field in marks.out_of_range(fields, bad))
    elif bad.problem == "length" and bad.high is not None:
        most = int(bad.high)
        yield from (Length(field.path, most, axis) for field, axis in marks.too_long(fields, bad, most))
