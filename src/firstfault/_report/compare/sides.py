"""Loads one of the two things that are compared: a run folder, or a shared report."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

from firstfault._base.errors import UsageError
from firstfault._report import checking, loading
from firstfault._report.compare.differences import listed
from firstfault._report.formats import _wording as wording
from firstfault._report.model import Report
from firstfault._report.share import store
from firstfault._report.share.explaining import explanation
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store import event_log, history, runs

Entry = dict[str, Any]


@dataclass
class Side:
    """Holds run A or run B, with the fields that a report and a shared report have in common."""

    label: str
    path: str
    report: Entry
    is_shared: bool
    series: list[history.StoredSeries] = field(default_factory=list)

    def __post_init__(self) -> None:
        def explained(fault: Entry) -> Entry:
            return fault | explanation(fault) if self.is_shared else fault

        self.fault: Any = self.report["fault"] and explained(self.report["fault"])
        self.findings: list[Any] = list(map(explained, self.report["findings"]))
        self.rounds: list[Entry] = (self.report["federation"] or {}).get("rounds", [])

    @property
    def ran_to_its_end(self) -> bool:
        """Return whether the program succeeded, and no fault stopped it."""
        return self.report["run"]["state"] == "succeeded" and not self.report["stopped"]

    @property
    def outcome(self) -> str:
        """Say in a few words how the run went."""
        if fault := self.fault:
            return f"fault {fault['code']}: {wording.headline(fault)}"
        verdict = self.report["verdict"]
        if verdict == "suspect":
            codes = [entry["code"] for entry in (*self.findings, *self.report["warnings"])]
            return f"suspect, with {listed(list(dict.fromkeys(codes)))}" if codes else "suspect"
        if verdict in ("healthy", "unwatched"):
            return "healthy" if verdict == "healthy" else self.ending
        return f"no fault found: {self.ending}"

    @property
    def ending(self) -> str:
        """Say how a run with no fault ended, or that it was not watched."""
        run: Any = {"status": None, **self.report["run"]}
        if self.report["verdict"] == "unwatched":
            return "not all of it was watched" if self.report["coverage"]["unwatched"] else "no training was seen"
        known = run["state"] != "failed" or run["signal"] or run["exception"] or run["status"]
        return wording.ending(run) if known else "the program failed"

    def summary(self) -> Entry:
        """Return what the comparison says of this side."""
        kind = "shared report" if self.is_shared else "run"
        return {"path": self.path, "kind": kind, "verdict": self.report["verdict"], "outcome": self.outcome}

    def in_shared_terms(self) -> Entry:
        """Return the shared report, which is made now if this is a full run."""
        return self.report if self.is_shared else store.build(cast("Report", self.report), _Nameless())


class _Nameless(Pseudonyms):
    """Makes pseudonyms with no key, since comparing is no reason to read the owner's or to make one."""

    _key = b""


def load(label: str, path: str) -> Side:
    """Load a side, or raise UsageError. It reads JSON and event logs, and nothing that could run."""
    if not os.path.exists(path):
        raise UsageError(f"there is no file or folder {path}")
    stem, extension = os.path.splitext(path)
    if os.path.basename(path) == "report.json" and _holds_a_run(folder := os.path.dirname(path) or "."):
        path = folder
    if not os.path.isdir(path) and extension.lower() in (".html", ".htm"):
        if not os.path.exists(f"{stem}.json"):
            raise UsageError(f"{path} is a page for people, and compare reads the {store.JSON} that was sent with it")
        return Side(label, path, store.load_shared(f"{stem}.json"), True)
    if not os.path.isdir(path) or (not _holds_a_run(path) and os.path.exists(os.path.join(path, store.JSON))):
        return Side(label, path, store.load_shared(path), True)
    if shared := store.of_private_run(attempt := runs.find_attempt(path)):
        return Side(label, path, shared, True)
    report = dict(loading.load(attempt))
    return Side(label, path, report, False, history.stored(event_log.load_all(attempt, checking.check_log)[0]))


def _holds_a_run(path: str) -> bool:
    try:
        runs.find_attempt(path)
    except UsageError:
        return False
    return True
