"""Exceptions and exits that a NaN caused, as when torch.distributions checks its arguments."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from firstfault._base.source import Place, frame_at
from firstfault._integrations.torch.checks import conditions
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.checks.judge import Case, Verdict, observed
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._native import Entry, Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_NAMES_NAN = re.compile(r"(?<![\w/.'])(nans?|infs?|(non-?|in)?finite|infinity)(?![\w/']|\.\w)", re.IGNORECASE)
_RECENT_CALLS = 32
_MOST_READS = 3


def examine(sentinel: Sentinel, error: BaseException) -> None:
    from firstfault._integrations.torch.device import failures

    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and len(chain) < 8:
        chain.append(cause)
    # A device that has failed cannot be asked for anything.
    if not any(map(failures.is_kernel_failure, chain)):
        sentinel.settle_at_end()
    if sentinel.judge.resting:
        return
    if (failure := failures.among(chain)) is not None:
        failures.report(sentinel, failure)
        return
    for each in chain:
        if (verdict := _behind(sentinel, each)) is not None:
            first_line = str(each).strip().partition("\n")[0]
            verdict.finding.notes.insert(0, f"it made the program raise {type(each).__name__}: {first_line[:200]}")
            sentinel.judge.convict(verdict, fatal=True)
            return


def examine_exit(sentinel: Sentinel) -> None:
    """The program gives up with a status of its own, right after it has looked at a bad loss."""
    case = sentinel.evaluation.reading
    if case is not None and not sentinel.judge.resting and (verdict := sentinel.judge.diagnose(case)).explained:
        verdict.finding.notes.insert(0, "the program saw the value, and exited")
        sentinel.judge.convict(verdict, fatal=True)


def _behind(sentinel: Sentinel, error: BaseException) -> Verdict | None:
    """Return the diagnosis of the bad value that this exception depends on, if there is one."""
    if not isinstance(error, Exception):
        return None
    judge, entries, name = sentinel.judge, sentinel.tape.entries()[-_RECENT_CALLS:], type(error).__name__
    seen = observed("", "nan", "forward", Place(), sentinel.context.steps)

    def first_explained(cases: Iterable[Case | None]) -> Verdict | None:
        return next((verdict for verdict in map(judge.diagnose, filter(None, cases)) if verdict.explained), None)

    def case_of(sign: Sign, entry: Entry) -> Case:
        plans = sentinel.plans(sign, [entry])
        for plan in plans:
            plan.error = name
        return Case(seen, name, plans)

    if failed := [entry for entry in entries if entry.error == id(error)]:
        return first_explained([case_of(Sign.EXCEPTION, failed[-1])])
    if not conditions.is_deliberate(error):
        return None
    recent = [each for each in entries if not each.constant and each.step == seen.step]
    recent = [each for each in reversed(recent) if each.kind is Kind.function and not each.error]
    verdict = first_explained(case_of(Sign.LAST_READ, each) for each in _deciding_calls(error, recent))
    # Code that is given plain numbers or arrays cannot be replayed, so only its own word ties it to a bad value.
    if verdict is None and not _NAMES_NAN.search(str(error)):
        return None
    if verdict is not None and verdict.finding.code != "FF0502" and verdict.finding.phase not in ("clip", "optimizer"):
        return verdict
    if (clip := sentinel.clips.verdict(raised=True)) is not None and (verdict or "norm" in str(error)):
        return clip
    if (gradient := first_explained([sentinel.gradients.case(parameters_on(sentinel.tape))])) or verdict:
        return gradient or verdict
    reads = [each for each in recent if each.traits & Trait.READS_OUT or each is recent[0]][:_MOST_READS]
    return first_explained([sentinel.evaluation.reading, *(case_of(Sign.LAST_READ, each) for each in reads)])


def _deciding_calls(error: BaseException, latest_first: list[Entry]) -> list[Entry]:
    """Return the last call of each line that the test which raised depends on."""
    lines = conditions.deciding_lines(error)
    found: dict[object, Entry] = {}
    for entry in latest_first:
        places = ((code, frame_at(code, at).line) for code, at, _ in entry.stack.frames() if code in lines)
        if (place := next(places, None)) is not None and place[1] in lines[place[0]]:
            found.setdefault(place, entry)
    return list(found.values())[:_MOST_READS]
