"""Renders a report as one page that stands alone, for people who program and people who do not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from firstfault._report import samples
from firstfault._report.formats import _axes, _charts, _crashes, _grid, _heat, _page, _sample, _story, _wording

if TYPE_CHECKING:
    from firstfault._report.model import Report

_ROOM_FOR_SAMPLES = 1_200_000  # characters: the largest images that one sample can have, and its text


def render(report: Report, colour: bool = False) -> str:
    """Return the page."""
    stored = samples.load_some(report, _ROOM_FOR_SAMPLES)
    return _page.page("report.html", ("report.css",), samples=stored, sample_wording=_sample, **_values(report))


def card(report: Report) -> str:
    """Return the fault as a notebook shows it, with the whole page folded inside."""
    return _page.fragment("card.html", page=Markup(escape(render(report))), **_values(report))


def _values(report: Report) -> dict[str, Any]:
    helpers = {"wording": _wording, "crashes": _crashes, "charts": _charts, "heat": _heat, "grid": _grid}
    return {"report": report, "story": _story.story(report), "number": _axes.number, **helpers}
