"""Finds out whether a NaN that reached the model was made by native code, and where."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import Confidence, Finding
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.refetch import OriginGuess
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._integrations.torch.diagnose.sandbox import Sandbox
from firstfault._integrations.torch.hooks.loaders import Batch, StreamBatch
from firstfault._integrations.torch.trap import live
from firstfault._numeric.arrays import scan

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser

# The faults in which a NaN came from somewhere that replay cannot see into.
_OPEN_QUESTIONS = ("FF0001", "FF0002", "FF0305", "FF0501", "FF0502", "FF0504")
_PREFETCHED_STEPS = 64

Site = tuple[str, list[tuple[str, int]]]  # the operation, and the stack


def refine(diagnoser: Diagnoser, finding: Finding, plan: Plan | None) -> Finding:
    """Blame a native site if the fault goes when its NaNs are replaced, or else if its timing fits."""
    if finding.kind != "nan" or finding.code not in _OPEN_QUESTIONS:
        return finding
    if not (firsts := live.first_nans(diagnoser.session.folder)):
        return finding
    tested = diagnoser.isolated(lambda: _experiment(finding, plan)).result if plan is not None else None
    if tested:
        return _blame(finding, tested[0], "reproduced", "with 1 in place of the NaNs of this line, there is no fault")
    if tested is not None:
        return finding
    earliest: dict[str, live.FirstNaN] = {}
    for first in firsts:
        earliest.setdefault(_NativeStack(first.stack).place, first)
    if len(suspects := [first for first in earliest.values() if _coincides(first, finding)]) == 1:
        why = "this line made its first NaN of the run just then, but a replay could not test it"
        return _blame(finding, (suspects[0].operation, suspects[0].stack), "inferred", why)
    note = f"native code has made NaNs, which may have nothing to do with this one: {'; '.join(list(earliest)[:3])}"
    return dataclasses.replace(finding, notes=[*finding.notes, note])


def _coincides(first: live.FirstNaN, finding: Finding) -> bool:
    if first.indices and finding.sample is not None:
        return finding.sample in first.indices
    # At step 0 there has been no healthy step to show that the site is usually quiet.
    ahead = 0 if first.pid == os.getpid() else _PREFETCHED_STEPS if finding.phase == "input" else -1
    return first.step > 0 and finding.step is not None and 0 <= finding.step - first.step <= ahead


def _experiment(finding: Finding, plan: Plan) -> Iterator[list[Site]]:
    """Yield the site to blame, or an empty list if native code is cleared. Yield nothing if it cannot tell."""
    _native.trap_this_thread()
    reloads = finding.phase == "input" and any(map(_is_indexed, plan.batches))

    def faulty(sanitized: list[int]) -> bool:
        _native.begin_trap_experiment(sanitized)
        try:
            if reloads:
                return _reloaded_holds_nan(plan)
            result = Replay(plan, places=False).run()
            if result.error is not None:
                raise result.error
            return result.present
        finally:
            _native.end_trap_experiment()

    before = _native.trap_counts()
    if not faulty([]):
        return
    fired = [number for number, count in enumerate(_native.trap_counts()) if [count] != before[number : number + 1]]
    if not fired:
        return  # the NaN is older than all that can be done again
    if faulty(fired):
        yield from [[]] * (reloads or finding.phase != "input")
    elif faulty([]):  # the control: chance did not cure it
        yield [live.site(number) for number in _needed(fired, faulty)]


def _needed(fired: list[int], faulty: Callable[[list[int]], bool]) -> list[int]:
    """Return the first site that brings the fault back when its NaNs alone are not replaced."""
    sanitized = list(fired)
    for number in fired:
        sanitized.remove(number)
        if faulty(sanitized):
            return [number]
    return []


def _is_indexed(batch: Batch) -> bool:
    return bool(batch.indices()) and not isinstance(batch, StreamBatch)


def _reloaded_holds_nan(plan: Plan) -> bool:
    with Sandbox() as sandbox:
        sandbox.keep_random_state()
        fetched = [batch.fetch(batch.indices()) for batch in plan.batches if _is_indexed(batch)]
    return any(scan(tensor).nan for tensor in _native.tensors_in(fetched))


class _NativeStack:
    """The frames of a stack, and the innermost that is not the runtime's."""

    def __init__(self, stack: list[tuple[str, int]]) -> None:
        self.frames: list[dict[str, Any]] = []
        own: dict[str, Any] | None = None
        addresses = [(os.fsencode(module), offset) for module, offset in stack]
        for function, file, module, line, runtime in _native.trap_frames(addresses):
            names = {"function": function, "file": file, "module": module}
            frame = {**{key: os.fsdecode(name) or None for key, name in names.items()}, "line": line or None}
            if own is not None and frame["module"] != own["module"]:
                break
            self.frames.append(frame)
            own = own or (None if runtime else frame)
        own = own or self.frames[0]
        self.function, self.has_line = own["function"], bool(own["line"])
        where = f"at {own['file']}:{own['line']}" if self.has_line else f"in {own['module']}"
        self.place = f"{self.function or 'a function'} {where}"


def _blame(finding: Finding, site: Site, confidence: Confidence, why: str) -> Finding:
    own = _NativeStack(site[1])
    # What was said about the NaN's origin while it was unknown no longer holds.
    notes = [note for note in finding.notes if not isinstance(note, OriginGuess)]
    notes += [why] if own.has_line else [why, "compile the extension with -g to get its file and line"]
    finding = dataclasses.replace(finding, confidence=confidence, notes=notes)
    finding.native_function, finding.native_stack = own.function, own.frames
    return finding.reword(Message("trap.native_nan", place=own.place, how=Message(f"trap.{site[0] or 'math'}")))
