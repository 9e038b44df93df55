"""Turns the tries of a failed sample into its entry in the quarantine file. Samples with one cause form a group."""

from __future__ import annotations

import json
import re
import signal
from collections import Counter

from firstfault._base.catalogue import Message
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._diagnosis.quarantine.workers import FailedTry
from firstfault._native import SweepEnding

# An entry's note, as the quarantine file stores it. It is all that a resumed or merged sweep knows of the tries.
NOTE = re.compile(r"(always|sometimes|once) \((\d{1,9}) of (\d{1,9})\)(?:: (.*))?")
EARLIER = "listed before, and passed these checks"


def entry(tries: int, failed: list[FailedTry], timeout: float) -> Entry:
    """Return the entry for a sample, with the commonest cause of its failed tries."""
    described = [(kind, str(cause), detail) for kind, cause, detail in (_describe(*one, timeout) for one in failed)]
    [(commonest, _)] = Counter(one[:2] for one in described).most_common(1)
    kind, cause, detail = next(one for one in described if one[:2] == commonest)
    frequency = "once" if len(failed) == 1 else "always" if len(failed) == tries else "sometimes"
    note = f"{frequency} ({len(failed)} of {tries})" + (f": {detail}" if detail else "")
    return Entry(kind, cause, note, left_out=not len(failed) == 1 < tries, digest=_digest(failed[0]))


def single(failed: FailedTry, timeout: float) -> Entry:
    """Return the entry for a stream's record, which cannot be tried again."""
    kind, cause, detail = _describe(*failed, timeout)
    return Entry(kind, str(cause), detail, digest=_digest(failed))


def _digest(failed: FailedTry) -> str:
    ending, _, text = failed
    return str(json.loads(text)[3]) if ending is SweepEnding.complained and text.startswith(b'["') else ""


def _describe(ending: SweepEnding, code: int, text: bytes, timeout: float) -> tuple[str, Message | str, str]:
    """Return the kind, the cause and the detail of one try."""
    try:
        facts = json.loads(text)
    except ValueError:  # from the engine, when the worker could not even report an exception
        return "raise", Message("sweep.unreported"), text.decode(errors="replace")[-300:]
    if ending is SweepEnding.complained:
        return facts[0], facts[1], facts[2]
    native, line, reason = (facts.get(name, "") for name in ("native", "line", "reason"))
    if ending is SweepEnding.timed_out:
        return "hang", Message("sweep.timed_out", seconds=timeout, line=line), native and f"in {native}"
    if ending is SweepEnding.out_of_memory:
        return "crash", Message("sweep.out_of_memory", line=line), native and f"in {native}"
    if ending is SweepEnding.exited:
        return "crash", Message("sweep.exited", status=None if code < 0 else code), ""
    if code == signal.SIGKILL:
        return "crash", "SIGKILL", "perhaps for lack of memory; --memory-limit finds the line"
    name = next((known.name for known in signal.Signals if known == code), f"signal {code}")
    return "crash", Message("sweep.signal", signal=name, native=native, line=line), re.sub(r"\s+", " ", reason)
