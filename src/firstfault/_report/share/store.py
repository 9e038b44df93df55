"""Makes, writes and reads share.json. Each of these passes it through the allow-list."""

from __future__ import annotations

import json
import os
import shlex
from typing import TYPE_CHECKING, Any

from firstfault._base.errors import UsageError
from firstfault._report.share import schema
from firstfault._report.share.draft import Draft
from firstfault._report.share.explaining import explanation
from firstfault._report.share.fields import Gate
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store import runs

if TYPE_CHECKING:
    from firstfault._report.model import Report

Shared = dict[str, Any]
JSON, HTML = "share.json", "share.html"
MOST_BYTES = 16 << 20


def build(report: Report, pseudonyms: Pseudonyms | None = None, *, strict: bool = False) -> Shared:
    """Return the shared form of a report."""
    return tightened({**Draft(report, pseudonyms or Pseudonyms()).whole(), "strict": False}, strict=strict)


def tightened(shared: Shared, *, strict: bool) -> Shared:
    """Pass a shared report through the allow-list, strictly if that is asked for or it was strict before."""
    strict = strict or bool(shared["strict"])
    return _explained(schema.SHARE.admit({**shared, "strict": strict}, Gate(strict)))


def load_shared(path: str | os.PathLike[str]) -> Shared:
    """Read a share.json, or the one in this folder, and drop the fields that the format does not declare.

    It runs nothing from the file. If that is missing or damaged, the exception's text says what is wrong.
    """
    path = os.path.join(path, JSON) if os.path.isdir(path) else os.fspath(path)
    try:
        stored = json.loads(runs.read_stored(path, MOST_BYTES))
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a share.json, or is damaged") from None
    if not isinstance(stored, dict) or stored.get("format") != schema.FORMAT:
        raise UsageError(f"{path} is not a share.json")
    if stored.get("schema") != schema.VERSION:
        raise UsageError(f"{path} has schema {stored.get('schema')}, and this firstfault reads {schema.VERSION}")
    shared = schema.SHARE.admit(stored, gate := Gate(stored.get("strict") is True))
    if gate.refused or (shared["verdict"] == "fault") != bool(shared["fault"]):
        raise UsageError(f"{path} is damaged: {next(iter(gate.refused), 'fault')} is missing, or not of its type")
    return _explained(shared)


def of_private_run(path: str) -> Shared | None:
    """Return what the run in this folder kept, brought up to date if it was killed, or None if it is not private."""
    attempt = runs.find_attempt(path)
    if not runs.read_info(attempt).get("private"):
        return None
    alive = runs.has_owner(attempt)
    shared = load_shared(attempt)
    if shared["run"]["state"] == "running" and not alive:
        shared |= {"verdict": shared["verdict"] or "error", "run": {**shared["run"], "state": "killed"}}
    return shared


def files(shared: Shared) -> dict[str, str]:
    """Return the text of share.json and share.html, by name."""
    from firstfault._report.share import page

    return {JSON: json.dumps(shared, indent=1, allow_nan=False) + "\n", HTML: page.render(shared)}


def write(shared: Shared, folder: str) -> None:
    """Write both files into a folder, or raise UsageError."""
    try:
        os.makedirs(folder, exist_ok=True)
        for name, text in files(shared).items():
            runs.write_atomically(os.path.join(folder, name), text)
    except OSError as error:
        raise UsageError(f"cannot write the shared report in {folder}: {error.strerror}") from None


def advice(folder: str, arguments: list[str], *, private: bool) -> list[str]:
    """Return what the owner should check. `arguments` are those of `share` that give this report."""
    command = shlex.join(["firstfault", "share", "--strict", *arguments])
    page, data = (os.path.join(folder, name) for name in (HTML, JSON))
    return [
        "Before you send anything:",
        f"  1. Open {page} in a web browser. It shows everything that you will send.",
        "  2. Check that no name or number on it tells something about the people or things in your data.",
        f"     If one does, hide steps and the model's names too, and check again: {command}",
        f"  3. Send {page} and {data}, and nothing else.",
        "     What the program printed or saved may hold data"
        + ("." if private else ", and so does the rest of the run's folder."),
    ]


def _explained(shared: Shared) -> Shared:
    words = shared["fault"] and explanation(shared["fault"])
    return {**shared, "explanation": words, "finding_explanations": list(map(explanation, shared["findings"]))}
