"""Defines what a scan finds. Fields keep their names in the JSON output."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "invalid", "unreadable"]


class Unreadable(Exception):
    """Says why the rest of a file cannot be checked."""


def describe(error: Exception) -> str:
    """Word an exception that ended the check of a file."""
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it could not be read, and may be damaged ({type(error).__name__}: {error})"


@dataclass
class Problem:
    """Describes one invalid tensor or column. Places are those of its first bad value."""

    code: str
    cause: str
    fix: str
    count: int | None = None
    tensor: str | None = None
    index: list[int] | None = None
    column: str | None = None
    row: int | None = None
    lines: list[int] = field(default_factory=list)


@dataclass
class FileResult:
    """Holds all that was found in one file."""

    path: str
    format: str | None = None
    tensors: int | None = None
    rows: int | None = None
    values: int = 0
    problems: list[Problem] = field(default_factory=list)
    problem_count: int = 0  # may exceed the problems that are kept
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        """Return "invalid" for any bad value, else "unreadable" for any error, else "ok"."""
        return "invalid" if self.problem_count else "unreadable" if self.errors else "ok"


def worst(results: list[FileResult]) -> Status:
    """Return the worst status among the files."""
    found = {result.status for result in results}
    return "invalid" if "invalid" in found else "unreadable" if "unreadable" in found else "ok"
