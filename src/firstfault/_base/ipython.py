"""What is different when the program is a notebook's cells. Nothing here imports IPython."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from firstfault._base.errors import Fault
    from firstfault._report.report import Report

_SHELL = os.path.join(os.sep, "IPython", "core", "")
_displayed: tuple[int, int] | None = None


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


def can_display(report: Report) -> bool:
    """A fault from `aggregate` or a guard has only part of a report."""
    return bool(report.get("fault") and report.get("run"))


def views(report: Report) -> dict[str, str]:
    """By MIME type."""
    from firstfault._report.formats import html, text

    return {"text/plain": text.diagnostic(report["fault"]).rstrip(), "text/html": html.card(report)}


def display(report: Report) -> bool:
    """Shows the fault in the running cell. False if this is no notebook."""
    if not hasattr(shell(), "kernel"):
        return False
    shell().display_pub.publish(views(report))
    return True


def traceback_of(fault: Fault) -> list[str]:
    """One line under the display, or else the whole diagnostic. IPython asks a second time, for its history."""
    global _displayed
    text, occasion = f"firstfault.Fault: {fault}", (id(fault), getattr(shell(), "execution_count", 0))
    is_new, _displayed = occasion != _displayed, occasion
    return [text.partition("\n")[0] if is_new and display(fault.report) else text]
