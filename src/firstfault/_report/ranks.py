"""Merges the ranks of a distributed run: each fault is reported once, and a rank that left the others is named."""

from collections.abc import Sequence
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._report.formats._wording import first_few

Event = dict[str, Any]
_MOST_NAMED = 8
_TERMINATED = -15


def join(events: dict[str, list[Event]], states: Sequence[str]) -> None:
    """Merge the ranks' faults and skips in `events`. `states` has the state of each host."""
    events["skip"] = _once(events.get("skip", []))
    faults = sorted(events.get("fault", []), key=_precedence)
    events["fault"] = _once(faults)
    if not faults:
        _explain_endings(events, states)


def _precedence(event: Event) -> tuple[bool, float]:
    """Order faults by step, as clocks may differ, but put last those of ranks that know only of a symptom."""
    fault = event["fault"]
    return fault["ranks"] == [], float("inf") if fault["step"] is None else fault["step"]


def _once(events: list[Event]) -> list[Event]:
    """Drop the copies of a finding that all the ranks logged, and keep that of the rank that made it."""
    kept: dict[object, Event] = {}
    written: dict[object, int] = {}
    for event in events:
        fault = event["fault"]
        process = fault["pid"], fault.get("namespace")
        same = (fault["code"], fault["step"], process, event.get("outcome") in ("stopped", "raised"))
        own = (same, _writer(event))
        written[own] = written.get(own, 0) + 1  # a skipped step does not count, so the next may have its number
        if (key := (same, written[own])) not in kept or _writer(event)[1:] == process:
            kept[key] = event
    return list(kept.values())


def _explain_endings(events: dict[str, list[Event]], states: Sequence[str]) -> None:
    joined = {event["rank"]: event for event in events["rank"]}
    ends = {end["rank"]: end for end in events.get("rank_end", []) if _is_of(end, joined.get(end["rank"]))}
    raised = [end for end in ends.values() if end["how"] == "raised" and end.get("fault")]
    stranded = [end for end in ends.values() if end["how"] == "stranded" and end.get("fault")]
    if raised:
        first = min(raised, key=lambda end: end["time"])
        if len(raised) < joined[first["rank"]]["world"]:
            _warn(events, first, Message("report.rank_raised", rank=first["rank"], exception=first.get("exception")))
    if raised or not stranded or events.get("ranks_dismissed") or "interrupted" in states:
        return
    waiter = stranded[0]
    absent = [rank for rank in range(joined[waiter["rank"]]["world"]) if ends.get(rank, {}).get("how") != "stranded"]
    waiting = _named(sorted(end["rank"] for end in stranded))
    if finished := [rank for rank in absent if rank in ends]:
        steps = ends[finished[0]]["steps"]
        message = Message("report.ranks_finished", ranks=_named(finished), steps=steps, waiting=waiting)
    elif unknown := [rank for rank in absent if rank not in joined]:
        return _warn(events, waiter, Message("report.ranks_unknown", ranks=_named(unknown), waiting=waiting))
    elif not absent:
        message = Message("report.ranks_mismatched")
    elif not waiter["timed_out"] and any(states[joined[rank]["part"]] == "running" for rank in absent):
        return None
    else:
        # torchrun ends the other ranks once one has failed.
        exits = events.get("rank_exit", [])
        ended = {(left["part"], left["pid"], left["namespace"]) for left in exits if left["status"] == _TERMINATED}
        absent = [rank for rank in absent if _writer(joined[rank]) not in ended] or absent
        facts = {"ranks": _named(absent), "count": len(absent), "timed_out": waiter["timed_out"]}
        message = Message("report.ranks_absent", waiting=waiting, **facts)
    blamed = finished or absent * (len(absent) == 1)
    fault = {**waiter["fault"], "cause": message.cause, "fix": message.fix, "ranks": blamed[:100]}
    fault["rank"] = blamed[0] if blamed else None
    fault["kind"] = "hang" if finished or waiter["timed_out"] else "crash"
    _, fault["pid"], fault["namespace"] = _writer(joined[blamed[0]]) if blamed else (None, None, None)
    hosts = {event["namespace"]: event["host"] for event in events.get("process", [])}
    fault["host"] = fault["namespace"] and hosts.get(fault["namespace"])
    events["fault"] = [{**waiter, "type": "fault", "outcome": "raised", "fault": fault}]
    return None


def _is_of(end: Event, joined: Event | None) -> bool:
    """Return whether this ending is of the process that last joined as that rank, and not of one before a restart."""
    return joined is not None and _writer(end) == _writer(joined)


def _writer(event: Event) -> tuple[int, int, str | None]:
    return event["part"], event["writer"], event["namespace"]


def _warn(events: dict[str, list[Event]], end: Event, message: Message) -> None:
    fault = end["fault"]
    warning = {"code": "FF0908", "message": message.cause, "step": fault["step"], "location": fault["location"]}
    events.setdefault("warning", []).append({**warning, "part": end["part"]})


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks, _MOST_NAMED)}"
