"""Assembles the report from the events of every process, on every host."""

from __future__ import annotations

import os

from firstfault._base.errors import REPORT_SCHEMA
from firstfault._report.formats._wording import cause_of
from firstfault._store import event_log, history, runs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from firstfault._report.model import Facts, FaultEntry, Report, Run

    Events = dict[str, list[dict[str, Any]]]

_NOT_ABOUT_TRAINING = ("FF0003", "FF0905")  # warnings that something was not saved, and of a stall
_WITH_A_FAULT = ("fault", "finding", "skip", "unsound", "rank_end", "rank_state")
_SECTIONS = ("faults", "facts", "warnings", "skips")
_MOST_MODELS = 4
_MOST_DATASETS = 32


class Part:
    """Holds what one attempt stored. Each host of a federation has one."""

    def __init__(self, attempt: str, info: dict[str, Any], logs: list[event_log.Log]) -> None:
        self.attempt, self.info, self.logs = attempt, info, logs
        self.gaps = event_log.unwatched_notes(attempt)  # those that are in no event log
        self.gaps += [{"what": what, "reason": reason} for reason, what in info.get("gaps", {}).items()]


def assemble(parts: Sequence[Part], damage: list[str]) -> Report:
    """Return the report of these attempts, and add to `damage` an error for each file that cannot be read."""
    logs = [log for part in parts for log in part.logs]
    events = _events_by_type(parts)
    hosts = [_run(part) for part in parts]
    if all(host["state"] != "running" and host["policy"] != "warn" for host in hosts):
        _add_unsound_endings(events, logs)
    federation = None
    if any(ledgers := [event_log.ledgers(part.attempt) for part in parts]):
        from firstfault._report.federation import Federation

        federation = Federation(ledgers, damage)
        federation.join(events)
    for position, host in enumerate(hosts):
        if host["state"] == "killed":
            from firstfault._report import kills

            kills.explain(position, parts[position], host, events, damage)
    if "rank" in events:
        from firstfault._report import ranks

        work = {(at, it.pid, it.namespace): it.steps + it.calls for at, part in enumerate(parts) for it in part.logs}
        ranks.join(events, [host["state"] for host in hosts], work)
    _shorten_paths(events, parts)

    main = federation.server if federation else 0
    run, faults = hosts[main], events.get("fault", [])
    first = faults[0]["fault"] if faults else None
    failed = any(host["state"] not in ("running", "succeeded") for host in (hosts if "rank" in events else [run]))
    # An exception in one thread or child, which the program survived, did not end the run.
    final = next((e for e in faults if e["outcome"] == "stopped" or (e["outcome"] == "raised" and failed)), None)
    gaps = [*events.get("unwatched", ()), *(gap for part in parts for gap in part.gaps)]
    gaps += [{"what": error, "reason": "unreadable"} for error in damage]
    is_blind = any(gap.get("blind") or gap["reason"] in ("no-event-log", "unreadable") for gap in gaps)
    trained = any(log.steps or log.calls for log in logs) or bool(federation and federation.trained)
    state = "failed" if federation and federation.unfinished and run["state"] == "succeeded" else run["state"]
    findings, warnings = _findings(events), _distinct(events.get("warning", []), "code", "message", "step", "location")
    is_suspect = bool(findings) or any(warning["code"] not in _NOT_ABOUT_TRAINING for warning in warnings)
    return {
        "schema": REPORT_SCHEMA,
        "verdict": "fault" if faults else _verdict(state, trained and not is_blind, is_suspect),
        "fault": first,
        "findings": findings,
        "stopped": final is not None,
        "stopped_by": final["fault"] if final and final is not faults[0] else None,
        "skips": [event["fault"] for event in events.get("skip", [])],
        "warnings": warnings,
        "ignored": {
            "count": sum(log.ignored for log in logs),
            "faults": _distinct(events.get("ignored", []), "rule", "code", "step", "location"),
        },
        "saved": _distinct(_still_saved(events), "kind", "path", "lines", *(["host"] if len(parts) > 1 else [])),
        "coverage": {
            "processes": sum(any(event["type"] == "framework" for event in log.events) for log in logs),
            "steps": sum(log.steps for log in logs),
            "model_calls": sum(log.calls for log in logs),
            "frameworks": sorted({event["name"] for event in events.get("framework", ())}),
            "unwatched": list(dict.fromkeys(gap["what"] for gap in gaps)),
        },
        "gaps": _distinct(gaps, "reason", "framework"),
        "dropped": {section: sum(log.dropped.get(section, 0) for log in logs) for section in _SECTIONS},
        "truncated": sorted({event["sort"] for event in events.get("overflow", ())}),
        "federation": federation.summary() if federation else None,
        "run": run,
        "hosts": hosts if len(hosts) > 1 else [],
        "facts": _facts(parts, events, main),
        "history": history.charts(logs, first and (first["pid"], first.get("namespace")), damage),
    }


def shorten(path: str, directory: str) -> str:
    """Return the path relative to the directory, if it lies inside."""
    return path.removeprefix(os.path.join(directory, ""))


def with_short_paths(entry: Any, directory: str) -> Any:
    """Return a copy of a fault or a warning in which paths inside `directory` are relative to it."""

    def short_frame(frame: dict[str, Any]) -> dict[str, Any]:
        return {**frame, "file": shorten(runs.original_of(frame["file"]), directory)}

    entry = {**entry, "location": entry["location"] and short_frame(entry["location"])}
    if entry.get("stack"):
        entry["stack"] = [short_frame(frame) for frame in entry["stack"]]
    if entry.get("data_file"):
        entry["data_file"] = shorten(entry["data_file"], directory)
    return entry


