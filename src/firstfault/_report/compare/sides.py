"""One of the two things compared: a run folder, or a shared report."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.errors import UsageError
from firstfault._report import report
from firstfault._report.compare.differences import listed
from firstfault._report.formats import _wording as wording
from firstfault._report.share import private, store
from firstfault._report.share.explaining import explanation
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store import event_log, history, runs

Entry = dict[str, Any]


@dataclass
class Side:
    label: str
    path: str
    report: Entry  # the fields that a report and a shared report have in common are read from either
    is_shared: bool
    series: list[history.Stored] = field(default_factory=list)

    @property
    def fault(self) -> Entry | None:
        fault: Entry | None = self.report["fault"]
        return fault and {**fault, **(self.report.get("explanation") or {})}

    @property
    def findings(self) -> list[Entry]:
        """Those of a shared report get their words here. A report of an earlier version has none."""
        found = self.report.get("findings") or []
        return [{**finding, **(explanation(finding) or {})} for finding in found] if self.is_shared else found

    @property
    def rounds(self) -> list[Entry]:
        return (self.report["federation"] or {}).get("rounds", [])  # type: ignore[no-any-return]

    @property
    def ran_to_its_end(self) -> bool:
        return self.report["run"]["state"] == "succeeded" and not self.report["stopped"]

    @property
    def outcome(self) -> str:
        if fault := self.fault:
            return f"fault {fault['code']}: {wording.headline(fault)}"
        verdict, run = self.report["verdict"], self.report["run"]
        if verdict == "suspect":
            codes = [entry["code"] for entry in (*self.findings, *self.report["warnings"])]
            return f"suspect, with {listed(list(dict.fromkeys(codes)))}" if codes else "suspect"
        if verdict == "unwatched" and self.report["coverage"]["unwatched"]:
            return "not all of it was watched"
        if verdict in ("healthy", "unwatched"):
            return "healthy" if verdict == "healthy" else "no training was seen"
        known = run["state"] != "failed" or run["signal"] or run["exception"] or run.get("status")
        return f"no fault found: {wording.ending({'status': None, **run}) if known else 'the program failed'}"

    def in_shared_terms(self) -> Entry:
        return self.report if self.is_shared else store.build(self.report, _Nameless())


class _Nameless(Pseudonyms):
    """Comparing is no reason to read the owner's key, or to make one."""

    _key = b""


def load(label: str, path: str) -> Side:
    """Raises UsageError. It reads JSON and records, and nothing that could run."""
    if not os.path.exists(path):
        raise UsageError(f"there is no file or folder {path}")
    if os.path.isdir(path):
        return _of_folder(label, path)
    stem, extension = os.path.splitext(path)
    if os.path.basename(path) == "report.json" and _holds_a_run(folder := os.path.dirname(path) or "."):
        return _of_folder(label, folder)
    if extension.lower() not in (".html", ".htm"):
        return Side(label, path, store.load(path), True)
    if not os.path.exists(f"{stem}.json"):
        raise UsageError(f"{path} is a page for people, and compare reads the {store.JSON} that was sent with it")
    return Side(label, path, store.load(f"{stem}.json"), True)


def _of_folder(label: str, path: str) -> Side:
    if not _holds_a_run(path) and os.path.exists(os.path.join(path, store.JSON)):
        return Side(label, path, store.load(path), True)
    attempt = runs.find_attempt(path)
    if private.is_private(attempt):
        return Side(label, path, private.shared_of(attempt), True)
    return Side(label, path, report.load(attempt), False, history.stored(event_log.load_all(attempt)[0]))


def _holds_a_run(path: str) -> bool:
    try:
        runs.find_attempt(path)
    except UsageError:
        return False
    return True
