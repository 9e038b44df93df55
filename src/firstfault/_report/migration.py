"""Brings a stored run up to date, as it is loaded.

The first release stored only sentences where there are now codes. This is the one module that reads them, so the
phrases here are those of that release, and never change.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from firstfault._base.findings import Finding
from firstfault._report.model import Report
from firstfault._report.report import Part
from firstfault._report.share.vocabulary import FRAMEWORKS, exception_in

_CRASHES = {
    "integer division by zero": "integer-division",
    "integer overflow": "integer-overflow",
    "floating-point division by zero": "float-division",
    "floating-point overflow": "float-overflow",
    "floating-point underflow": "float-underflow",
    "an invalid floating-point operation": "float-invalid",
    "use of a wild pointer": "wild-pointer",
    "a call through a bad function pointer": "bad-function-pointer",
    "use of a null pointer": "null-pointer",
    "stack overflow": "stack-overflow",
    "access to unmapped memory": "unmapped",
    "access to read-only or protected memory": "protected",
    "a misaligned access": "misaligned",
    "a hardware memory error": "hardware",
    "a mapped file is cut short": "file-cut-short",
    "shared memory is full": "shared-memory-full",
    "an illegal instruction": "illegal-instruction",
    "abort() was called": "abort",
    "the process raised the signal itself": "raised",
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


def add_defaults(event: dict[str, Any], fields: Iterable[str]) -> None:
    """Set the fields that an event lacks to None, and those that its fault lacks to the defaults of `Finding`."""
    for name in fields:
        if isinstance(fault := event.setdefault(name), dict) and name in ("fault", "origin"):
            fault.setdefault("source")
            for field in dataclasses.fields(Finding):
                if field.default_factory is not dataclasses.MISSING:
                    fault.setdefault(field.name, field.default_factory())
                elif field.default is not dataclasses.MISSING:
                    fault.setdefault(field.name, field.default)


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
