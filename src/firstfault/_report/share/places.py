"""Strips from paths of code the folders that would name a user, a host or a study."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from firstfault._store import runs

if TYPE_CHECKING:
    from firstfault._report.model import NativeFrame, Run

ELSEWHERE = "<elsewhere>"
_SOURCE = re.compile(r".*\.(py[iwx]?|ipynb|[ch](pp|xx|\+\+|c|h)?|cuh?|tcc|in[cl]|rs|S|f(90|95)?)|<(string|stdin)>")
_LIBRARY = re.compile(r"[\w.+-]+\.so[\d.]*|python[\d.]*")
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/(.+)")
_HOME = re.compile(r"(?:^|/)(?:home|Users|users|u)/[^/]+/")


class Project:
    """Makes paths relative to the script's folder, or else to the working directory."""

    def __init__(self, run: Run) -> None:
        self._directory = run["directory"]
        scripts = [word for word in run["command"] if word.endswith(".py")]
        roots = [os.path.dirname(script) for script in scripts[:1]] + [""]
        self._roots = [os.path.join(os.path.normpath(os.path.join(self._directory, root)), "") for root in roots]

    def file(self, path: str | None) -> str | None:
        """Return as much of a path as may be shared."""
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

    def frame(self, frame: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Return a frame with its file stripped."""
        return {**frame, "file": self.file(frame["file"])} if frame else None

    def native_frame(self, frame: NativeFrame) -> dict[str, Any]:
        """Return a native frame without its builder's folders, and without an offset that is really an address."""
        library = os.path.basename(frame.get("module") or "")
        known = {"module": library, "offset": frame.get("offset")} if _LIBRARY.fullmatch(library) else {}
        file = self.file(os.path.basename(frame.get("file") or ""))
        return {**frame, "file": file, "module": None, "offset": None, **known}


def _is_above_a_user(root: str, whole: str) -> bool:
    home = os.path.join(os.path.expanduser("~"), "")
    if root == "/" or (whole.startswith(home) and len(root) < len(home)):
        return True
    return any(match.end() > len(root) for match in _HOME.finditer(whole))
