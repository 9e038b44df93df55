"""Makes the paths in a report relative to the run's directory."""

from __future__ import annotations

import os

from firstfault._store import runs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def shorten(path: str, directory: str) -> str:
    """Return the path relative to the directory, if it lies inside."""
    return path.removeprefix(os.path.join(directory, ""))


def with_short_paths(entry: Any, directory: str) -> Any:
    """Return a copy of a fault or a warning in which paths inside `directory` are relative to it."""

    def short_frame(frame: dict[str, Any]) -> dict[str, Any]:
        return {**frame, "file": shorten(runs.original_of(frame["file"]), directory)}

    entry = {**entry, "location": entry["location"] and short_frame(entry["location"])}
    if entry.get("stack"):
        entry["stack"] = [short_frame(frame) for frame in entry["stack"]]
    if entry.get("data_file"):
        entry["data_file"] = shorten(entry["data_file"], directory)
    return entry
