"""Renders report.json."""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._report.model import Report


def render(report: Report, colour: bool = False) -> str:
    """Return indented JSON, in which each entry of the history takes one line and not one for each number."""
    if not report["history"]:
        return json.dumps(report, indent=2, allow_nan=False) + "\n"
    rest = json.dumps({name: value for name, value in report.items() if name != "history"}, indent=2, allow_nan=False)
    entries = ",\n    ".join(json.dumps(entry, separators=(",", ":"), allow_nan=False) for entry in report["history"])
    return f'{rest[:-2]},\n  "history": [\n    {entries}\n  ]\n}}\n'
