"""Writes what `doctor` found, as text and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from firstfault._tools.doctor.results import Device, Installation, Problem, overall

SCHEMA = 1


def installation_lines(found: Installation) -> Iterator[str]:
    """Yield the lines about one framework."""
    title = " ".join(filter(None, [found.name, found.version, found.backend and f"on {found.backend}"]))
    yield f"{title}: {found.status} ({found.seconds:g} s)"
    for device in found.devices:
        yield from _device_lines(device)
    for line in (*_problem_lines("fault", found.faults), *_problem_lines("warning", found.warnings)):
        yield f"  {line}"
    yield from (f"  note: {note}" for note in found.notes)


def _device_lines(device: Device) -> Iterator[str]:
    if not device.checks:
        return
    counts = Counter(check.outcome for check in device.checks)
    totals = ", ".join(f"{counts[name]} {name}" for name in sorted(counts, key=lambda name: name != "ok"))
    yield f"  {device.name}{f' ({device.model})' if device.model else ''}: {totals}"
    skipped: dict[tuple[str, str], list[str]] = {}
    for check in device.checks:
        if check.outcome == "skipped":
            skipped.setdefault((check.precision, (check.detail or "").partition(" (")[0]), []).append(check.op)
    every = {check.op for check in device.checks}
    for (precision, reason), ops in skipped.items():
        yield f"    skipped {'everything' if set(ops) == every else ', '.join(ops)} in {precision}: {reason}"


def _problem_lines(severity: str, problems: list[Problem]) -> Iterator[str]:
    yield from (f"{severity}[{problem.code}]: {problem.cause}" for problem in problems)
    yield from (f"fix: {fix}" for fix in dict.fromkeys(problem.fix for problem in problems))


def summary_lines(installations: list[Installation], warnings: list[Problem]) -> Iterator[str]:
    """Yield the warnings about the machine, and the closing line."""
    yield from _problem_lines("warning", warnings)
    yield ""
    status = overall(installations)
    names = ", ".join(found.name for found in installations if found.status == status)
    yield {
        "fault": f"Faults were found in: {names}.",
        "ok": f"No fault was found in: {names}.",
        "untested": "Nothing could be tested.",
    }[status]


def as_json(installations: list[Installation], warnings: list[Problem]) -> str:
    """Return all results as one JSON document."""
    document = {
        "schema": SCHEMA,
        "status": overall(installations),
        "frameworks": [{"name": found.name, "status": found.status, **asdict(found)} for found in installations],
        "warnings": [asdict(warning) for warning in warnings],
    }
    return json.dumps(document, indent=2, allow_nan=False)
