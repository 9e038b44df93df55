"""Shows a fault in a notebook."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from firstfault._base.errors import Fault
from firstfault._base.ipython import shell
from firstfault._report.formats import text

if TYPE_CHECKING:
    from firstfault._report.model import Report

_displayed: tuple[int, int] | None = None


def show(report: Report) -> bool:
    """Show the fault in the running cell. Return False if this is no notebook."""
    if not hasattr(shell(), "kernel"):
        return False
    shell().display_pub.publish(_views(report))
    return True


def make_displayable(fault: Fault) -> Fault:
    """Give a fault that has a whole report the methods by which IPython displays it and prints its traceback."""
    copy = Fault(str(fault), fault.report)  # the fault itself would be in a cycle, and keep its frames' tensors alive
    vars(fault)["_repr_mimebundle_"] = functools.partial(_bundle, copy)
    vars(fault)["_render_traceback_"] = functools.partial(_traceback, copy)
    return fault


def is_displayable(error: BaseException | None) -> bool:
    """Return whether IPython shows this exception as a fault."""
    return hasattr(error, "_repr_mimebundle_") and hasattr(error, "report")


def _views(report: Report) -> dict[str, str]:
    from firstfault._report.formats import html

    assert report["fault"] is not None
    return {"text/plain": text.diagnostic(report["fault"]).rstrip(), "text/html": html.card(report)}


def _bundle(fault: Fault, include: object = None, exclude: object = None) -> dict[str, str]:
    return _views(fault.report)


def _traceback(fault: Fault) -> list[str]:
    """Return one line to go under the display, or else the whole diagnostic. IPython asks twice, for its history."""
    global _displayed
    whole, occasion = f"firstfault.Fault: {fault}", (id(fault), getattr(shell(), "execution_count", 0))
    is_new, _displayed = occasion != _displayed, occasion
    return [whole.partition("\n")[0] if is_new and show(fault.report) else whole]
