"""Paths of code, without the folders that would name a user, a host or a study."""

from __future__ import annotations

import os
import re
from typing import Any

from firstfault._store import runs

ELSEWHERE = "<elsewhere>"
_SOURCE = re.compile(r".*\.(py[iwx]?|ipynb|[ch](pp|xx|\+\+|c|h)?|cuh?|tcc|in[cl]|rs|S|f(90|95)?)|<(string|stdin)>")
_LIBRARY = re.compile(r"[\w.+-]+\.so[\d.]*|python[\d.]*")
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/(.+)")
_HOME = re.compile(r"(?:^|/)(?:home|Users|users|u)/[^/]+/")


class Project:
    """It is the script's folder, or else the working directory."""

    def __init__(self, run: dict[str, Any]) -> None:
        self._directory = run["directory"]
        scripts = [word for word in map(str, run["command"]) if word.endswith(".py")]
        roots = [os.path.dirname(script) for script in scripts[:1]] + [""]
        self._roots = [os.path.join(os.path.normpath(os.path.join(self._directory, root)), "") for root in roots]

    def file(self, path: str | None) -> str | None:
        if not path:
            return None
        if not _SOURCE.fullmatch(path):
            return ELSEWHERE
        if installed := _INSTALLED.fullmatch("/" + path):
            return installed[1]
        whole = os.path.normpath(os.path.join(self._directory, runs.original_of(path)))
        root = next((root for root in self._roots if whole.startswith(root)), None)
        if root is None or _is_above_a_user(root, whole):
            return os.path.basename(whole)
        return whole.removeprefix(root)

    def frame(self, frame: dict[str, Any] | None) -> dict[str, Any] | None:
        return frame and {**frame, "file": self.file(frame["file"])}

    def native_frame(self, frame: dict[str, Any]) -> dict[str, Any]:
        """A source file's folders are those of whoever built it, and without a library the offset is an address."""
        library = os.path.basename(frame.get("module") or "")
        known = {"module": library, "offset": frame.get("offset")} if _LIBRARY.fullmatch(library) else {}
        file = self.file(os.path.basename(frame.get("file") or ""))
        return {**frame, "file": file, "module": None, "offset": None, **known}


def _is_above_a_user(root: str, whole: str) -> bool:
    home = os.path.join(os.path.expanduser("~"), "")
    if root == "/" or (whole.startswith(home) and len(root) < len(home)):
        return True
    return any(match.end() > len(root) for match in _HOME.finditer(whole))
