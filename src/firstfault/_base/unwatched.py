"""Lists something as unwatched, for a process that has no event log to say it in."""

import contextlib
import os

from firstfault._base import namespaces


def note(attempt: str, what: str, reason: str) -> None:
    """Append a line to this process's file in the attempt's folder: the reason, no framework, and the sentence."""
    path = os.path.join(attempt, f"unwatched-{namespaces.own_tag()}.txt")
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
        file.write(f"{reason}\t\t{' '.join(what.splitlines())}\n".encode(errors="replace"))
