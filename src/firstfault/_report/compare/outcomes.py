"""Compares how two runs ended, and the findings and warnings that they reported."""

import math
import os
from collections.abc import Iterator

from firstfault._report.compare import rounds
from firstfault._report.compare.differences import Difference, Topic, listed
from firstfault._report.compare.sides import Entry, Side
from firstfault._report.formats import _wording as wording
from firstfault._report.share.vocabulary import exception_in

_OF_MISSING_WORK = ("FF1105", "FF1106", "FF1107", "FF1108", "FF1109")


def differences(a: Side, b: Side) -> Iterator[Difference]:
    """Yield the differences in outcome, attendance, findings, warnings and coverage."""
    absence, outcome = rounds.first_absence(a, b), _outcome(a, b)
    fault = side.fault if (side := _first_to_fail(a, b)) else None
    if absence and outcome and fault and fault["code"] in _OF_MISSING_WORK and absence.round == fault["round"]:
        absence.location = outcome.location  # they are one event, and the round says more
        absence.cause, absence.fix = absence.cause or outcome.cause, absence.fix or outcome.fix
        outcome = None
    if absence and outcome and fault and (absence.round or 0) < (fault["round"] or 0):
        absence.topic = Topic.OUTCOME
    yield from filter(None, (absence, outcome))
    yield from _findings(a, b)
    yield from _warnings(a, b)
    gaps = [sorted(side.report["coverage"]["unwatched"]) for side in (a, b)]
    if a.is_shared == b.is_shared and gaps[0] != gaps[1]:
        said = [listed(gap) or "nothing" for gap in gaps]
        summary = f"not watched: in A {said[0]}; in B {said[1]}"
        yield Difference(Topic.COVERAGE, summary, gaps[0], gaps[1], matters=False)


def unknown(a: Side, b: Side) -> Iterator[str]:
    """Name what a shared report hides of two faults, or of two findings, that agree in all the rest."""
    pairs = [(a.fault, b.fault, "fault")] if a.fault and b.fault else []
    pairs += [(one, other, "finding") for one in a.findings for other in b.findings]
    for one, other, noun in pairs if a.is_shared or b.is_shared else ():
        if not _differing_fields(a, one, b, other):
            yield f"the sample, the client and the values of the {noun} {one['code']}, which a shared report hides"


def _outcome(a: Side, b: Side) -> Difference | None:
    fields = _differing_fields(a, a.fault, b, b.fault) if a.fault and b.fault else None
    if fields == {} or (not a.fault and not b.fault and _ends_alike(a, b)):
        return None
    found = Difference(Topic.OUTCOME, f"{_state(a)}; {_state(b)}", a.outcome, b.outcome)
    found.matters = bool(a.fault or b.fault) or None not in (a.report["verdict"], b.report["verdict"])
    if (side := _first_to_fail(a, b)) and (fault := side.fault):
        _fill(found, side, fault)
    elif side := next((side for side in (b, a) if side.findings), None):
        _fill(found, side, side.findings[0])
    if fields and a.outcome == b.outcome:
        found.notes += [f"the fault's {name} is {one} in A and {other} in B" for name, (one, other) in fields.items()]
    return found


def _fill(found: Difference, side: Side, fault: Entry) -> None:
    found.step, found.round, found.layer = fault["step"], fault["round"], fault["module"]
    found.location = fault["location"] and {name: fault["location"][name] for name in ("file", "line")}
    found.cause, found.fix = f"In {side.label}: {fault['cause']}", fault["fix"] or None


def _state(side: Side) -> str:
    if side.report["verdict"] in ("healthy", "suspect"):
        return f"{side.label} is {side.outcome}"
    return f"{side.label} has {side.outcome}" if side.fault else f"in {side.label} {side.ending}"


def _ends_alike(a: Side, b: Side) -> bool:
    """Return whether both ended in the same way. A shared report has no status, and only well-known exceptions."""
    names = ("state", "signal") if a.is_shared or b.is_shared else ("state", "signal", "status", "exception")
    runs = a.report["run"], b.report["run"]
    raised = {exception_in(run.get("exception")) for run in runs} - {None}
    agree = all(runs[0][name] == runs[1][name] for name in names)
    return a.report["verdict"] == b.report["verdict"] and len(raised) < 2 and agree


def _first_to_fail(a: Side, b: Side) -> Side | None:
    def when(side: Side) -> list[float]:
        fault = side.fault or {}
        return [math.inf if fault[name] is None else fault[name] for name in ("round", "step")]

    return min((side for side in (b, a) if side.fault), key=when, default=None)


def _differing_fields(a: Side, one: Entry, b: Side, other: Entry) -> dict[str, tuple[object, object]]:
    """Return the fields in which two faults are known to differ.

    A shared report may hide a field, and in a simulation the step depends on which worker had the client.
    """
    is_whole = not a.is_shared and not b.is_shared

    def fields(fault: Entry) -> dict[str, object]:
        place = fault["location"] and f"{os.path.basename(fault['location']['file'])}:{fault['location']['line']}"
        raised = fault.get("exception") or exception_in(fault.get("exception_type"))
        names = ("code", "round", "op", "signal", *(("sample", "module", "tensor") if is_whole else ()))
        step = fault["step"] if fault["round"] is None else None
        return {"place": place, "step": step, "exception": raised, **{name: fault.get(name) for name in names}}

    mine, theirs = fields(one), fields(other)
    pairs = {name: (mine[name], theirs[name]) for name in mine}
    return {name: pair for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}


def _findings(a: Side, b: Side) -> Iterator[Difference]:
    """Report each finding that the other run has not, and those that the two have at different places."""
    for side, other in ((b, a), (a, b)):
        for finding in side.findings:
            if any(not _differing_fields(side, finding, other, theirs) for theirs in other.findings):
                continue
            code, like = finding["code"], [theirs for theirs in other.findings if theirs["code"] == finding["code"]]
            codes = [code if run is side or like else None for run in (a, b)]
            found = Difference(Topic.FINDINGS, f"only {side.label} has the finding {code}", codes[0], codes[1])
            if len(like) == 1 == sum(own["code"] == code for own in side.findings):
                if side is a:
                    continue  # it has been reported from B's side
                name, (one, two) = next(iter(_differing_fields(a, like[0], b, finding).items()))
                found.summary = f"both have the finding {code}, and its {name} is {one} in A and {two} in B"
            else:
                found.summary += f": {wording.headline(finding)}"
            _fill(found, side, finding)
            yield found


def _warnings(a: Side, b: Side) -> Iterator[Difference]:
    for side, other in ((b, a), (a, b)):
        known = {entry["code"] for entry in other.report["warnings"]} | {side.fault and side.fault["code"]}
        known |= {finding["code"] for finding in side.findings}
        for warning in side.report["warnings"]:
            if warning["code"] not in known:
                known.add(warning["code"])
                at = "" if warning["step"] is None else f" at step {warning['step']}"
                said = warning.get("message") or f"`firstfault explain {warning['code']}` says what it means."
                summary = f"only {side.label} has the warning {warning['code']}{at}"
                codes = [warning["code"] if run is side else None for run in (a, b)]
                yield Difference(Topic.WARNINGS, summary, codes[0], codes[1], step=warning["step"], cause=said)
