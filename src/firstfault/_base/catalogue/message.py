"""Renders a message key and its parameters as a code, a cause and a fix.

The key `crashes.killed` names the entry `killed` in `messages/crashes.toml`. docs/extending.md describes the templates.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

Piece = tuple[str, str | None, str | None, str | None]  # literal text, then a placeholder's name, spec and conversion


class Message:
    """Holds a catalogue key and its parameters. No file is read until its text is asked for."""

    def __init__(self, key: str, /, **parameters: Any) -> None:
        self.key = key
        self.parameters = parameters
        self.framework: str | None = None

    @staticmethod
    def verbatim(code: str, cause: str, fix: str) -> Message:
        """Wrap sentences that are already rendered, such as those of a stored finding."""
        return Message("general.verbatim", code=code, cause=cause, fix=fix)

    @property
    def code(self) -> str:
        """Return the fault code, such as "FF0203"."""
        return self._render("code")

    @property
    def cause(self) -> str:
        """Return what went wrong, or the whole text of a phrase."""
        return self._render("cause")

    @property
    def fix(self) -> str:
        """Return the advice, or "" if the entry has none."""
        return self._render("fix")

    def worded_for(self, framework: str | None) -> Message:
        """Return a copy that uses this framework's wording, in nested messages too."""
        copy = self.with_parameters()
        copy.framework = framework or self.framework
        return copy

    def with_parameters(self, **parameters: Any) -> Message:
        """Return a copy with these parameters added or replaced."""
        copy = Message(self.key, **self.parameters | parameters)
        copy.framework = self.framework
        return copy

    def __str__(self) -> str:
        return self.cause

    def __repr__(self) -> str:
        return f"Message({self.key!r}, **{self.parameters!r})"

    def _render(self, field: str) -> str:
        return self._include(self.key, field)

    def _include(self, key: str, field: str) -> str:
        topic, _, name = key.partition(".")
        wording = load(f"messages/{topic}")[name]
        if isinstance(wording, dict) and "cause" in wording:
            wording = wording.get(field, "")
        if isinstance(wording, dict):
            wording = wording.get(self.framework or "torch", wording["default"])
        return self._fill(parse(wording), topic, field)

    def _fill(self, pieces: list[Piece], topic: str, field: str) -> str:
        text = ""
        for literal, name, spec, conversion in pieces:
            value = "" if name is None else self._placeholder(name, spec or "", topic, field)
            text += literal + (value[:1].upper() + value[1:] if conversion == "u" else value)
        return text

    def _placeholder(self, name: str, spec: str, topic: str, field: str) -> str:
        if name.startswith("@"):
            return self._include(name[1:] if "." in name else f"{topic}.{name[1:]}", field)
        if spec.startswith(("?", "#")):
            is_first = _is_given(self.parameters.get(name)) if spec[0] == "?" else self.parameters[name] == 1
            return self._fill(branches(spec[1:])[0 if is_first else 1], topic, field)
        name, _, nested_field = name.partition(".")
        value = self.parameters[name]
        if nested_field:
            return str(getattr(value.worded_for(self.framework), nested_field))
        return self._format(value, self._fill(parse(spec), topic, field))

    def _format(self, value: Any, spec: str) -> str:
        if isinstance(value, Message):
            return value.worded_for(self.framework).cause
        if isinstance(value, list | tuple):
            return (spec or ", ").join(self._format(item, "") for item in value)
        if isinstance(value, float) and (not spec or (spec[0] == "." and spec[1:].isdecimal())):
            return number(value, int(spec[1:] or 4))
        if spec:
            return format(value, spec)
        return f"{value:,}" if type(value) is int else str(value)


@functools.cache
def load(name: str) -> Mapping[str, Any]:
    """Read one of the catalogue's TOML files, such as "codes" or "messages/rules"."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    with open(os.path.join(os.path.dirname(__file__), f"{name}.toml"), "rb") as file:
        return tomllib.load(file)


def parse(template: str) -> list[Piece]:
    """Split a template into literal text and placeholders."""
    import string

    return list(string.Formatter().parse(template))


def branches(spec: str) -> tuple[list[Piece], list[Piece]]:
    """Split `yes|no` at the first bar that is outside any placeholder."""
    pieces = parse(spec)
    for at, (literal, *_) in enumerate(pieces):
        before, bar, after = literal.partition("|")
        if bar:
            return [*pieces[:at], (before, None, None, None)], [(after, *pieces[at][1:]), *pieces[at + 1 :]]
    return pieces, []


def number(value: float, digits: int = 4) -> str:
    """Write a float briefly: "0.25", "65,504", "3.403e38", "-inf", "NaN"."""
    if math.isnan(value):
        return "NaN"
    if value == 0 or (1000 <= abs(value) < 1e6 and digits <= 4):
        return f"{int(value + math.copysign(0.5, value)):,}"
    mantissa, e, exponent = f"{value:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if e else mantissa


def _is_given(value: object) -> bool:
    return value is not None and value is not False and not (isinstance(value, str | list | tuple) and not value)
