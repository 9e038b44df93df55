"""Merges the ranks of a distributed run: each fault is reported once, and a rank that left the others is named."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

Event = dict[str, Any]
_MOST_NAMED = 8
_TERMINATED = -15


def join(events: dict[str, list[Event]], states: Sequence[str]) -> None:
    """Merge the ranks' faults and skips in `events`. `states` has the state of each host."""
    events["skip"] = _once(events.get("skip", []))
    # The hosts' clocks may differ, and a rank that knows only of a symptom may be the first to speak.
    faults = sorted(events.get("fault", []), key=lambda event: (_has_no_origin(event["fault"]), _step(event["fault"])))
    events["fault"] = _once(faults)
    if not faults:
        _explain_endings(events, states)


def _has_no_origin(fault: Event) -> bool:
    return bool(fault["ranks"] == [])


def _step(fault: Event) -> float:
    return float("inf") if fault["step"] is None else float(fault["step"])


def _once(events: list[Event]) -> list[Event]:
    """Drop the copies of a finding that all the ranks logged, and keep that of the rank that made it."""
    kept: dict[object, Event] = {}
    written: dict[object, int] = {}
    for event in events:
        fault = event["fault"]
        same = (fault["code"], fault["step"], fault["pid"], event.get("outcome") in ("stopped", "raised"))
        own = (same, event["part"], event["writer"])
        written[own] = written.get(own, 0) + 1  # a skipped step does not count, so the next may have its number
        if (key := (same, written[own])) not in kept or event["writer"] == fault["pid"]:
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
            _warn(
                events, first, f"Rank {first['rank']} raised {first.get('exception')}, which ended the other ranks too."
            )
    if raised or not stranded or events.get("ranks_dismissed") or "interrupted" in states:
        return
    waiter = stranded[0]
    absent = [rank for rank in range(joined[waiter["rank"]]["world"]) if ends.get(rank, {}).get("how") != "stranded"]
    waited = f"{_named(sorted(end['rank'] for end in stranded))} waited in this collective"
    if finished := [rank for rank in absent if rank in ends]:
        steps = ends[finished[0]]["steps"]
        cause = f"{_named(finished)} ended after {steps:,} steps, without an error, while {waited}."
        fix = "Give every rank the same number of batches, and have all of them leave a loop together."
    elif unknown := [rank for rank in absent if rank not in joined]:
        message = f"{waited} in vain. Nothing is recorded here of {_named(unknown)}: give `report` every host's folder."
        return _warn(events, waiter, message)
    elif not absent:
        cause = "Every rank waited in a collective until one gave up, so they were not in the same one."
        fix = "Make every rank call the same collectives in the same order: look for a branch that only some take."
    elif not waiter["timed_out"] and any(states[joined[rank]["part"]] == "running" for rank in absent):
        return None
    else:
        # torchrun ends the other ranks once one has failed.
        ended = {
            (event["part"], event["pid"]) for event in events.get("rank_exit", []) if event["status"] == _TERMINATED
        }
        absent = [rank for rank in absent if (joined[rank]["part"], joined[rank]["writer"]) not in ended] or absent
        what = "did not come" if waiter["timed_out"] else "ended abruptly"
        cause = f"{'One of ' * (len(absent) > 1)}{_named(absent)} {what}, while {waited}."
        fix = "Look at that rank's host: its memory, disks and network. --hang-after gives a stuck rank's stack."
    blamed = finished or absent * (len(absent) == 1)
    fault = {**waiter["fault"], "cause": _capital(cause), "fix": fix, "ranks": blamed[:100]}
    fault["rank"] = blamed[0] if blamed else None
    fault["kind"] = "hang" if finished or waiter["timed_out"] else "crash"
    fault["pid"] = joined[blamed[0]]["writer"] if blamed else None
    events["fault"] = [{**waiter, "type": "fault", "outcome": "raised", "fault": fault}]
    return None


def _is_of(end: Event, joined: Event | None) -> bool:
    """Return whether this ending is of the process that last joined as that rank, and not of one before a restart."""
    return joined is not None and (end["part"], end["writer"]) == (joined["part"], joined["writer"])


def _warn(events: dict[str, list[Event]], end: Event, message: str) -> None:
    fault = end["fault"]
    warning = {"code": "FF0908", "message": _capital(message), "step": fault["step"], "location": fault["location"]}
    events.setdefault("warning", []).append({**warning, "part": end["part"]})


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED:,} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
