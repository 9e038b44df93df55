"""Finds the bad values in a sample's fields, and says what is wrong with each field."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firstfault._base.catalogue import Message
from firstfault._base.findings import BadValue
from firstfault._diagnosis.samples.copying import Field

# The names that a field usually has, by the noun for its values.
_NAMES = {"label": r"label|target|class|\by\b", "target": r"label|target|mask|\by\b", "token id": r"ids|token"}


@dataclass
class Marks:
    """Holds what is wrong with one field."""

    mask: Any = None  # true at each bad value, or None if there is none
    problems: list[str] = field(default_factory=list)

    def add(self, mask: Any, array: Any, key: str, **facts: Any) -> None:
        """Mark the values where `mask` is true, if there are any, and word the problem."""
        if count := int(np.count_nonzero(mask)):
            at = np.unravel_index(int(np.argmax(mask)), array.shape)
            facts |= {"count": count, "size": array.size, "at": [int(index) for index in at], "value": str(array[at])}
            self.problems.append(str(Message(f"samples.{key}", **facts)))
            self.mask = mask if self.mask is None else self.mask | mask


def mark(fields: Sequence[Field], bad_values: Sequence[BadValue]) -> tuple[list[Marks], list[tuple[str, str]]]:
    """Return the marks of each field, and the path and the problem of each bad part that is no single field."""
    marks, others = {id(entry): _non_finite(entry.value) for entry in fields}, []
    for bad in bad_values:
        inside = [entry for entry in fields if bad.field is None or _is_inside(entry.path, bad.field)]
        if bad.problem == "range":
            for entry in out_of_range(inside, bad):
                facts = {"noun": bad.noun, "low": _number(bad.low), "high": _number(bad.high)}
                marks[id(entry)].add(_outside(entry.value, bad), entry.value, "outside", **facts)
        elif bad.problem == "length" and bad.high is not None:
            for entry, axis in too_long(inside, bad, int(bad.high)):
                length = entry.value.shape[axis]
                marks[id(entry)].problems.append(str(Message("samples.too_long", length=length, most=int(bad.high))))
        elif bad.field is not None and bad.problem != "length":
            problem = str(Message(f"samples.{bad.problem}", expected=bad.expected))
            if len(inside) == 1 and inside[0].path == bad.field and bad.problem != "missing":
                marks[id(inside[0])].problems.append(problem)
            else:
                others.append((bad.field, problem))
    return list(marks.values()), others


def _non_finite(array: Any) -> Marks:
    marks = Marks()
    if isinstance(array, np.ndarray) and array.dtype.kind in "fc":
        marks.add(np.isnan(array), array, "non_finite", what="NaN")
        marks.add(np.isinf(array), array, "non_finite", what="infinite")
    return marks


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(outer) and path[len(outer) :][:1] in ("", "[", ".")


def _outside(array: Any, bad: BadValue) -> Any:
    low, high = -np.inf if bad.low is None else bad.low, np.inf if bad.high is None else bad.high
    return ((array < low) | (array > high)) & ~np.isin(array, bad.allowed)


def out_of_range(fields: Sequence[Field], bad: BadValue) -> list[Field]:
    """Return the fields that hold the refused values. If that cannot be told from a chance match, return none."""
    fields = [entry for entry in fields if isinstance(entry.value, np.ndarray) and entry.value.dtype.kind in "iuf"]
    if bad.field is not None:
        return fields
    outside = {id(entry): entry.value[_outside(entry.value, bad)] for entry in fields}

    def is_refused(entry: Field) -> Any:
        values = outside[id(entry)]  # the operation may have got them in a narrower type
        return np.isin(values, bad.values) | np.isin(values.astype(np.float32), np.array(bad.values, np.float32))

    with np.errstate(all="ignore"):
        holders = [entry for entry in fields if is_refused(entry).any()]
        exact = [entry for entry in holders if is_refused(entry).all()]
    # A few more bad values than were listed are likely. A field that is mostly outside the range has other uses.
    found = exact or [entry for entry in holders if 2 * outside[id(entry)].size <= entry.value.size]
    if bad.noun in ("label", "token id"):
        found = [entry for entry in found if entry.value.dtype.kind != "f"] or found
    named = [entry for entry in found if re.search(_NAMES.get(bad.noun, bad.noun), entry.path, re.IGNORECASE)]
    found = named or found
    return found if all(_is_copy(entry.value, found[0].value) for entry in found[1:]) else []


def _is_copy(one: Any, other: Any) -> bool:
    """Return whether two fields have the same values, or are a language model's inputs and its shifted targets."""
    if one.ndim != 1 or one.shape != other.shape or one.size < 3:
        return False
    return any(np.array_equal(*pair) for pair in ((one, other), (one[1:], other[:-1]), (one[:-1], other[1:])))


def too_long(fields: Sequence[Field], bad: BadValue, most: int) -> list[tuple[Field, int]]:
    """Return the fields with an axis of the refused length, each with that axis."""
    found = []
    for entry in fields:
        shape = entry.value.shape if isinstance(entry.value, np.ndarray) else ()
        lengths = bad.values or shape[:1]
        found += [(entry, axis) for axis, length in enumerate(shape) if length > most and length in lengths][:1]
    return found


def _number(bound: float | None) -> str | None:
    return None if bound is None else str(int(bound) if float(bound).is_integer() else bound)
