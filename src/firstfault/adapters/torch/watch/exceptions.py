"""Exceptions and exits that a NaN caused, as when torch.distributions checks its arguments."""

from __future__ import annotations

import linecache
import re
import traceback
from typing import TYPE_CHECKING

from firstfault._native import Kind
from firstfault.adapters.torch.diagnose.plan import Sign
from firstfault.adapters.torch.watch.gradients import parameters_on
from firstfault.adapters.torch.watch.judge import Case, Verdict, observed
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.adapters.torch.watch.sentinel import Sentinel

_NAMES_NAN = re.compile(r"(?<![a-z])(is_?)?(nans?|infs?|(non-?|in)?finite|infinity)(?![a-z])", re.IGNORECASE)
# What PyTorch's checks say of a NaN when they do not name it.
_MAY_MEAN_NAN = re.compile(
    r"constraint|support|between 0 and 1|positive-definite|converge|singular|probabilit|>= 0|p_in"
)
_RECENT_CALLS = 8
_LINES_BEFORE = 3


def examine(sentinel: Sentinel, error: BaseException) -> None:
    from firstfault.adapters.torch.device import failures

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
    names_nan = bool(_NAMES_NAN.search(f"{error}\n{_raising_source(error)}"))
    if not names_nan and not _MAY_MEAN_NAN.search(str(error)):
        return None
    judge, entries = sentinel.judge, sentinel.tape.entries()
    seen = observed("", "nan", "forward", Place(), sentinel.context.steps)
    cases = []
    if failed := [entry for entry in entries[-_RECENT_CALLS:] if entry.error == id(error)][-1:]:
        cases.append(Case(seen, type(error).__name__, sentinel.plans(Sign.EXCEPTION, failed)))
        for plan in cases[0].plans:
            plan.error = type(error).__name__
    elif names_nan:
        if "norm" in str(error) and (verdict := sentinel.clips.verdict(raised=True)) is not None:
            return verdict
        recent = [each for each in entries[-_RECENT_CALLS:] if not each.constant and each.step == seen.step]
        recent = [each for each in recent if each.kind is not Kind.backward and not each.error]
        cases += filter(None, [sentinel.gradients.case(parameters_on(sentinel.tape)), sentinel.evaluation.reading])
        cases.append(Case(seen, type(error).__name__, sentinel.plans(Sign.LAST_READ, recent)))
    return next((verdict for verdict in map(judge.diagnose, cases) if verdict.explained), None)


def _raising_source(error: BaseException) -> str:
    """An assertion often has no message, and the test before a `raise` says what it is about."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return ""
    file, line = frames[-1][0].f_code.co_filename, frames[-1][1]
    statement = linecache.getline(file, line).strip()
    if statement.startswith("raise"):
        return "".join(linecache.getline(file, line - back) for back in range(_LINES_BEFORE))
    return statement if statement.startswith("assert") else ""
