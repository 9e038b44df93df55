"""Words a shared report. The words come from its fields and the code's page, so they add nothing to what it reveals."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any, cast

from firstfault._base import catalogue
from firstfault._base.findings import Finding
from firstfault._report import report
from firstfault._report.formats import _wording as wording

if TYPE_CHECKING:
    from firstfault._report.model import FaultEntry, Report

Entry = dict[str, Any]


def explanation(fault: Entry | None) -> dict[str, str] | None:
    """Return the headline, cause and fix of a shared fault."""
    if fault is None:
        return None
    title, meaning, fix = _summary(fault["code"])
    meaning = "" if fault["crash"] or fault["exception"] else meaning  # it would only list what might have happened
    cause = " ".join([f"{title[0].upper()}{title[1:]}.", *_seen(fault), meaning]).strip()
    if fault["code"] == "FF1106" and fault["limit"] is not None:
        cause = _late(fault)
        fix = (
            f"Raise the limit, which is {fault['setting'] or 'the timeout'}, or give each client less work in a round."
        )
    return {"headline": wording.headline(cast("FaultEntry", fault)), "cause": cause, "fix": fix}


def _late(fault: Entry) -> str:
    who = f"Client {fault['client']}" if fault["client"] else "A client"
    state = "had not answered" if fault["ran"] is None else "was still running"
    took = "" if fault["ran"] is None else f" Its work took {fault['ran']:,g} s or more."
    return f"{who} {state} when the server stopped waiting, at its limit of {fault['limit']:,g} s.{took}"


def _seen(fault: Entry) -> list[str]:
    who = "A data-loading worker" if fault["in_worker"] else "The process"
    sentences = {
        f"{who} got {fault['signal']}: {fault['crash']}.": fault["crash"],
        "The kernel had run out of memory.": fault["out_of_memory"],
        f"The client raised {fault['exception']}.": fault["exception"],
        f"Nothing moved for {fault['limit'] or 0:,g} s, the limit of {fault['setting']}.": fault["code"] == "FF0904"
        and fault["limit"],
        "A test showed that one sample of the data causes this fault.": fault["record_blamed"],
        "A test showed that the sample being read does not cause this fault by itself.": fault["record_cleared"],
    }
    return [sentence for sentence, holds in sentences.items() if holds]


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
        "fault": _as_fault(shared["fault"]),
        "stopped": bool(shared["stopped"]),
        "stopped_by": _as_fault(shared["stopped_by"]),
        "findings": [_as_fault(finding) for finding in shared["findings"]],
        "warnings": [_as_warning(warning) for warning in shared["warnings"]],
        "ignored": {"count": counts.get("ignored", 0), "faults": []},
        "facts": {**whole["facts"], "versions": facts.get("versions", {}), "timings": timings},
        "coverage": coverage,
        "federation": federation and {**federation, "rounds": [_as_round(round) for round in federation["rounds"]]},
    }


def _as_fault(fault: Entry | None) -> Any:
    if fault is None or (words := explanation(fault)) is None:
        return None
    blank = dataclasses.asdict(Finding(fault["code"], fault["kind"], words["cause"], words["fix"], "observed"))
    return {
        **blank,
        **{name: value for name, value in fault.items() if name in blank},
        "location": _as_frame(fault["location"]),
        "stack": [_as_frame(frame) for frame in fault["stack"]],
        "native_stack": [
            {**frame, "offset": frame["offset"] or 0, "inlined": False} for frame in fault["native_stack"]
        ],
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
