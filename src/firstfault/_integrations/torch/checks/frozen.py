"""Finds the state of a hand-written update that has overflowed, such as its own second moment.

The update divides by that state, so it is zero from then on, while the loss and the weights stay finite.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from firstfault import _native
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks.diagnoser import Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.diagnose.plan import place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

# With these a program puts an infinity into a divisor on purpose, to leave some weights as they are.
_SELECTS = ("where", "masked_fill", "index_put", "index_fill", "fill")


@dataclass
class _Overflow:
    """Infinite state that a division has read."""

    entry: Entry  # the call that left the state infinite
    stats: _native.Stats
    dtype: str
    epoch: int
    line: tuple[object, int]  # of the division


class HandwrittenState:
    """Remembers that state from the division until the write to a parameter."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape = checker, checker.tape
        self._overflow: _Overflow | None = None
        self._accepted: set[tuple[object, int]] = set()  # lines that were reported, or whose infinities are deliberate

    def infinite_divisor(self, division: Entry, position: int) -> None:
        """Look for infinite state behind a divisor that was computed from gradients."""
        epoch = self._checker.context.epoch
        line = _native.Stack.capture(self._checker.tapes.loop_variables).frames()[0][:2]
        if (
            self._checker.diagnoser.is_quiet
            or line in self._accepted
            or (self._overflow and self._overflow.epoch == epoch)
        ):
            return
        calls, carries_state = self._calls_behind(division.arguments[position].producer)
        if any(traits.op_name(entry.callable) in _SELECTS for entry in calls):
            self._accepted.add(line)
            return
        for entry in calls if carries_state else ():
            for _, state in self._tape.live_outputs(entry.id):
                if (stats := tensors.stats_if_bad(state)) is not None:
                    self._overflow = _Overflow(entry, stats, tensors.dtype_name(state), epoch, line)
                    return

    def diagnosis(self, write: Entry, target: Tensor) -> Diagnosis | None:
        """Return the fault, if this write to a parameter was computed from such a division."""
        overflow = self._overflow
        if overflow is None or not write.stalled or overflow.epoch != self._checker.context.epoch:
            return None
        self._overflow = None
        self._accepted.add(overflow.line)
        same = [p for p in parameters_on(self._tape) if tensors.address(p) == tensors.address(target)]
        gradient = tensors.stats_of(same[0].grad) if same and same[0].grad is not None else _native.Stats()
        largest = max(abs(gradient.min), abs(gradient.max)) if gradient.count else 0.0
        if gradient.bad:  # that is the fault, and the state only shows it
            return None
        names, place = Names(), place_of(overflow.entry)
        explanation = _native.explain_frozen(names.parameter(target), "state", largest, overflow.dtype)
        finding = finding_of(explanation, "silent", "observed", place, phase="optimizer", step=write.step)
        finding.op, finding.tensor = traits.op_name(overflow.entry.callable), names.tensor(target)
        finding.label = f"in this state, {tensors.label(overflow.stats)}"
        return Diagnosis(finding)

    def _calls_behind(self, root: int) -> tuple[list[Entry], bool]:
        """Return this step's arithmetic that leads to a call, in order, and whether it reads more than gradients."""
        entries = self._tape.entries()
        passes = [call.id for call in entries if call.kind is Kind.backward or call.traits & Trait.DIFFERENTIATES]
        recent = {call.id: call for call in entries if call.id >= max(passes, default=0) and call.from_gradient}
        found: dict[int, Entry] = {}
        waiting, carries_state = [root], False
        while waiting:
            entry = recent.get(waiting.pop())
            if entry is None or entry.id in found or entry.traits & (Trait.GETS_GRADIENT | Trait.DIFFERENTIATES):
                continue
            found[entry.id] = entry
            waiting += (producers := [argument.producer for argument in entry.arguments])
            carries_state = carries_state or any(producer not in recent for producer in producers)
        return [found[key] for key in sorted(found)], carries_state
