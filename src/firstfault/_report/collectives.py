"""Works out why a collective did not finish, from where each rank was and what it had done.

The launcher uses it for the ranks of its host, and the report for those of all hosts.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._report.formats._wording import first_few

State = Mapping[str, Any]  # a `rank_state` or `rank_end` event
# A state's `how`. A rank that waits for its device may be waiting for a collective, or for a kernel of its own.
STRANDED, WAITING, ON_DEVICE, BUSY, SILENT, UNSEEN = "stranded", "waiting", "device", "busy", "silent", "unseen"
_MOST_NAMED = 8
_MOST_CALLS = 4


@dataclass
class Explanation:
    """Says which ranks the others waited for in vain, and why."""

    message: Message
    ranks: list[int]  # those to blame; empty if none is
    waiter: int  # a rank that waited
    is_absent: bool = False  # they were somewhere else, and `message` is only a clause that says so
    is_sure: bool = True  # otherwise at least one of `ranks` is to blame
    aborted: int | None = None  # a rank that waited, and that a thread of its own aborted with no reason given
    notes: list[str] = field(default_factory=list)

    @property
    def rank(self) -> int | None:
        """The rank for the finding."""
        return self.ranks[0] if self.ranks and self.is_sure else None


def named(ranks: Iterable[int]) -> str:
    """Return "rank 1", or "ranks 1, 2"."""
    ranks = sorted(ranks)
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks, _MOST_NAMED)}"


def waiting_ranks(states: Mapping[int, State]) -> set[int]:
    """Return the ranks that are, or may be, waiting in a collective."""
    hows = (STRANDED, WAITING, ON_DEVICE)
    return {rank for rank, state in states.items() if state["how"] in hows or _has_unfinished(state)}


def explain(states: Mapping[int, State], world: int) -> Explanation | None:
    """Return what the states of some or all of the ranks show, or None if they show no reason."""
    blocked = {rank for rank, state in states.items() if state["how"] in (STRANDED, WAITING) or _has_unfinished(state)}
    waiting = waiting_ranks(states)
    if not waiting or any(state["how"] in ("raised", "stopped") for state in states.values()):
        return None
    groups = _groups(states)
    awaited = {name: _behind(last, blocked) for name, last in groups.items()}
    uneven = _uneven(states, waiting, world)
    for name, behind in awaited.items():
        if absent := behind - blocked:
            number = min(groups[name][rank] for rank in absent)
            callers = {rank for rank in blocked if groups[name].get(rank, 0) > number}
            explanation = _absent(states, absent, callers, _collective(states[min(callers)], name, number), uneven)
            explanation.notes.append(Message("ranks.by_recorder").cause)
            return explanation
    if different := _different(states, groups, awaited, blocked):
        return uneven or different
    if uneven is not None and all(states[rank]["how"] == "finished" for rank in uneven.ranks):
        return uneven
    for how in (BUSY, SILENT):
        if absent := {rank for rank, state in states.items() if state["how"] == how} - waiting:
            return _among_themselves(states, absent, waiting) or _absent(states, absent, waiting, None, uneven)
    return uneven or _unfinished(states, groups, world)


def _has_unfinished(state: State) -> bool:
    return bool(state.get("collectives") and state["collectives"]["unfinished"])


def _groups(states: Mapping[int, State]) -> dict[str, dict[int, int]]:
    """Return, for each process group, the number of the last collective that each of its ranks has called."""
    groups: dict[str, dict[int, int]] = {}
    for rank, state in sorted(states.items()):
        for name, group in (state.get("collectives") or {}).get("groups", {}).items():
            groups.setdefault(name, {})[rank] = group["last"]
    return groups


def _behind(last: dict[int, int], blocked: set[int]) -> set[int]:
    """Return the ranks of a group that have not called a collective which a blocked rank has."""
    furthest = max((number for rank, number in last.items() if rank in blocked), default=0)
    return {rank for rank, number in last.items() if number < furthest}


def _call(state: State, name: str, after: int) -> dict[str, Any]:
    """Return the parameters that describe the first of a rank's recent collectives in a group after this number."""
    group = state["collectives"]["groups"][name]
    number, op = next(((number, op) for number, op in group["recent"] if number > after), (after + 1, "unknown"))
    return {"op": op, "number": number, "group": group["name"]}


def _collective(state: State, name: str, after: int) -> Message:
    return Message("ranks.collective", **_call(state, name, after))


