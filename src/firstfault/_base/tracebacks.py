"""Makes a traceback what it would have been without firstfault."""

from __future__ import annotations

from types import TracebackType

from firstfault._base import PACKAGE_FOLDER


def clean(error: BaseException) -> None:
    """Edit the tracebacks of this exception and of those chained to it."""
    pending: list[object] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if isinstance(current, BaseException) and id(current) not in seen:
            seen.add(id(current))
            current.__traceback__ = _cleaned(current.__traceback__)
            members = getattr(current, "exceptions", ())
            pending += [current.__cause__, current.__context__, *(members if isinstance(members, tuple) else ())]


def _cleaned(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    first = None
    for entry in reversed(kept):
        entry.tb_next, first = first, entry
    return first
