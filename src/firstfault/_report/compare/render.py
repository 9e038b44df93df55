"""Renders a comparison as text, JSON or HTML."""

import json as json_module
from typing import Any

from firstfault._base.terminal import printable
from firstfault._report.formats import _wording as wording

Comparison = dict[str, Any]


def text(comparison: Comparison) -> str:
    """Render the comparison for a terminal."""
    lead, others, minor = _sorted(comparison)
    lines = [_headline(comparison)]
    if lead:
        lines += [f"   = {f'{label}:':6} {said}" for label, said in _details(lead)]
    lines += ["", *(f"{name.upper()}: {comparison[name]['path']}: {comparison[name]['outcome']}" for name in "ab")]
    for title, differences in (("Also different:", others), ("Probably unimportant:", minor)):
        lines += ["", title] if differences else []
        for difference in differences:
            lines += [f"  - {difference['summary']}", *([f"    {difference['cause']}"] if difference["cause"] else [])]
    lines += ["", *(f"{label}: {said}" for label, said in _scope(comparison))]
    return "".join(f"{printable(line)}\n" for line in lines).rstrip("\n") + "\n"


def json(comparison: Comparison) -> str:
    """Render the comparison as strict JSON."""
    return json_module.dumps(comparison, indent=2, allow_nan=False) + "\n"


def html(comparison: Comparison) -> str:
    """Render the comparison as a page that stands alone."""
    from firstfault._report.formats import _page

    lead, others, minor = _sorted(comparison)
    headline = _headline(comparison)
    return _page.page(
        "compare.html",
        comparison=comparison,
        headline=headline[0].upper() + headline[1:] if headline.startswith(("the ", "round ", "in ")) else headline,
        tone="good" if not lead else "bad" if lead["topic"] in ("outcome", "clients") else "warn",
        lead=lead,
        details=_details,
        others=others,
        minor=minor,
        scope=_scope(comparison),
    )


FORMATS = {"text": text, "json": json, "html": html}


def _sorted(comparison: Comparison) -> tuple[dict[str, Any] | None, list[dict[str, Any]], list[dict[str, Any]]]:
    major = [entry for entry in comparison["differences"] if entry["matters"]]
    return next(iter(major), None), major[1:], [entry for entry in comparison["differences"] if not entry["matters"]]


def _headline(comparison: Comparison) -> str:
    if comparison["same"]:
        found = "No difference that matters was found" if comparison["differences"] else "No difference was found"
        return f"{found} in what could be compared." if comparison["unknown"] else f"{found}."
    return str(comparison["differences"][0]["summary"])


def _details(difference: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [
        ("cause", difference["cause"]),
        *(("note", note) for note in difference["notes"]),
        ("where", difference["location"] and wording.place(difference["location"])),
        ("fix", difference["fix"]),
    ]
    return [(label, said) for label, said in lines if said]


def _scope(comparison: Comparison) -> list[tuple[str, str]]:
    lines = [("The same in both", ", ".join(comparison["alike"])), ("Not compared", "; ".join(comparison["unknown"]))]
    return [(label, said) for label, said in lines if said]