def _events_by_type(parts: Sequence[Part]) -> Events:
    """Return the events, oldest first, each with the position of its `part` and the `writer`'s pid and `namespace`."""
    everything = [
        {**event, "part": position, "writer": log.pid, "namespace": log.namespace}
        for position, part in enumerate(parts)
        for log in part.logs
        for event in log.events
    ]
    events: Events = {}
    for event in sorted(everything, key=lambda event: event["time"]):
        if event["type"] in _WITH_A_FAULT and (fault := event.get("fault")):
            event["fault"] = {**fault, "pid": fault["pid"] or event["writer"]}
        events.setdefault(event["type"], []).append(event)
    return events


def _add_unsound_endings(events: Events, logs: Sequence[event_log.Log]) -> None:
    """Add a fault for each process that ended with no sound model, unless another process had one at the time."""

    def writer(event: dict[str, Any]) -> tuple[int, str | None]:
        return event["writer"], event["namespace"]

    ends = {writer(event): event["time"] for event in events.get("end", [])}
    steps = {(log.pid, log.namespace): log.steps for log in logs}
    # A process that gave up through `os._exit` had no chance to say how it ended.
    vanished = {process: count for process, count in steps.items() if process not in ends}
    left = [event for event in events.get("finding", []) if event["fault"]["ended_by_program"]]
    left = [{**event, "since": event["time"]} for event in left if vanished.get(writer(event)) == event["steps"]]
    unsound = [*events.get("unsound", []), *left]
    others = {process for process in steps if steps[process]} - set(map(writer, unsound))
    for event in unsound:
        if not any(ends.get(process, event["since"]) >= event["since"] for process in others):
            events.setdefault("fault", []).append({**event, "type": "fault", "outcome": "stopped"})


def _shorten_paths(events: Events, parts: Sequence[Part]) -> None:
    for sort, event in ((name, event) for name in events for event in events[name]):
        directory = parts[event["part"]].info["directory"]
        if sort in ("fault", "finding", "skip"):
            event["fault"] = with_short_paths(event["fault"], directory)
        elif sort in ("warning", "ignored"):
            event |= with_short_paths({"location": event["location"]}, directory)
        elif sort in ("saved", "unsaved"):
            event |= {"path": shorten(event["path"], directory), "host": event["part"]}


def _distinct(events: list[dict[str, Any]], *fields: str) -> list[Any]:
    entries = [{name: event.get(name) for name in fields} for event in events]
    return list({repr(entry): entry for entry in entries}.values())


def _findings(events: Events) -> list[FaultEntry]:
    """Return one finding for each cause that did not become a fault: damage first, then those that name a sample."""

    def importance(event: dict[str, Any]) -> tuple[bool, bool]:
        return not event["is_damage"], event["fault"]["sample"] is None

    reported = {cause_of(event["fault"]) for event in events.get("fault", [])}
    findings: dict[object, FaultEntry] = {}
    for event in sorted(events.get("finding", []), key=importance):
        if (cause := cause_of(event["fault"])) not in reported:
            findings.setdefault(cause, event["fault"])
    return list(findings.values())


def _still_saved(events: Events) -> list[dict[str, Any]]:
    """Return the latest `saved` event of each path, unless the process has deleted that file since."""
    changes = sorted([*events.get("saved", []), *events.get("unsaved", [])], key=lambda event: event["time"])
    latest = {(event["part"], event["path"]): event for event in changes}
    saved = [event for event in latest.values() if event["type"] == "saved"]
    return sorted(saved, key=lambda event: event["kind"] != "capsule")


def _facts(parts: Sequence[Part], events: Events, main: int) -> Facts:
    """Merge the processes' metadata. Where they disagree, the earliest event on the main host wins."""

    def distinct(sort: str) -> list[Any]:
        return [entry[sort] for entry in _distinct(events.get(sort, []), sort)]

    def merged(field: str) -> dict[str, str]:
        loaded = sorted(events.get("loaded", []), key=lambda event: event["part"] != main)
        return dict(sorted({name: value for event in loaded[::-1] for name, value in event[field].items()}.items()))

    timed = sorted(log.step_seconds for part in parts for log in part.logs if log.step_seconds)
    return {
        "versions": merged("versions"),
        "code": merged("code"),
        "inputs": next(iter(distinct("inputs")), []),
        "models": distinct("model")[:_MOST_MODELS],
        "datasets": sorted(distinct("dataset"), key=lambda data: (-data["size"], data["kind"]))[:_MOST_DATASETS],
        "timings": {
            "seconds": parts[main].info.get("seconds"),
            "step_seconds": float(f"{timed[len(timed) // 2]:.2g}") if timed else None,
        },
    }


def _verdict(state: str, trained: bool, is_suspect: bool) -> str | None:
    if state == "running":
        return None
    if state != "succeeded":
        return "error"
    return "suspect" if is_suspect else "healthy" if trained else "unwatched"


def _run(part: Part) -> Run:
    info, ending = part.info, part.info["exit"] or {}
    if info["exit"] is None:
        state = "running"
    elif ending.get("killed"):
        state = "killed"
    elif ending.get("signal") == "SIGINT" or ending.get("exception") == "KeyboardInterrupt":
        state = "interrupted"
    else:
        state = "succeeded" if ending.get("status") == 0 else "failed"
    return {
        "state": state,
        "status": ending.get("status"),
        "signal": ending.get("signal"),
        "exception": ending.get("exception"),
        "command": info["command"],
        "directory": info["directory"],
        "policy": info["policy"],
        "started": info["started"],
        "folder": shorten(runs.address(part.attempt), info["directory"]),
    }
