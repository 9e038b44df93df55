"""Writing to the user's terminal, where names, paths and source lines must stay text."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO


def printable(text: str) -> str:
    """Spell out control characters, line breaks and bidirectional overrides, as a Python literal would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def stderr_colour() -> bool:
    try:
        return wants_colour(sys.stderr)
    except (AttributeError, ValueError):  # missing, closed, or replaced by the program
        return False


def write_stderr(text: str) -> None:
    """A closed or full stderr must not change how the program ends."""
    try:
        if sys.stderr is not None:
            sys.stderr.write(text)
            sys.stderr.flush()
    except (OSError, ValueError):
        pass


def say(message: str) -> None:
    write_stderr(f"firstfault: {printable(message)}\n")
