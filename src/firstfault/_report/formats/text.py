"""Renders a report, or one diagnostic, for a terminal."""

from __future__ import annotations

import os

from firstfault._base.terminal import printable
from firstfault._report.formats import _wording as wording
from firstfault._store.runs import LATEST_RUN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._report.model import FaultEntry, FrameEntry, Report, WarningEntry

RED, YELLOW, BLUE, BOLD = "1;31", "1;33", "1;34", "1"
_MOST_LISTED = 5


def render(report: Report, colour: bool = False) -> str:
    """Return the rounds, warnings, findings, first fault and closing lines."""
    from firstfault._report.formats import _federation

    warnings = "".join(warning(entry, colour) for entry in wording.other_warnings(report))
    findings = "".join(diagnostic(entry, colour, "finding") for entry in report["findings"])
    rounds = "".join(f"{printable(line)}\n" for line in _federation.table(report["federation"]))
    fault = diagnostic(report["fault"], colour) if report["fault"] else ""
    return (rounds and f"{rounds}\n") + warnings + findings + fault + closing(report, colour, with_findings=False)


def warning(entry: WarningEntry, colour: bool = False) -> str:
    """Return a warning as one line."""
    where = [wording.place(entry["location"])] if entry["location"] else []
    where += [] if entry["step"] is None else [f"step {entry['step']}"]
    message = entry["message"] + (f" ({', '.join(where)})" if where else "")
    title = printable(f"warning[{entry['code']}]")
    return f"{paint(title, YELLOW, colour)}: {printable(message)}\n"


def diagnostic(fault: FaultEntry, colour: bool = False, sort: str = "fault") -> str:
    """Return the marked source and the details. `sort` is "fault" or "finding"."""
    tone = RED if sort == "fault" else YELLOW
    location, source = fault["location"], fault["source"]
    margin = " " * max(2, len(str(location["line"])) if location else 0)
    bar = paint(f"{margin} |", BLUE, colour)
    title = printable(f"{sort}[{fault['code']}]")
    lines = [paint(title, tone, colour) + paint(f": {printable(wording.headline(fault))}", BOLD, colour)]
    context = wording.context(fault)
    if where := "  ".join(filter(None, (wording.place(location) if location else "", context and f"({context})"))):
        lines.append(f"{margin}{paint('-->', BLUE, colour)} {printable(where)}")
    details = wording.details(fault)
    if source and location:
        lines.append(bar)
        for number, line in enumerate(source["lines"], source["first_line"]):
            lines.append(f"{paint(f'{number:>{len(margin)}} |', BLUE, colour)} {_shown(line)}")
        start, width = _span(source["lines"][-1], location)
        mark = f"{'^' * width} {printable(fault['label'] or '')}".rstrip()
        lines += [f"{bar} {' ' * start}{paint(mark, tone, colour)}", bar]
    elif fault["label"]:
        details.insert(0, ("seen", fault["label"]))
    for label, text in details:
        heading = paint((f"{label}:" if label else "").ljust(7), BOLD, colour)
        lines.append(f"{margin} {paint('=' if label else ' ', BLUE, colour)} {heading} {printable(text)}")
    return "\n".join(lines) + "\n\n"


def closing(report: Report, colour: bool = False, *, with_findings: bool = True) -> str:
    """Return all that follows the diagnostic of the first fault."""
    lines, opening = [], ""
    if final := (report["stopped_by"] or report["fault"]) if report["stopped"] else None:
        if report["stopped_by"]:
            reason = f"{wording.skips(report).capitalize()}. Then" if report["skips"] else "Later,"
            opening = f"{reason} this fault ended the run:\n\n{diagnostic(final, colour)}"
        was_stopped = final["weights_intact"] and final["kind"] != "exception"
        lines.append("Stopped before the weights changed." if was_stopped else "The run ended at this fault.")
    else:
        lines.append(f"firstfault: {wording.summary(report)}")
    if report["fault"]:
        replay = wording.replay(report)
        advice = f"To reproduce: {replay}" if replay else f"Recorded in {wording.folder(report['run'])}"
        lines[-1] += f" {advice}" if report["stopped"] else f". {advice}"
    if final:
        lines.append(wording.how_to_go_on(report, final))
    if with_findings and (findings := report["findings"]):
        for entry in findings[:_MOST_LISTED]:
            where = f" ({wording.place(entry['location'])})" if entry["location"] else ""
            lines.append(f"    finding[{entry['code']}]: {wording.headline(entry)}{where}")
        lines.append(f"To read the findings: firstfault report {wording.folder(report['run'])}")
    for saved in report["saved"]:
        if saved["lines"] and saved["kind"] == "checkpoint":
            lines.append("To load the last good weights:")
        lines += [f"    {line}" for line in saved["lines"]]
    if commands := wording.next_commands(report, _is_latest(report)):
        lines += ["", *wording.aligned(commands)]
    return opening + "".join(f"{printable(line)}\n" for line in lines)


def _is_latest(report: Report) -> bool:
    """Return whether this is the run that a command reads here if it is given no folder."""
    try:
        return not report["hosts"] and os.path.samefile(report["run"]["folder"], LATEST_RUN)
    except (OSError, ValueError):
        return False


def paint(text: str, style: str, colour: bool) -> str:
    """Return the text in this style, if `colour`."""
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def _shown(source: str) -> str:
    return printable(source.replace("\t", "    "))


def _span(line: str, location: FrameEntry) -> tuple[int, int]:
    """Return the first screen column of the mark, and its width."""
    before, marked, _ = (_width(_shown(part)) for part in wording.marked(line, location))
    return before, max(marked, 1)


def _width(text: str) -> int:
    import unicodedata

    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
