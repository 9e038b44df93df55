"""Merges the ranks of a distributed run: each fault is reported once, and a rank that left the others is named."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._report import collectives
from firstfault._report.collectives import STRANDED, named

Event = dict[str, Any]
Writer = tuple[int, int, str | None]  # a process: the position of its run folder, its pid and its namespace
_TERMINATED = -15


def join(events: dict[str, list[Event]], states: Sequence[str], work: Mapping[Writer, int]) -> None:
    """Merge the ranks' faults and skips in `events`.

    `states` has the state of each host, and `work` the steps and model calls of each process.
    """
    events["skip"] = _once(events.get("skip", []))
    faults = sorted(events.get("fault", []), key=_precedence)
    events["fault"] = _once(faults)
    joined = {event["rank"]: event for event in events["rank"]}
    ends = _last_states(events, joined, work)
    if not faults:
        _explain_endings(events, states, joined, ends)
    elif len(states) > 1 and _lacks_other_hosts(faults[0], ends):
        explanation = collectives.explain(ends, events["rank"][-1]["world"])
        if explanation is not None and (explanation.ranks or faults[0]["fault"]["kind"] == "hang"):
            events["fault"] = [_fault_of(explanation, ends) | {"outcome": faults[0]["outcome"]}]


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


def _last_states(
    events: dict[str, list[Event]], joined: dict[int, Event], work: Mapping[Writer, int]
) -> dict[int, Event]:
    """Return how each rank ended, or else where its launcher saw it, unless it has trained on since."""
    seen = [{**state, "writer": state["pid"]} for state in events.get("rank_state", [])]
    seen = [state for state in seen if work.get(_writer(state)) == state["work"]]
    # A rank that is interrupted after the others' timeout may look as if it had finished.
    ends = events.get("rank_end", [])
    timeout = min((end["time"] for end in (*seen, *ends) if end.get("timed_out")), default=math.inf)
    ends = [end for end in ends if end["how"] != "finished" or end["time"] < timeout]
    return {end["rank"]: end for end in (*seen, *ends) if _is_of(end, joined.get(end["rank"]))}


def _lacks_other_hosts(event: Event, ends: dict[int, Event]) -> bool:
    """Return whether a launcher reported this fault of a waiting rank, as none of its own ranks stayed away."""
    fault = event["fault"]
    if fault["code"] == "FF0901":
        return bool(ends.get(fault["rank"], {}).get("aborted"))
    is_seen = fault["rank"] in ends and ends[fault["rank"]]["part"] != event["part"]
    return (fault["code"] == "FF0904" and fault["ranks"] == []) or (fault["code"] == "FF0907" and is_seen)


def _fault_of(explanation: collectives.Explanation, ends: dict[int, Event]) -> Event:
    """Return the fault's event, at the line of the rank that stayed away, or else of one that waited."""
    is_absent, message = explanation.is_absent, explanation.message
    marked = next(
        ends[rank] for rank in (*explanation.ranks * is_absent, explanation.waiter, *ends) if ends[rank]["fault"]
    )
    if is_absent:
        message = Message("ranks.stayed_away", summary=message)
    fault = {
        **marked["fault"],
        "code": message.code,
        "cause": message.cause,
        "fix": message.fix,
        "rank": explanation.rank,
    }
    fault |= {"ranks": explanation.ranks[:100], "notes": [*fault["notes"], *explanation.notes]}
    return {**marked, "type": "fault", "outcome": "raised", "fault": fault}


def _explain_endings(
    events: dict[str, list[Event]], states: Sequence[str], joined: dict[int, Event], ends: dict[int, Event]
) -> None:
    raised = [end for end in ends.values() if end["how"] == "raised" and end.get("fault")]
    stranded = [end for end in ends.values() if end["how"] == STRANDED and end.get("fault")]
    if raised:
        first = min(raised, key=lambda end: end["time"])
        if len(raised) < joined[first["rank"]]["world"]:
            _warn(events, first, Message("report.rank_raised", rank=first["rank"], exception=first.get("exception")))
    if raised or not stranded or events.get("ranks_dismissed") or "interrupted" in states:
        return
    waiter = next((end for end in stranded if end["timed_out"]), stranded[0])
    world = joined[waiter["rank"]]["world"]
    explanation = collectives.explain(ends, world)
    # When a connection closes, its rank has gone: one that is merely busy at that moment is not to blame.
    if explanation is not None and (waiter["timed_out"] or not explanation.is_absent):
        events["fault"] = [_fault_of(explanation, ends)]
        return None
    seen_waiting = collectives.waiting_ranks(ends)
    absent = [rank for rank in range(world) if rank not in seen_waiting]
    waiting = named(sorted(end["rank"] for end in stranded))
    if finished := [rank for rank in absent if "steps" in ends.get(rank, ())]:
        steps = ends[finished[0]]["steps"]
        message = Message("report.ranks_finished", ranks=named(finished), steps=steps, waiting=waiting)
    elif unknown := [rank for rank in absent if rank not in joined]:
        return _warn(events, waiter, Message("report.ranks_unknown", ranks=named(unknown), waiting=waiting))
    elif all(rank in ends and ends[rank]["time"] > waiter["time"] and not waiter["timed_out"] for rank in absent):
        # Those that still lived when the connection closed had closed it at their own timeout.
        message = Message("report.ranks_mismatched")
    elif not waiter["timed_out"] and any(states[joined[rank]["part"]] == "running" for rank in absent):
        return None
    else:
        # torchrun ends the other ranks once one has failed.
        exits = events.get("rank_exit", [])
        ended = {(left["part"], left["pid"], left["namespace"]) for left in exits if left["status"] == _TERMINATED}
        absent = [rank for rank in absent if _writer(joined[rank]) not in ended] or absent
        facts = {"ranks": named(absent), "count": len(absent), "timed_out": waiter["timed_out"]}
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
    return joined is not None and _writer(end) == _writer(joined) and end["time"] >= joined["time"]


def _writer(event: Event) -> Writer:
    return event["part"], event["writer"], event["namespace"]


def _warn(events: dict[str, list[Event]], end: Event, message: Message) -> None:
    fault = end["fault"]
    warning = {"code": "FF0908", "message": message.cause, "step": fault["step"], "location": fault["location"]}
    events.setdefault("warning", []).append({**warning, "part": end["part"]})
