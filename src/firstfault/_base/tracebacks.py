"""Makes a traceback what it would have been without firstfault."""

from __future__ import annotations

import os
from types import TracebackType

from firstfault._base import PACKAGE_FOLDER

_DISPATCHER = "handle_torch_function"  # the tape has a native one, which leaves no frame
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
_LONGEST_DETOUR = 3  # frames from a public torch function to its call of the dispatcher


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
            _drop_detour(kept, entry)
            kept.append(entry)
        entry = entry.tb_next
    first = None
    for entry in reversed(kept):
        entry.tb_next, first = first, entry
    return first


def _drop_detour(kept: list[TracebackType], entry: TracebackType) -> None:
    """Remove the frames that our function mode added before this entry.

    Under a function mode, a torch function calls the dispatcher, which calls that function again.
    """
    if not kept:
        return
    code = kept[-1].tb_frame.f_code
    if _DISPATCHER not in (code.co_name, *code.co_names) or _TORCH_FOLDER not in code.co_filename:
        return
    for back in range(1, min(len(kept), _LONGEST_DETOUR + 1) + 1):
        if kept[-back].tb_frame.f_code is entry.tb_frame.f_code:
            del kept[-back:]
            return
