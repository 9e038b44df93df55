"""Finds where two federations differ. Clients are matched by their status, since their names differ between owners."""

import math
from collections import Counter
from collections.abc import Iterator

from firstfault._report.compare.differences import Difference, Topic, contrast, distinguish, listed, seconds
from firstfault._report.compare.sides import Entry, Side
from firstfault._store.serialize import plain

_FATES = {
    "stopped": "{was} stopped by a fault",
    "raised": "failed with an error",
    "died": "died",
    "rejected": "sent a bad update",
    "late": "had not answered when the server stopped waiting",
    "lost": "{was} lost with another's process",
}
_ORDER_OF_SUMS = 1e-4  # replies arrive, and are summed, in any order


def first_absence(a: Side, b: Side) -> Difference | None:
    """Describe the first round in which clients fared differently. One of training comes before any of evaluation."""
    differing = [(one, other) for one, other in _paired(a, b) if _fates(one) != _fates(other)]
    if not differing:
        return None
    one, other = next((pair for pair in differing if pair[0]["stage"] == "train"), differing[0])
    said = _describe(one), _describe(other)
    is_one_client = all(round["asked"] == 1 and (round["answered"] or _fates(round)) for round in (one, other))
    again = _describe(other, "it") if is_one_client else said[1]
    found = Difference(Topic.CLIENTS, f"{_name(one)}: in A {said[0]}; in B {again}", *said, round=one["round"])
    for label, worse, better in (("B", other, one), ("A", one, other)):
        if _fates(worse)["late"] > _fates(better)["late"] and worse["limit"] is not None:
            _explain_timeout(found, label, worse, better)
    if len(differing) > 1:
        found.notes.append(f"clients fared differently in {len(differing) - 1:,} more of the rounds")
    return found


def settings(a: Side, b: Side) -> Iterator[Difference]:
    """Yield the first differences in the number of clients asked and in the time limit."""
    pairs = _paired(a, b)
    if pair := next((pair for pair in pairs if pair[0]["asked"] != pair[1]["asked"]), None):
        subject = f"the number of clients asked in {_name(pair[0])}"
        yield contrast(Topic.SETTINGS, subject, pair[0]["asked"], pair[1]["asked"])
    limited = ((one, other) for one, other in pairs if None not in (one["limit"], other["limit"]))
    if pair := next((pair for pair in limited if pair[0]["limit"] != pair[1]["limit"]), None):
        yield contrast(Topic.SETTINGS, "the time limit of a round", *(seconds(round["limit"]) for round in pair))


def inputs(a: Side, b: Side) -> Iterator[Difference]:
    """Report the first round in which the clients' models were given other shapes or types."""
    for one, other in _paired(a, b):
        shapes = [
            sorted({" and ".join(turn.get("inputs") or ()) for turn in it["clients"]} - {""}) for it in (one, other)
        ]
        odd = [next((turn["client"] for turn in it["clients"] if turn.get("odd_inputs")), None) for it in (one, other)]
        if all(shapes) and shapes[0] != shapes[1]:
            found = contrast(Topic.INPUTS, f"in {_name(one)} the clients' input", *map(listed, shapes))
        elif odd.count(None) == 1:
            label, client = ("B", odd[1]) if odd[0] is None else ("A", odd[0])
            summary = f"in {label}, client {client}'s input has another shape or type than the other clients'"
            found = Difference(Topic.INPUTS, summary, odd[0], odd[1])
        else:
            continue
        found.round = one["round"]
        yield found
        return


def has_every_input(side: Side) -> bool:
    """Tell whether the input of every client that was asked to train is known, as it is if there are none."""
    return all(turn.get("inputs") for round in side.rounds if round["stage"] == "train" for turn in round["clients"])


def unknown(a: Side, b: Side) -> Iterator[str]:
    """Yield a phrase for the rounds that a shared report leaves out."""
    for side in (a, b):
        if left_out := count(side) - len(side.rounds):
            yield f"{left_out:,} rounds, which {side.label} leaves out"


def count_with_norms(a: Side, b: Side) -> int:
    """Count the rounds whose result has a finite norm in both runs."""
    norms = ([_norm(round.get("result")) for round in pair] for pair in _paired(a, b))
    return sum(all(norm is not None and math.isfinite(norm) for norm in pair) for pair in norms)


def count(side: Side) -> int:
    """Count a run's rounds, with those that its shared report leaves out."""
    return len(side.rounds) + ((side.report["federation"] or {}).get("rounds_left_out") or 0)


