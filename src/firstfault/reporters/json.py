"""report.json."""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault.report import Report


def render(report: Report, colour: bool = False) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"
