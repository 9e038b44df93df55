"""The report model: what report.json holds, and what every reporter renders. docs/formats.md lists its fields."""

from __future__ import annotations

import os

from firstfault._base.errors import UsageError
from firstfault._report.formats._wording import cause_of
from firstfault._store import attempts, event_log, history, runs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    Report = dict[str, Any]

SCHEMA = 1


def load(path: str) -> Report:
    """The report of a run folder or an attempt, as it stands. Raises UsageError if anything in it is damaged."""
    loaded, damage = salvage(path)
    if damage:
        raise UsageError(damage[0])
    return loaded


class Part:
    """What one attempt recorded. The hosts of a federation each have one."""

    def __init__(self, attempt: str, info: dict[str, Any], logs: list[event_log.Log]) -> None:
        self.attempt, self.info, self.logs = attempt, info, logs


def salvage(*paths: str) -> tuple[Report, list[str]]:
    """The report of all the records that can be read in these folders, and what is wrong with the others."""
    parts, damage = [], list[str]()
    for attempt in {os.path.realpath(found): found for found in map(runs.find_attempt, paths)}.values():
        alive = runs.has_owner(attempt)  # first, or a run that ends just now would seem killed
        info = runs.read_info(attempt)
        if info["exit"] is None and not alive:
            info["exit"] = {"killed": True}
        if info.get("private"):
            return _of_private_run(attempt, info, alone=len(paths) == 1), []
        logs, damaged = event_log.load_all(attempt)
        parts.append(Part(attempt, info, logs))
        damage += damaged
    loaded = assemble(parts, damage)
    for part, run in zip(parts, loaded["hosts"] or [loaded["run"]], strict=True):
        run["folder"] = _short(runs.address(part.attempt), os.path.realpath("."))  # the reader may be elsewhere
    return loaded, damage


def _of_private_run(attempt: str, info: dict[str, Any], *, alone: bool) -> Report:
    from firstfault._report.share import private

    if not alone:
        raise UsageError(f"{runs.address(attempt)} is a private run, which keeps no records to join with others")
    loaded = private.report_of(attempt, info)
    loaded["run"]["folder"] = _short(runs.address(attempt), os.path.realpath("."))
    return loaded


def gather(attempt: attempts.Attempt, unrecorded: Sequence[event_log.Log] = ()) -> tuple[Report, list[str]]:
    """What `salvage` gives, for the owner of an attempt."""
    logs, damage = event_log.load_all(attempt.folder)
    return assemble([Part(attempt.folder, attempt.info, [*unrecorded, *logs])], damage), damage


