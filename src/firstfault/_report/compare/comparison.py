"""Builds the comparison that each format renders. docs/compare.md lists its fields."""

import shlex
from collections.abc import Iterator

from firstfault._base.terminal import counted
from firstfault._report.compare import numbers, outcomes, rounds, setups, sides
from firstfault._report.compare.differences import Difference, Topic, contrast, seconds
from firstfault._report.compare.sides import Entry, Side
from firstfault._report.share.fields import size_floor, size_text

FORMAT = "firstfault-comparison"
SCHEMA = 1
# A busy machine alone can double a time, and a cold start can add many seconds.
_SLOWER, _MUCH_SLOWER, _START_UP_SECONDS = 2, 4, 30
_FEWEST_TIMED_STEPS = 10
_OF_THE_SETUP = (Topic.MODEL, Topic.INPUTS, Topic.DATA, Topic.CODE, Topic.VERSIONS, Topic.SETTINGS)


def compare(first: str, second: str) -> Entry:
    """Compare two runs or shared reports. Raise UsageError if either cannot be read."""
    return _Comparison(sides.load("A", first), sides.load("B", second)).result()


class _Comparison:
    """Collects the differences of two sides, and notes what is alike and what cannot be compared."""

    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self._coarse = a.is_shared or b.is_shared
        self._terms = [side.in_shared_terms() if self._coarse else side.report for side in (a, b)]
        self._facts = [terms.get("facts") or {} for terms in self._terms]
        self._whole = a.ran_to_its_end and b.ran_to_its_end
        self._alike: list[str] = []
        self._unknown: list[str] = []

    def result(self) -> Entry:
        """Return the comparison, with the difference that matters most first."""
        a, b = self._a, self._b
        found = [*outcomes.differences(a, b), *self._setups(), *rounds.settings(a, b), *self._numbers()]
        found += [*self._command(), *self._length(), *self._timings()]
        self._unknown += [*outcomes.unknown(a, b), *rounds.unknown(a, b)]
        found.sort(key=lambda difference: (not difference.matters, difference.topic))
        if found and found[0].matters:
            _point_to_causes(found[0], found[1:])
        return {
            "format": FORMAT,
            "schema": SCHEMA,
            **{side.label.lower(): side.summary() for side in (a, b)},
            "same": not any(difference.matters for difference in found),
            "differences": [difference.stored() for difference in found],
            "alike": self._alike,
            "unknown": self._unknown,
        }

    def _setups(self) -> Iterator[Difference]:
        for name, field, differences in setups.PARTS:
            lacking = [label for label, facts in zip("AB", self._facts, strict=True) if not facts.get(field)]
            # The facts' inputs are one client's, so a federation's are compared by round.
            by_client = list(rounds.inputs(self._a, self._b)) if field == "inputs" else []
            if lacking:
                who = f"{lacking[0]} does not give" if len(lacking) == 1 else "neither gives"
                self._unknown.append(f"{name}, which {who}")
            elif found := by_client or list(differences(self._facts[0], self._facts[1], whole=self._whole)):
                yield from found
            elif self._coarse and field in setups.SIZED:
                self._unknown.append(f"{name} exactly, since a shared report gives each size only as a power of ten")
            elif field == "inputs" and (doubt := self._doubt_about_inputs()):
                self._unknown.append(f"{name}, since {doubt}")
            else:
                self._alike.append(name)

    def _doubt_about_inputs(self) -> str | None:
        if any(None in form["shape"] for facts in self._facts for form in facts["inputs"]):
            return "some of their sizes were not recorded"
        if not all(map(rounds.has_every_input, (self._a, self._b))):
            return "they were not recorded for every client"
        return None

    def _numbers(self) -> Iterator[Difference]:
        a, b = self._a, self._b
        if self._coarse:
            self._unknown.append("the numbers, since a shared report holds none")
        elif a.rounds and b.rounds:
            if found := rounds.first_difference(a, b):
                yield found
            elif count := rounds.count_with_norms(a, b):
                self._alike.append(f"the model's norm to 4 digits in {counted(count, 'round')}")
            else:
                self._unknown.append("the numbers, since no round has a finite model in both")
        elif (found := numbers.first_difference(matches := numbers.matches(a, b))) is not None:
            yield found
        elif agreed := sum(match.mismatch.agreed for match in matches):
            self._alike.append(f"the numbers of {agreed:,} steps")
            if len(matches) < numbers.most_series(a, b):
                self._unknown.append("the numbers of the models or processes that only one run has")
        else:
            self._unknown.append("the numbers, since the runs have no history of steps in common")

    def _command(self) -> Iterator[Difference]:
        """Compare the commands and policies. That is minor, as most often only the name of an output differs."""
        one, other = self._a.report["run"], self._b.report["run"]
        if not self._coarse and one["command"] != other["command"]:
            words = (f"`{shlex.join(run['command'])}`" for run in (one, other))
            yield contrast(Topic.SETTINGS, "the command", *words, matters=False)
        if one["policy"] != other["policy"]:
            yield contrast(Topic.SETTINGS, "--on-fault", one["policy"], other["policy"], matters=False)

    def _length(self) -> Iterator[Difference]:
        """Compare the numbers of rounds or steps, unless a run was cut short."""
        counts = [rounds.count(side) for side in (self._a, self._b)]
        steps = [size_text(terms["coverage"]["steps"]) for terms in self._terms]
        if self._whole and counts[0] != counts[1]:
            yield contrast(Topic.LENGTH, "the number of rounds, of training and evaluation,", *counts)
        elif self._whole and steps[0] != steps[1]:
            yield contrast(Topic.LENGTH, "the number of steps", *steps)

    def _timings(self) -> Iterator[Difference]:
        steps = min(size_floor(str(terms["coverage"]["steps"] or 0)) for terms in self._terms)
        timings = [facts.get("timings") or {} for facts in self._facts]
        paces, totals = ([timing.get(name) for timing in timings] for name in ("step_seconds", "seconds"))
        if steps >= _FEWEST_TIMED_STEPS:
            yield from _slower("a usual step", paces, 0)
        yield from _slower("a usual round", [rounds.usual_seconds(self._a), rounds.usual_seconds(self._b)])
        if self._whole:
            yield from _slower("the whole run", totals)


def _point_to_causes(lead: Difference, others: list[Difference]) -> None:
    if lead.slower and lead.cause:
        reasons = [other.summary for other in others if other.matters and other.slower == lead.slower]
        lead.cause += f" The likely reason is that {', and that '.join(reasons)}." if reasons else ""
    elif lead.topic is Topic.NUMBERS and not lead.cause:
        suspects = [other.summary for other in others if other.topic in _OF_THE_SETUP]
        lead.cause = f"The reason may be that {', or that '.join(suspects[:3])}." if suspects else None


def _slower(subject: str, times: list[float | None], least: float = _START_UP_SECONDS) -> Iterator[Difference]:
    a, b = times
    if a and b and (ratio := max(a / b, b / a)) >= _SLOWER and abs(a - b) >= least / 3:
        summary = f"{subject} takes {seconds(a)} in A and {seconds(b)} in B"
        matters = ratio >= _MUCH_SLOWER and abs(a - b) >= least
        yield Difference(Topic.TIMINGS, summary, a, b, matters, slower="A" if a > b else "B")
