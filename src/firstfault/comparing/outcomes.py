"""How the two runs ended, and what else they reported."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

from firstfault.comparing import rounds
from firstfault.comparing.differences import Difference, Topic, listed
from firstfault.comparing.sides import Entry, Side

_OF_ATTENDANCE = ("FF1105", "FF1106", "FF1107", "FF1108", "FF1109")


def differences(a: Side, b: Side) -> Iterator[Difference]:
    absence, outcome = rounds.first_absence(a, b), _outcome(a, b)
    fault = side.fault if (side := _first_to_fail(a, b)) else None
    if absence and outcome and fault and fault["code"] in _OF_ATTENDANCE and absence.round == fault["round"]:
        absence.location = outcome.location  # they are one event, and the round says more
        absence.cause, absence.fix = absence.cause or outcome.cause, absence.fix or outcome.fix
        outcome = None
    if absence and outcome and fault and (absence.round or 0) < (fault["round"] or 0):
        absence.topic = Topic.OUTCOME
    yield from filter(None, (absence, outcome))
    yield from _warnings(a, b)
    gaps = [sorted(side.report["coverage"]["unwatched"]) for side in (a, b)]
    if a.is_shared == b.is_shared and gaps[0] != gaps[1]:
        said = [listed(each) or "nothing" for each in gaps]
        yield Difference(
            Topic.COVERAGE, f"not watched: in A {said[0]}; in B {said[1]}", gaps[0], gaps[1], matters=False
        )


def _outcome(a: Side, b: Side) -> Difference | None:
    if a.fault and b.fault:
        if _is_same_fault(a.fault, b.fault):
            return None
    elif not a.fault and not b.fault and _ending(a) == _ending(b):
        return None
    found = Difference(Topic.OUTCOME, f"{_told(a)}; {_told(b)}", a.outcome, b.outcome)
    found.matters = bool(a.fault or b.fault) or None not in (a.report["verdict"], b.report["verdict"])
    if (side := _first_to_fail(a, b)) and (fault := side.fault):
        found.step, found.round, found.layer = fault["step"], fault["round"], fault["module"]
        found.location = fault["location"] and {name: fault["location"][name] for name in ("file", "line")}
        found.cause, found.fix = f"In {side.label}: {fault['cause']}", fault["fix"] or None
    return found


def _told(side: Side) -> str:
    if side.report["verdict"] == "healthy":
        return f"{side.label} is healthy"
    return f"{side.label} has {side.outcome}" if side.fault else f"in {side.label} {side.outcome.rpartition(': ')[2]}"


def _ending(side: Side) -> tuple[object, ...]:
    return side.report["verdict"], *(side.report["run"][name] for name in ("state", "signal"))


def _first_to_fail(a: Side, b: Side) -> Side | None:
    def when(side: Side) -> list[float]:
        fault = side.fault or {}
        return [math.inf if fault[name] is None else fault[name] for name in ("round", "step")]

    return min((side for side in (b, a) if side.fault), key=when, default=None)


def _is_same_fault(one: Entry, other: Entry) -> bool:
    """A shared report may hide a field, and in a simulation the step depends on which worker had the client."""

    def marks(fault: Entry) -> list[object]:
        place = fault["location"] and (os.path.basename(fault["location"]["file"]), fault["location"]["line"])
        step = fault["step"] if fault["round"] is None else None
        return [place, step, *(fault[name] for name in ("code", "round", "op", "signal"))]

    return all(None in pair or pair[0] == pair[1] for pair in zip(marks(one), marks(other), strict=True))


def _warnings(a: Side, b: Side) -> Iterator[Difference]:
    for side, other in ((b, a), (a, b)):
        known = {each["code"] for each in other.report["warnings"]} | {side.fault and side.fault["code"]}
        for warning in side.report["warnings"]:
            if warning["code"] not in known:
                known.add(warning["code"])
                at = "" if warning["step"] is None else f" at step {warning['step']}"
                said = warning.get("message") or f"`firstfault explain {warning['code']}` says what it means."
                summary = f"only {side.label} has the warning {warning['code']}{at}"
                codes = [warning["code"] if each is side else None for each in (a, b)]
                yield Difference(Topic.WARNINGS, summary, codes[0], codes[1], step=warning["step"], cause=said)