def assemble(parts: Sequence[Part], damage: list[str]) -> Report:
    """Adds to `damage` what it finds."""
    logs = [log for part in parts for log in part.logs]
    events = _events(parts)
    hosts = [_run(part.attempt, part.info) for part in parts]
    if all(host["state"] != "running" and host["policy"] != "warn" for host in hosts):
        _convict_unsound(events, logs)
    federation = None
    if any(event_log.ledgers(part.attempt) for part in parts):
        from firstfault._report.federation import Federation

        federation = Federation([event_log.ledgers(part.attempt) for part in parts], damage)
        federation.join(events)
    if "rank" in events:
        from firstfault._report import ranks

        ranks.join(events, [host["state"] for host in hosts])
    for event in (event for sort in events.values() for event in sort):
        directory = parts[event["part"]].info["directory"]
        event.update(with_short_paths(event, directory))
        if "fault" in event:
            event["fault"] = with_short_paths(event["fault"], directory)
        if "path" in event:
            event["path"] = _short(event["path"], directory)
            event["host"] = event["part"]

    def distinct(sort: str, *fields: str) -> list[dict[str, Any]]:
        entries = [{name: event[name] for name in fields} for event in events.get(sort, [])]
        return list({repr(entry): entry for entry in entries}.values())

    run = hosts[federation.server if federation else 0]
    faults = events.get("fault", [])
    failed = any(each["state"] not in ("running", "succeeded") for each in (hosts if "rank" in events else [run]))
    # An exception in one thread or child, which the program survived, did not end the run.
    final = next((e for e in faults if e["outcome"] == "stopped" or (e["outcome"] == "raised" and failed)), None)
    unwatched = [entry["what"] for entry in distinct("unwatched", "what")]
    words = [line for part in parts for line in (*event_log.unrecorded(part.attempt), *part.info.get("unwatched", ()))]
    blind = any(e.get("blind") for e in events.get("unwatched", ())) or any(event_log.UNRECORDED in w for w in words)
    coverage = {
        "processes": sum(any(event.get("type") == "framework" for event in log.events) for log in logs),
        "steps": sum(log.steps for log in logs),
        "model_calls": sum(log.calls for log in logs),
        "frameworks": sorted(entry["name"] for entry in distinct("framework", "name")),
        "unwatched": list(dict.fromkeys([*unwatched, *words, *damage])),
    }
    trained = bool(coverage["steps"] or coverage["model_calls"] or (federation and federation.trained)) and not damage
    state = "failed" if federation and federation.unfinished and run["state"] == "succeeded" else run["state"]
    findings, warnings = _findings(events), distinct("warning", "code", "message", "step", "location")
    is_suspect = bool(findings) or any(warning["code"] not in _NOT_ABOUT_TRAINING for warning in warnings)
    events["saved"] = _still_saved(events)
    return {
        "schema": SCHEMA,
        "verdict": "fault" if faults else _verdict(state, trained and not blind, is_suspect),
        "fault": faults[0]["fault"] if faults else None,
        "findings": findings,
        "stopped": final is not None,
        "stopped_by": final["fault"] if final and final is not faults[0] else None,
        "skips": [event["fault"] for event in events.get("skip", [])],
        "warnings": warnings,
        "ignored": {
            "count": sum(log.ignored for log in logs),
            "faults": distinct("ignored", "rule", "code", "step", "location"),
        },
        "saved": distinct("saved", *_SAVED, *(["host"] if len(parts) > 1 else [])),
        "coverage": coverage,
        "dropped": {lane: sum(log.dropped.get(lane, 0) for log in logs) for lane in _LANES},
        "truncated": sorted(entry["sort"] for entry in distinct("overflow", "sort")),
        "federation": federation.summary() if federation else None,
        "run": run,
        "hosts": hosts if len(hosts) > 1 else [],
        "facts": _facts(parts, events, federation.server if federation else 0),
        "history": history.charts(logs, faults[0]["fault"]["pid"] if faults else None, damage),
    }


def _convict_unsound(events: dict[str, list[dict[str, Any]]], logs: Sequence[event_log.Log]) -> None:
    """Make a fault of a process that ended with no sound model, unless another process had one at the time."""
    ends = {event["writer"]: event["time"] for event in events.get("end", [])}
    # A process that gave up through `os._exit` had no chance to say how it ended.
    vanished = {log.pid: log.steps for log in logs if log.pid not in ends}
    left = [event for event in events.get("finding", []) if event["fault"].get("ended_by_program")]
    left = [{**event, "since": event["time"]} for event in left if vanished.get(event["writer"]) == event["steps"]]
    unsound = [*events.get("unsound", []), *left]
    others = {log.pid for log in logs if log.steps} - {event["writer"] for event in unsound}
    for event in unsound:
        if not any(ends.get(pid, event["since"]) >= event["since"] for pid in others):
            events.setdefault("fault", []).append({**event, "type": "fault", "outcome": "stopped"})


