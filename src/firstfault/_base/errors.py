"""Defines the exceptions that reach the user, and the exit statuses."""

from __future__ import annotations

TYPE_CHECKING = False  # importing typing would slow the start of every watched process
if TYPE_CHECKING:
    from typing import Any

USAGE_STATUS = 2
FAULT_STATUS = 3
REPORT_SCHEMA = 1  # the version of report.json, and of `Fault.report`


class UsageError(Exception):
    """Signals wrong usage or unreadable input. The command line prints it as one line, and exits with status 2."""


class NoRoom(UsageError):
    """Signals that a run cannot be recorded, because its folder is full or read-only."""


def own_failure(what: str, error: object) -> str:
    """Say what went unwatched because firstfault itself failed, as a report lists it."""
    reason = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else error
    return f"{what} (firstfault failed: {reason})"


class Fault(Exception):
    """Signals that a fault stopped the work. Its text is the diagnostic, and `report` holds what report.json does."""

    __module__ = "firstfault"

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report: Any = report or {}
