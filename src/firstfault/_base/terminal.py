"""Writes to the user's terminal, where names, paths and source lines must stay text."""

from __future__ import annotations

import os
import sys

from firstfault._base.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO

# In a private run. A stderr that is no terminal may be a log on disk, so it gets only what is marked as safe.
discreet = False


def printable(text: str) -> str:
    """Spell out control characters, line breaks and bidirectional overrides, as a Python literal would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 step" and "1,200 steps"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def is_screen(stream: TextIO | None) -> bool:
    """Return whether the stream is a terminal."""
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # closed, or replaced by the program
        return False


def wants_colour(stream: TextIO | None) -> bool:
    """Return whether to write colour codes to the stream."""
    return is_screen(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def stderr_colour() -> bool:
    """Return whether to write colour codes to stderr."""
    return wants_colour(sys.stderr)


def write_stdout(text: str) -> None:
    """Write the result of a command. Raises UsageError if it cannot be delivered."""
    if sys.stdout is None:
        raise UsageError("cannot write the output: stdout is closed")
    try:
        sys.stdout.write(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_stdout()
        raise UsageError(f"cannot write the output: {error.strerror}") from None


def discard_stdout() -> None:
    """Send stdout nowhere, so that Python does not complain when it flushes a broken one at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def write_stderr(text: str, *, safe: bool = False) -> None:
    """Write to stderr, and never fail. In a private run, only `safe` text goes anywhere but a terminal."""
    try:
        if sys.stderr is not None and (safe or not discreet or is_screen(sys.stderr)):
            sys.stderr.write(text)
            sys.stderr.flush()
    except (OSError, ValueError):
        pass


def say(message: str, *, safe: bool = False) -> None:
    """Print one line on stderr, in firstfault's name."""
    write_stderr(f"firstfault: {printable(message)}\n", safe=safe)
