"""Turns a finding into plain data of bounded size, complete enough to be shown on another machine."""

import itertools
import json
import linecache
import math
import os
from typing import Any

from firstfault._base import ipython, namespaces, notes
from firstfault._base.findings import Finding, Frame, stored_fields
from firstfault._store import runs

MOST_BYTES = 80 * 1024  # an event log holds three faults of this size
# Tried in turn until the finding fits: the longest text, and the most items of a list or mapping.
_LIMITS = ((4000, 100), (1000, 40), (200, 10), (40, 3))


def serialize(finding: Finding, started: float, most_bytes: int = MOST_BYTES) -> dict[str, Any]:
    """Return a finding as an event log stores it, with its source lines, cut until it fits in `most_bytes`."""
    fields = {field.name: getattr(finding, field.name) for field in stored_fields()}
    if finding.pid is None:
        fields |= {"host": namespaces.own_host(), "namespace": namespaces.current()}
    fields["location"] = place(finding.location)
    stack = itertools.takewhile(lambda frame: not ipython.is_shells(frame.file), finding.stack)
    fields["stack"] = [place(frame) for frame in stack]
    fields["source"] = _source(finding.location)
    raised = finding.exception_type if finding.kind == "exception" else None
    if names := [name for name in (finding.module, finding.tensor, raised, *finding.path) if name]:
        from firstfault._store import source_names

        fields["written_names"] = source_names.written_parts(names, (frame.file for frame in finding.stack))
    if finding.location and _edited(finding.location.file, started):
        fields["notes"] = [*finding.notes, "this file changed after the run began, so the lines shown may have moved"]
    for name, value in _identity(finding).items():
        if fields[name] is None:
            fields[name] = value
    for longest, most in _LIMITS:
        serialized = {name: plain(value, longest, most) for name, value in fields.items()}
        if len(json.dumps(serialized)) <= most_bytes:
            break
    return serialized


def place(frame: Frame | None) -> dict[str, Any] | None:
    """Return a frame as plain data, with an absolute path or a notebook cell's name."""
    if frame is None:
        return None
    file = ipython.name_of(frame.file)
    file = os.path.abspath(file) if os.path.exists(file) else file
    return {**vars(frame), "file": file}


def plain(value: Any, longest: int = 1000, most: int = 40, depth: int = 4) -> Any:
    """Return only what strict JSON can hold. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict) and depth:
        # Mappings inside a field are frames, operands and the like: few keys, all of them needed.
        items = list(value.items())[: max(most, 12)]
        return {str(key)[:longest]: plain(item, longest, most, depth - 1) for key, item in items}
    if isinstance(value, list | tuple) and depth:
        return [plain(item, longest, most, depth - 1) for item in value[:most]]
    text = str(value)
    return text if len(text) <= longest else text[:longest] + "..."


def own_rank() -> int | None:
    """Return this process's rank, from `note` or else from $RANK."""
    return _whole(notes.current.get("rank", os.environ.get("RANK")))


def _identity(finding: Finding) -> dict[str, int | str | None]:
    """Return the rank, round and client. Only notes give them, as a loop variable `rank` may be a matrix's."""
    noted = {name: finding.context.get(name, value) for name, value in notes.current.items()}
    is_servers = finding.phase == "aggregate" and "client" not in finding.context
    client = None if is_servers else noted.get("client")
    return {
        "rank": _whole(noted.get("rank", os.environ.get("RANK"))) if finding.ranks is None else None,
        "round": _whole(noted.get("round")),
        "client": None if client is None else str(client),
    }


def _whole(value: object) -> int | None:
    return int(str(value)) if str(value).isdecimal() else None


def _source(frame: Frame | None) -> dict[str, Any] | None:
    if frame is None or not (line := linecache.getline(frame.file, frame.line)):
        return None
    before = linecache.getline(frame.file, frame.line - 1)
    lines = [before, line] if before.strip() else [line]
    return {"first_line": frame.line - len(lines) + 1, "lines": [text.rstrip() for text in lines]}


def _edited(file: str, since: float) -> bool:
    try:
        return os.path.getmtime(file) > since and runs.original_of(file) == file
    except OSError:
        return False
