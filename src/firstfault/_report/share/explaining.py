"""Words a shared report. The words come from its fields and the code's page, so they add nothing to what it reveals."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, cast

from firstfault._base import catalogue
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, as_dict
from firstfault._report import report
from firstfault._report.formats import _wording as wording

if TYPE_CHECKING:
    from firstfault._report.model import FaultEntry, Report

Entry = dict[str, Any]


def explanation(fault: Entry) -> dict[str, str]:
    """Return the headline, cause and fix of a shared fault."""
    title, meaning, fix = _summary(fault["code"])
    by_client = bool(fault["exception"]) and fault["kind"] != "exception"
    meaning = "" if fault["crash"] or by_client else meaning  # it would only list what might have happened
    seen = Message("report.seen", hung=fault["code"] == "FF0904" and bool(fault["limit"]), by_client=by_client, **fault)
    cause = f"{title[0].upper()}{title[1:]}.{seen} {meaning}".strip()
    if fault["kind"] == "exception":  # its page already says what the tests showed
        cause = meaning
    if fault["code"] == "FF1106" and fault["limit"] is not None:
        timeout = Message("report.shared_timeout", **fault)
        cause, fix = timeout.cause, timeout.fix
    headline = wording.headline(cast("FaultEntry", {**fault, "exception_type": _type_raised(fault)}))
    return {"headline": headline, "cause": cause, "fix": fix}


def _type_raised(fault: Entry) -> str | None:
    return cast("str | None", fault["exception"] or fault["own_exception"])


def _summary(code: str) -> tuple[str, str, str]:
    return catalogue.summary(code) or (f"fault {code}", "A later version of firstfault explains it.", "")


def as_report(shared: Entry, info: Entry, folder: str) -> Report:
    """Return a private run's report, for every format. `info` is its run.json, which has the exact counts."""
    whole = report.assemble([report.Part(os.devnull, info, [])], [])
    counts, federation, facts = info.get("counts", {}), shared["federation"], shared["facts"] or {}
    coverage = shared["coverage"] | {name: counts.get(name, 0) for name in ("steps", "model_calls")}
    timings = facts.get("timings") or whole["facts"]["timings"]
    return {
        **whole,
        "private": True,
        "run": {**whole["run"], "folder": folder},
        "verdict": shared["verdict"],
        "fault": shared["fault"] and _as_fault(shared["fault"]),
        "stopped": bool(shared["stopped"]),
        "stopped_by": shared["stopped_by"] and _as_fault(shared["stopped_by"]),
        "findings": [_as_fault(finding) for finding in shared["findings"]],
        "warnings": [_as_warning(warning) for warning in shared["warnings"]],
        "ignored": {"count": counts.get("ignored", 0), "faults": []},
        "facts": {**whole["facts"], "versions": facts.get("versions", {}), "timings": timings},
        "coverage": coverage,
        "federation": federation and {**federation, "rounds": [_as_round(round) for round in federation["rounds"]]},
    }


def _as_fault(fault: Entry) -> Any:
    words = explanation(fault)
    blank = as_dict(Finding(fault["code"], fault["kind"], words["cause"], words["fix"], "observed"))
    return {
        **blank,
        **{name: value for name, value in fault.items() if name in blank},
        "location": _as_frame(fault["location"]),
        "stack": [_as_frame(frame) for frame in fault["stack"]],
        "native_stack": [frame | {"offset": frame["offset"] or 0, "inlined": False} for frame in fault["native_stack"]],
        "exception_type": _type_raised(fault),
        "operands": [],
        "source": None,
    }


def _as_warning(warning: Entry) -> Any:
    return {**warning, "message": _summary(warning["code"])[0], "location": _as_frame(warning["location"])}


def _as_frame(frame: Entry | None) -> Any:
    return frame and {**frame, "function": frame["function"] or "?", "column": None, "end_column": None}


def _as_round(round: Entry) -> Entry:
    withheld = dict.fromkeys(("message", "reason", "weight", "update"))
    clients = [{**withheld, **turn, "node": turn["client"]} for turn in round["clients"]]
    return {**round, "result": None, "clients": clients}