def _findings(events: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return one finding for each cause that did not become a fault: damage first, then those that name a sample."""

    def importance(event: dict[str, Any]) -> tuple[bool, bool]:
        return not event["is_damage"], event["fault"]["sample"] is None

    told = {cause_of(event["fault"]) for event in events.get("fault", [])}
    findings: dict[object, dict[str, Any]] = {}
    for event in sorted(events.get("finding", []), key=importance):
        if (cause := cause_of(event["fault"])) not in told:
            findings.setdefault(cause, event["fault"])
    return list(findings.values())


def _still_saved(events: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """A process may replace or delete what it saved at an earlier finding."""
    changes = sorted([*events.get("saved", []), *events.get("unsaved", [])], key=lambda event: event["time"])
    latest = {(event["part"], event["path"]): event for event in changes}
    return [event for event in latest.values() if event["type"] == "saved"]


def _facts(parts: Sequence[Part], events: dict[str, list[dict[str, Any]]], main: int) -> dict[str, Any]:
    """Where processes disagree on a version or a file, the first to speak on the main host is believed."""

    def distinct(sort: str) -> list[Any]:
        return list({repr(event[sort]): event[sort] for event in events.get(sort, [])}.values())

    def merged(field: str) -> dict[str, str]:
        loaded = sorted(events.get("loaded", []), key=lambda event: event["part"] != main)
        return dict(sorted({name: value for event in loaded[::-1] for name, value in event[field].items()}.items()))

    timed = sorted(log.step_seconds for part in parts for log in part.logs if log.step_seconds)
    return {
        "versions": merged("versions"),
        "code": merged("code"),
        "inputs": next(iter(distinct("inputs")), []),
        "models": distinct("model")[:_MOST_MODELS],
        "datasets": sorted(distinct("dataset"), key=lambda each: (-each["size"], each["kind"]))[:_MOST_DATASETS],
        "timings": {
            "seconds": parts[main].info.get("seconds"),
            "step_seconds": float(f"{timed[len(timed) // 2]:.2g}") if timed else None,
        },
    }


def _events(parts: Sequence[Part]) -> dict[str, list[dict[str, Any]]]:
    """By type, oldest first, each with the position of its `part` and the `writer`'s process id."""
    everything = [
        {**event, "part": position, "writer": log.pid}
        for position, part in enumerate(parts)
        for log in part.logs
        for event in log.events
    ]
    events: dict[str, list[dict[str, Any]]] = {}
    for event in sorted(everything, key=lambda event: event["time"]):
        if "fault" in event:
            event["fault"] = {**event["fault"], "pid": event["fault"].get("pid") or event["writer"]}
        events.setdefault(event.get("type", ""), []).append(event)
    return events


_NOT_ABOUT_TRAINING = ("FF0003", "FF0905")  # warnings that something was not saved, and of a stall
_MOST_MODELS = 4
_MOST_DATASETS = 32
_SAVED = ("kind", "path", "lines")
_LANES = ("faults", "facts", "warnings", "skips")


def with_short_paths(entry: dict[str, Any], directory: str) -> dict[str, Any]:
    """A copy of a fault or a warning in which paths inside `directory` are relative to it."""

    def shorten(frame: dict[str, Any]) -> dict[str, Any]:
        return {**frame, "file": _short(runs.original_of(frame["file"]), directory)}

    entry = dict(entry)
    if entry.get("location"):
        entry["location"] = shorten(entry["location"])
    if entry.get("stack"):
        entry["stack"] = [shorten(frame) for frame in entry["stack"]]
    if entry.get("data_file"):
        entry["data_file"] = _short(entry["data_file"], directory)
    return entry


def _short(path: str, directory: str) -> str:
    return path.removeprefix(os.path.join(directory, ""))


def _verdict(state: str, trained: bool, is_suspect: bool) -> str | None:
    if state == "running":
        return None
    if state != "succeeded":
        return "error"
    return "suspect" if is_suspect else "healthy" if trained else "unwatched"


def _run(attempt: str, info: dict[str, Any]) -> dict[str, Any]:
    ending = info["exit"] or {}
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
        **{name: ending.get(name) for name in ("status", "signal", "exception")},
        **{name: info[name] for name in ("command", "directory", "policy", "started")},
        "folder": _short(runs.address(attempt), info["directory"]),
    }
