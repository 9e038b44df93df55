"""Checks a model's outputs outside training one call late, from summaries that are made as each is computed.

No output is kept: the program may free it, edit it in place, or have a CUDA graph write over it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.device.backlog import rewound
from firstfault._native import Entry, Kind, TapeSnapshot, Trait
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_FEW_VALUES, _MOST_UNREAD = 1024, 8
# The calls that are followed may hold their other arguments.
_MOST_BYTES, _MOST_CALLS = 64 << 20, 256

_Call = tuple[Entry, list[Tensor], list[Tensor]]  # with the summaries of its inputs and of its outputs


@dataclass
class _Output:
    """One call of a model, and the calls after it that use its outputs or those of an earlier one."""

    call: _Call
    is_whole: bool  # the summaries of its outputs are copies
    reading: Reading
    moment: TapeSnapshot
    datasets: list[object]  # the tape holds them weakly
    uses: list[_Call] = field(default_factory=list)
    held_bytes: int = 0

    def is_bad(self) -> bool:
        """Return whether the outputs hold a bad value. In those of a module, -inf is a mask."""
        extremes = self.reading.wait()["extremes"]
        low, high = extremes[0::2], extremes[1::2]
        is_mask = self.call[0].kind is Kind.module
        return not all(value < math.inf for value in high) or (not is_mask and -math.inf in low)


class Outputs:
    """Holds the outputs that have not been read, oldest first."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker = checker
        self._unread: list[_Output] = []
        self._summaries: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # of the outputs and of what they led to

    def add(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Measure the outputs of a model's call."""
        last = self._unread[-1].uses[-1] if self._unread and self._unread[-1].uses else None
        is_followed = last is not None and last[0].id == entry.id  # its inputs come from an earlier output
        summaries = last[2] if last and is_followed else [self._summarize(output, copy=True) for output in outputs]
        extremes = [measure.extremes(summary).double() for summary in summaries if summary.numel()]
        reading = Reading(extremes=torch.cat([pair.to(extremes[0].device) for pair in extremes]) if extremes else None)
        given = [_summary(tensor) if (known := self._known(tensor)) is None else known for tensor in inputs]
        is_whole = all(output.numel() <= _FEW_VALUES for output in outputs)
        moment, datasets = self._checker.tape.snapshot(), self._checker.tapes.datasets_in_use()
        self._unread.append(_Output((entry, given, summaries), is_whole, reading, moment, datasets))
        self._checker.tape.holding = True

    def uses_one(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Return whether a call uses an output. One that goes into a training loss has that loss's check."""
        is_used = any(self._known(tensor) is not None for tensor in inputs)
        return is_used and not any(output.requires_grad for output in outputs)

    def follow(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Remember a call that uses an output."""
        known = [self._known(tensor) for tensor in inputs]
        is_fresh = entry.kind is Kind.function and not entry.traits & (Trait.WRITES | Trait.ALIASES)
        summaries = [self._summarize(output, copy=not is_fresh) for output in outputs]
        last = self._unread[-1]
        last.uses.append((entry, [summary for summary in known if summary is not None], summaries))
        others = (tensor for tensor, summary in zip(inputs, known, strict=True) if summary is None)
        last.held_bytes += sum(tensor.numel() * tensor.element_size() for tensor in others if not tensor.is_nested)

    def are_older_ones_finite(self) -> bool:
        """Read the last output of the latest call's module and all before it, and drop those that are finite.

        The device has that latest call to work on meanwhile. It is read too if much has been done with it.
        """
        *older, latest = self._unread
        if latest.held_bytes > _MOST_BYTES or len(latest.uses) > _MOST_CALLS:
            return self._drop_finite(but=0)
        same = [at for at, output in enumerate(older) if output.call[0].callable is latest.call[0].callable]
        return self._drop_finite(but=min(_MOST_UNREAD, len(older) - same[-1] if same else _MOST_UNREAD))

    def read(self) -> None:
        """Read the outputs. If one is bad, check the calls since then as they would have been at the time."""
        evaluation = self._checker.evaluation
        try:
            self._drop_finite(but=0)
            for output in self._unread:
                if output.is_bad():
                    with rewound(self._checker, output.moment):
                        evaluation.bad_output(*output.call, whole=output.is_whole)
                for call in output.uses if self._checker.tape.following else ():
                    evaluation.follow(*call)
            for reference, summary in self._summaries.values():
                if (tensor := reference()) is not None:
                    evaluation.pass_on(summary, tensor)
        finally:
            self.forget()

    def first_with_nan(self) -> Entry | None:
        """Return the first call whose output was seen to hold NaN before the device failed."""
        arrived = ((output.call[0], output.reading.peek()) for output in self._unread)
        return next((entry for entry, values in arrived if values and any(map(math.isnan, values["extremes"]))), None)

    def forget(self) -> None:
        """Drop all that is held."""
        self._unread, self._summaries = [], {}
        self._checker.tape.holding = False

    def _drop_finite(self, but: int) -> bool:
        while len(self._unread) > but:
            if (first := self._unread[0]).is_bad():
                return False
            finite = {id(summary) for _, _, made in (first.call, *first.uses) for summary in made}
            del self._unread[0]
            finite.difference_update(id(summary) for later in self._unread for summary in later.call[2])
            self._summaries = {key: pair for key, pair in self._summaries.items() if id(pair[1]) not in finite}
        if not self._unread:
            self.forget()
        return True

    def _known(self, tensor: Tensor) -> Tensor | None:
        reference, summary = self._summaries.get(id(tensor), (None, None))
        return summary if reference is not None and reference() is tensor else None

    def _summarize(self, tensor: Tensor, *, copy: bool) -> Tensor:
        summary = _summary(tensor, copy=copy)
        self._summaries[id(tensor)] = (weakref.ref(tensor), summary)
        return summary


def _summary(tensor: Tensor, *, copy: bool = True) -> Tensor:
    """Return a tensor of few values that is NaN or infinite in the same ways as this one."""
    if not (found := tensors.measurable([(0, tensor)])) or not found[0].numel():
        return torch.empty(0, device="cpu")
    if found[0].numel() > _FEW_VALUES:
        return measure.extremes(found[0])
    return found[0].clone() if copy else found[0].detach()