def _absent(
    states: Mapping[int, State],
    absent: set[int],
    waiting: set[int],
    collective: Message | None,
    uneven: Explanation | None,
) -> Explanation:
    if uneven is not None and absent <= set(uneven.ranks) and all(states[rank]["how"] != BUSY for rank in absent):
        return uneven
    ranks = sorted(absent)
    first = next((rank for rank in ranks if _where(states[rank])), ranks[0])
    is_sure = collective is not None or len(ranks) == 1  # a stack does not tell which process groups a rank is in
    facts = {"ranks": named(ranks), "count": len(ranks), "first": first, "where": _where(states[first])}
    message = Message("ranks.absent", is_sure=is_sure, waiting=named(waiting), collective=collective, **facts)
    notes = [str(uneven.message.parameters["batches"])] if uneven and not absent.isdisjoint(uneven.ranks) else []
    return Explanation(message, ranks, min(waiting), is_absent=True, is_sure=is_sure, notes=notes)


def _among_themselves(states: Mapping[int, State], absent: set[int], waiting: set[int]) -> Explanation | None:
    """Blame nobody if every rank that waits has a process group in which all wait: the others may be in none."""
    if not all(any(waiting.issuperset(ranks) for ranks in states[rank].get("subgroups") or ()) for rank in waiting):
        return None
    message = Message("ranks.among_themselves", waiting=named(waiting), ranks=named(absent))
    notes = [f"rank {rank} was at {where}" for rank in sorted(absent)[:_MOST_CALLS] if (where := _where(states[rank]))]
    return Explanation(message, [], min(waiting), notes=notes)


def _where(state: State) -> str | None:
    location = (state.get("fault") or {}).get("location")
    return location and f"{os.path.basename(location['file'])}:{location['line']}"


def _uneven(states: Mapping[int, State], waiting: set[int], world: int) -> Explanation | None:
    """Find the ranks that have run out of batches, while one that waits is still in its loop over the same loader."""
    if len(states) < world and any(state.get("joins") for state in states.values()):
        return None  # under `Join` that is healthy, and a rank that is not seen may be the cause
    for rank in sorted(waiting):
        if not (loaders := states[rank].get("loaders")) or not (long := loaders[-1])["is_inside"]:
            continue
        short = {
            other: loader
            for other, state in sorted(states.items())
            for loader in state.get("loaders") or ()
            if loader["key"] == long["key"] and loader["ran_out"]
            if loader["passes"] >= long["passes"] and loader["batches"] < long["batches"]
        }
        if short:
            fewest = min(short.values(), key=lambda loader: loader["batches"])
            facts = {"fewer": fewest["batches"], "passes": fewest["passes"] if fewest["passes"] > 1 else None}
            first = named(other for other, loader in short.items() if loader["batches"] == fewest["batches"])
            batches = Message("ranks.batches", short=first, long=named([rank]), more=long["batches"], **facts)
            return Explanation(Message("ranks.uneven", batches=batches, waiting=named([rank])), list(short), rank)
    return None


def _different(
    states: Mapping[int, State], groups: dict[str, dict[int, int]], awaited: dict[str, set[int]], blocked: set[int]
) -> Explanation | None:
    """Find ranks that called different collectives in one group's turn, or that wait for each other in two groups."""
    calls: dict[int, dict[str, Any]] = {}
    for name, last in groups.items():
        after = min(last.values())
        ahead = [rank for rank in last if rank in blocked and last[rank] > after]
        calls |= {rank: _call(states[rank], name, after) for rank in ahead}
    if not calls or not set().union(*awaited.values()) <= calls.keys():
        calls = {}
    for name, last in groups.items():
        recent = {rank: dict(states[rank]["collectives"]["groups"][name]["recent"]) for rank in last}
        for number in sorted({number for ops in recent.values() for number in ops}, reverse=True):
            if len({ops[number] for ops in recent.values() if number in ops}) > 1:
                calls = {rank: _call(states[rank], name, number - 1) for rank, ops in recent.items() if number in ops}
    if not calls:
        return None
    alike: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        alike.setdefault(repr(call), []).append(rank)
    clauses = [Message("ranks.called", ranks=named(ranks), **calls[ranks[0]]) for ranks in alike.values()]
    return Explanation(Message("ranks.different", calls=clauses[:_MOST_CALLS]), [], min(blocked or calls))


def _unfinished(states: Mapping[int, State], groups: dict[str, dict[int, int]], world: int) -> Explanation | None:
    """Find a collective that every rank has called, and that none has seen finish."""
    for name, last in groups.items():
        oldest = {states[rank]["collectives"]["groups"][name]["unfinished"] for rank in last}
        if len(last) == world and len(oldest) == 1 and (number := oldest.pop()) is not None:
            collective = _collective(states[min(last)], name, number - 1)
            return Explanation(Message("ranks.unfinished", collective=collective), [], min(last))
    return None
