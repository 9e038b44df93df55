"""Puts the tries of a failed record into words. Records with the same cause are listed together."""

from __future__ import annotations

import json
import re
import signal
from collections import Counter

from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._native import SweepEnding
from firstfault._tools.sweep.request import Request
from firstfault._tools.sweep.workers import Mishap


def entry(tries: int, mishaps: list[Mishap], request: Request) -> Entry:
    accounts = [_account(mishap, request) for mishap in mishaps]
    [(commonest, _)] = Counter(account[:2] for account in accounts).most_common(1)
    kind, cause, detail = next(account for account in accounts if account[:2] == commonest)
    doubted = len(mishaps) == 1 < tries
    frequency = "once" if len(mishaps) == 1 else "always" if len(mishaps) == tries else "sometimes"
    note = f"{frequency} ({len(mishaps)} of {tries})" + (f": {detail}" if detail else "")
    return Entry(kind, cause, note, left_out=not doubted)


def _account(mishap: Mishap, request: Request) -> tuple[str, str, str]:
    """The kind, the cause and the detail."""
    ending, code, text = mishap
    try:
        facts = json.loads(text)
    except ValueError:  # from the engine, when the worker could not even report an exception
        return "raise", "an exception", text.decode(errors="replace")[-300:]
    if ending is SweepEnding.complained:
        return facts[0], facts[1], facts[2]
    native, line, reason = (facts.get(name, "") for name in ("native", "line", "reason"))
    at = f" at {line}" if line else ""
    if ending is SweepEnding.timed_out:
        return "hang", f"no answer in {request.timeout:g} s{at}", native and f"in {native}"
    if ending is SweepEnding.out_of_memory:
        return "crash", f"over the memory limit{at}", native and f"in {native}"
    if ending is SweepEnding.exited:
        return "crash", f"the process exited with {'an unknown status' if code < 0 else f'status {code}'}", ""
    if code == signal.SIGKILL:
        return "crash", "SIGKILL", "perhaps for lack of memory; --memory-limit finds the line"
    name = next((each.name for each in signal.Signals if each == code), f"signal {code}")
    where = f" in {native}" + (f", called at {line}" if line else "") if native else at
    return "crash", name + where, re.sub(r"\s+", " ", reason)