def usual_seconds(side: Side) -> float | None:
    """Return the median duration of a round of training in which every client answered."""
    whole = (round for round in side.rounds if round["stage"] == "train" and not _fates(round))
    times = sorted(filter(None, map(_slowest, whole)))
    return times[(len(times) - 1) // 2] if times else None


def first_difference(a: Side, b: Side) -> Difference | None:
    """Describe the first round whose results differ. Steps are no guide, as workers serve clients in any order."""
    for one, other in _paired(a, b):
        if not (norms := _differing_norms(one.get("result"), other.get("result"))):
            continue
        shown = distinguish(*norms)
        summary = (
            f"the two runs first differ in {_name(one)}: the new model's norm is {shown[0]} in A and {shown[1]} in B"
        )
        found = Difference(Topic.NUMBERS, summary, plain(norms[0]), plain(norms[1]), round=one["round"])
        mine, theirs = ({turn["client"]: turn["update"] for turn in round["clients"]} for round in (one, other))
        if mine.keys() == theirs.keys() and all([*mine.values(), *theirs.values()]):
            names = sorted(name for name in mine if _differing_norms(mine[name], theirs[name]))
            found.cause = (
                f"The updates of {len(names):,} of the {len(mine):,} clients differ: {listed(names)}."
                if names
                else "The norms of the clients' updates agree to 4 digits, so look at how the server combines them."
            )
        return found
    return None


def _differing_norms(one: Entry | None, other: Entry | None) -> tuple[float, float] | None:
    mine, theirs = _norm(one), _norm(other)
    if mine is None or theirs is None or str(mine) == str(theirs) or math.isclose(mine, theirs, rel_tol=_ORDER_OF_SUMS):
        return None
    return mine, theirs


def _norm(statistics: Entry | None) -> float | None:
    """Return NaN if any value was NaN, and else the stored norm, which is that of the finite values."""
    if not statistics or statistics.get("norm") is None:
        return None
    return math.nan if statistics.get("nan") else float(statistics["norm"])


def _paired(a: Side, b: Side) -> list[tuple[Entry, Entry]]:
    mine, theirs = _keyed(a), _keyed(b)
    return [(round, theirs[key]) for key, round in mine.items() if key in theirs]


def _keyed(side: Side) -> dict[object, Entry]:
    """Key the rounds by number, stage and occurrence, since numbers start again with each training."""
    seen, keyed = Counter[tuple[int, str]](), dict[object, Entry]()
    for round in side.rounds:
        seen[key := (round["round"], round["stage"])] += 1
        keyed[key, seen[key]] = round
    return keyed


def _fates(round: Entry) -> Counter[str]:
    return Counter(turn["status"] for turn in round["clients"] if turn["status"] in _FATES)


def _name(round: Entry) -> str:
    return f"round {round['round']}" + ("'s evaluation" if round["stage"] == "evaluate" else "")


def _slowest(round: Entry) -> float | None:
    answered = (turn["seconds"] for turn in round["clients"] if turn["status"] == "answered")
    return max(filter(None, answered), default=None if _fates(round) else round.get("slowest"))


def _describe(round: Entry, only: str = "the client") -> str:
    asked, fates = round["asked"], _fates(round)
    if not fates:
        slowest = _slowest(round)
        took = "" if slowest is None else f"{', the slowest' * (round['answered'] > 1)} after {seconds(slowest)}"
        return f"{_who(round['answered'], asked, only)} answered{took}"
    parts = []
    for status in (status for status in _FATES if status in fates):
        turns = [turn for turn in round["clients"] if turn["status"] == status]
        fate = _FATES[status]
        if status == "late" and all(turn["ran"] is not None for turn in turns):
            work = "training" if round["stage"] == "train" else "evaluating"
            fate = f"{{was}} still {work} when the server stopped waiting"
        fate = fate.format(was="was" if len(turns) == 1 else "were")
        limit = f" at {seconds(round['limit'])}" if status == "late" and round["limit"] is not None else ""
        names = f" ({listed(sorted(turn['client'] for turn in turns))})" if len(turns) < asked else ""
        parts.append(f"{_who(len(turns), asked, only)}{names} {fate}{limit}")
    return ", and ".join(parts)


def _who(number: int, asked: int, only: str) -> str:
    if number != asked:
        return f"{number:,} of {asked:,} clients"
    return {1: only, 2: "both clients"}.get(asked, f"all {asked:,} clients")


def _explain_timeout(found: Difference, label: str, worse: Entry, better: Entry) -> None:
    limit, other, needed = seconds(worse["limit"]), "A" if label == "B" else "B", _slowest(better)
    if needed is not None and needed > float(worse["limit"]):
        found.cause = f"The limit in {label}, {limit}, is less than the {seconds(needed)} that {other} needed too."
    else:
        found.cause = f"A client's work takes longer in {label} than the {limit} for which the server waits."
        found.slower = label
    setting = worse.get("setting") or "the server's timeout"
    found.fix = f"Raise the limit, which is {setting}, above {limit}, or give each client less work in a round."
    if (ran := max(turn["ran"] or 0 for turn in worse["clients"])) > 1.1 * float(worse["limit"]):
        found.notes.append(f"in {label} the slowest client went on for {seconds(ran)} in all")
