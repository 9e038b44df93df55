"""Recognises IPython's shell and its cells, without importing IPython."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHELL = os.path.join(os.sep, "IPython", "core", "")


def shell() -> Any:
    """Return IPython's shell, if this process has one."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def name_of(file: str) -> str:
    """Return the name by which the user knows a file. For a cell, which has no real file, that is `Cell In[3]`."""
    lookup = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    return " ".join(lookup(file) or [file]) if lookup else file


def is_shells(file: str) -> bool:
    """Return whether this file runs IPython's cells, so that the frames outside it are not the program's."""
    return _SHELL in file
