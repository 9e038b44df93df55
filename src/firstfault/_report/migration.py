"""Brings a stored run up to date, as it is loaded.

The first release stored only sentences where there are now codes. This is the one module that reads them, so the
phrases here are those of that release, and never change.
"""

import re

from firstfault._report.model import Report
from firstfault._report.report import Part
from firstfault._report.share.vocabulary import CRASHES, FRAMEWORKS, exception_in

_CRASHES = {
    **{words: code for code, words in CRASHES.items()},
    "the signal was sent by process": "sent",
    "Assertion": "assertion",
}
_GAPS = {
    "firstfault failed": "own-failure",
    "its adapter is for version": "old-version",
    "cannot load this firstfault": "cannot-load",
    "an ignored fault reached": "ignored-fault",
    "could not write its record": "no-event-log",
    "folder was deleted": "folder-deleted",
    "could not be written": "folder-unwritable",
    "crashes and hangs": "crashes",
    "a nested run": "nested-run",
    "another SuperLink": "other-superlink",
    "not plain NumPy arrays": "opaque-updates",
    "jax.pmap": "pmap",
    "span several hosts": "multi-host",
    "mutable arrays": "mutable-arrays",
    "in the way of --trap": "trap",
}


def add_gap_reasons(part: Part) -> None:
    """Give a reason and a framework to everything that an old attempt lists as unwatched."""
    part.gaps += [{"what": what} for what in part.info.get("unwatched", ())]
    events = (event for log in part.logs for event in log.events if event["type"] == "unwatched")
    for gap in (*part.gaps, *events):
        if gap.get("reason") is None:
            gap["reason"] = next((reason for phrase, reason in _GAPS.items() if phrase in gap["what"]), "other")
            gap["framework"] = first if (first := gap["what"].partition(" ")[0]) in FRAMEWORKS else None


def add_fault_fields(report: Report) -> None:
    """Fill in what a shared report needs from the sentences of an old run's faults."""
    for fault in filter(None, (report["fault"], report["stopped_by"], *report["findings"])):
        cause = fault["cause"]
        if crash := re.search(r" got SIG\w+: (.*)", cause):
            fault["crash_reason"] = next((code for start, code in _CRASHES.items() if crash[1].startswith(start)), None)
        if fault["code"] == "FF0904" and (hang := re.match(r"Nothing has moved for (\d+(\.\d+)?) s", cause)):
            fault["hang_limit"] = min(float(hang[1]), 1e15)
        if fault["code"] == "FF1107":
            fault["exception_type"] = exception_in(cause)
        if "does not depend on" in (fault["sample_test"] or ""):
            fault["sample_cleared"] = True
