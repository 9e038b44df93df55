"""Finds the fault behind an exception or an exit: a device that failed, a NaN, or else the batch."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import frame_at
from firstfault._integrations.torch.checks import conditions
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._native import Entry, Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_NAMES_NAN = re.compile(r"(?<![\w/.'])(nans?|infs?|(non-?|in)?finite|infinity)(?![\w/']|\.\w)", re.IGNORECASE)
_RECENT_CALLS = 32
_MOST_READS = 3


def examine(checker: ThreadChecker, error: BaseException) -> None:
    """Report the failure of a device, the bad value or the batch behind an exception or one of its causes."""
    from firstfault._integrations.torch.checks import batch_errors, loader_errors
    from firstfault._integrations.torch.device import failures

    checker.gradients.was_cut_short, chain = True, [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and len(chain) < 8:
        chain.append(cause)
    # A device that has failed cannot be asked for anything.
    if not checker.diagnoser.is_quiet and not any(map(failures.is_kernel_failure, chain)):
        checker.flush_at_end()
    if checker.diagnoser.is_quiet:
        return
    if (failure := failures.among(chain)) is not None:
        failures.report(checker, failure)
        return
    # An error that a handler ran into by accident is not the one that it was handling.
    passed_on = 1 + sum(1 for _ in itertools.takewhile(conditions.is_deliberate, chain[:-1]))
    if (diagnosis := loader_errors.diagnose(chain[:passed_on], error)) is not None:
        checker.diagnoser.handle(diagnosis, fatal=True)
        return
    for raised in chain:
        if (diagnosis := _behind(checker, raised)) is not None:
            first_line = str(raised).strip().partition("\n")[0]
            diagnosis.finding.notes.insert(0, f"it made the program raise {type(raised).__name__}: {first_line[:200]}")
            checker.diagnoser.handle(diagnosis, fatal=True)
            return
    for raised in reversed(chain[:passed_on]):
        if (diagnosis := batch_errors.diagnose(checker, raised)) is not None:
            checker.diagnoser.handle(diagnosis, fatal=True)
            return


def examine_exit(checker: ThreadChecker) -> None:
    """Report the bad loss that the program has looked at just before it exits with a status of its own."""
    diagnoser, anomaly = checker.diagnoser, checker.evaluation.reading
    if anomaly is not None and not diagnoser.is_quiet and (diagnosis := diagnoser.diagnose(anomaly)).explained:
        diagnosis.finding.notes.insert(0, "the program saw the value, and exited")
        diagnoser.handle(diagnosis, fatal=True)


def _behind(checker: ThreadChecker, error: BaseException) -> Diagnosis | None:
    """Return the diagnosis of the bad value that this exception depends on, if there is one."""
    if not isinstance(error, Exception):
        return None
    diagnoser, entries, name = checker.diagnoser, checker.tape.entries()[-_RECENT_CALLS:], type(error).__name__
    message = Message("torch.raised", error=name)
    seen = Finding.of(message, "nan", "observed", phase="forward", step=checker.context.steps)

    def first_explained(anomalies: Iterable[Anomaly | None]) -> Diagnosis | None:
        return next((found for found in map(diagnoser.diagnose, filter(None, anomalies)) if found.explained), None)

    def anomaly_of(sign: Sign, entry: Entry) -> Anomaly:
        return Anomaly(seen, name, checker.plans(sign, [entry], error=name))

    if failed := [entry for entry in entries if entry.error == id(error)]:
        return first_explained([anomaly_of(Sign.EXCEPTION, failed[-1])])
    if not conditions.is_deliberate(error):
        return None
    recent = [entry for entry in entries if not entry.constant and entry.step == seen.step]
    recent = [entry for entry in reversed(recent) if entry.kind is Kind.function and not entry.error]
    diagnosis = first_explained(anomaly_of(Sign.LAST_READ, entry) for entry in _deciding_calls(error, recent))
    # Code that is given plain numbers or arrays cannot be replayed, so only its message ties it to a bad value.
    if diagnosis is None and not _NAMES_NAN.search(str(error)):
        return None
    if diagnosis and diagnosis.finding.code != "FF0502" and diagnosis.finding.phase not in ("clip", "optimizer"):
        return diagnosis
    if (clip := checker.clips.diagnosis(raised=True)) is not None and (diagnosis or "norm" in str(error)):
        return clip
    if (gradient := first_explained([checker.gradients.anomaly(parameters_on(checker.tape))])) or diagnosis:
        return gradient or diagnosis
    reads = [entry for entry in recent if entry.traits & Trait.READS_OUT or entry is recent[0]][:_MOST_READS]
    return first_explained([checker.evaluation.reading, *(anomaly_of(Sign.LAST_READ, entry) for entry in reads)])


def _deciding_calls(error: BaseException, latest_first: list[Entry]) -> list[Entry]:
    """Return the last call of each line that the test which raised depends on."""
    lines = conditions.deciding_lines(error)
    found: dict[object, Entry] = {}
    for entry in latest_first:
        places = ((code, frame_at(code, at).line) for code, at, _ in entry.stack.frames() if code in lines)
        if (place := next(places, None)) is not None and place[1] in lines[place[0]]:
            found.setdefault(place, entry)
    return list(found.values())[:_MOST_READS]
