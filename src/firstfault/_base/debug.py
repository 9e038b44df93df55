"""Implements the debug switch, `FIRSTFAULT_DEBUG`, and keeps the tracebacks of our own failures.

With any value but 0, firstfault prints what it hooks and each exception that it catches. With `raise`, it prints
nothing, and its own failures are raised into the program. The tests run that way.
"""

from __future__ import annotations

import contextlib
import os

from firstfault._base import namespaces
from firstfault._base.terminal import say, write_stderr

VARIABLE = "FIRSTFAULT_DEBUG"
_MOST_TRACEBACK_BYTES = 1 << 18


def raises() -> bool:
    """Return whether firstfault's own failures are to be raised."""
    return os.environ.get(VARIABLE) == "raise"


def log(message: str, error: BaseException | None = None) -> None:
    """Print the message, and the error's traceback, if debugging is on."""
    if os.environ.get(VARIABLE, "") not in ("", "0", "raise"):
        import traceback

        say(f"debug[{os.getpid()}]: {message}")
        write_stderr("" if error is None else "".join(traceback.format_exception(error)))


def keep_traceback(attempt: str | os.PathLike[str], error: BaseException) -> None:
    """Append the error's traceback to this process's file in the attempt's folder."""
    import traceback

    path = os.path.join(attempt, f"internal-errors-{namespaces.own_tag()}.log")
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        if file.tell() < _MOST_TRACEBACK_BYTES:
            traceback.print_exception(error, file=file)


class tolerate:
    """Swallows any exception from a block that calls the program's or a library's code, which may well fail.

    A block in which only a bug of ours could fail belongs in `guard`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            log("tolerated an exception", error)
        return isinstance(error, Exception)
