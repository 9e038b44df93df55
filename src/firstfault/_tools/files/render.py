"""Writes the results of a scan as text and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from firstfault._base.terminal import counted
from firstfault._tools.files.results import FileResult, Problem, worst
from firstfault._tools.files.scanner import Scan

SCHEMA = 1
SHOWN_PROBLEMS = 20


def file_lines(result: FileResult) -> Iterator[str]:
    """Yield the lines about one file."""
    sizes = [(result.tensors, "tensor"), (result.rows, "row"), (result.values or None, "value")]
    facts = [counted(number, noun) for number, noun in sizes if number is not None and (number or not result.errors)]
    details = f" ({', '.join([result.format, *facts])})" if result.format else ""
    yield f"{result.path}: {result.status}{details}"
    shown = result.problems[:SHOWN_PROBLEMS]
    for problem in shown:
        yield f"  fault[{problem.code}]: {problem.cause}{_further_places(problem)}"
    if result.problem_count > len(shown):
        yield f"  and {result.problem_count - len(shown):,} more; see --format json"
    yield from (f"  error: {' '.join(error.splitlines())}" for error in result.errors)
    yield from (f"  note: {note}" for note in result.notes)
    yield from (f"  fix: {fix}" for fix in dict.fromkeys(problem.fix for problem in shown))


def _further_places(problem: Problem) -> str:
    if problem.index:
        return f" First bad index: {problem.index}."
    if others := problem.lines[1:]:
        return f" Next on line{'s' if len(others) > 1 else ''} {', '.join(map(str, others))}."
    return ""


def summary_lines(scan: Scan) -> Iterator[str]:
    """Yield the lines about each series, and the totals."""
    yield ""
    for run in scan.series:
        paths = [checkpoint.path for checkpoint in run.checkpoints]
        yield f"Series of {counted(len(paths), 'checkpoint')}, from {paths[0]} to {paths[-1]}"
        yield f"  last good: {run.last_good or 'none'}"
        if run.first_bad:
            yield f"  first bad: {run.first_bad}"
        yield ""
    statuses = Counter(result.status for result in scan.files)
    totals = ", ".join(f"{statuses[name]:,} {name}" for name in ("invalid", "unreadable", "ok") if statuses[name])
    skipped = f"; skipped {counted(scan.skipped, 'file')} of other formats" if scan.skipped else ""
    yield f"{counted(len(scan.files), 'file')}: {totals}{skipped}"


def as_json(scan: Scan) -> str:
    """Return the whole scan as one JSON document."""
    document = {
        "schema": SCHEMA,
        "status": worst(scan.files),
        "files": [{"path": result.path, "status": result.status, **asdict(result)} for result in scan.files],
        "series": [
            {
                "checkpoints": [{"path": saved.path, "status": saved.status} for saved in run.checkpoints],
                "last_good": run.last_good,
                "first_bad": run.first_bad,
            }
            for run in scan.series
        ],
        "skipped": scan.skipped,
    }
    return json.dumps(document, indent=2)
