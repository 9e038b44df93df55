"""What is different when the program is a notebook's cells. Nothing here imports IPython."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHELL = os.path.join(os.sep, "IPython", "core", "")


def shell() -> Any:
    """IPython's, if this process has one."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def name_of(file: str) -> str:
    """A cell is compiled under the name of a file that does not exist. Its user knows it as `Cell In[3]`."""
    lookup = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    return " ".join(lookup(file) or [file]) if lookup else file


def is_shells(file: str) -> bool:
    """Whether this is the code that runs a cell, so that the frames outside it are none of the program's."""
    return _SHELL in file
