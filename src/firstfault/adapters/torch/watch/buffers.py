"""A model's buffers: checked after each of its calls, and copied before a step so that the step can be undone."""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault import _native
from firstfault._native import Entry, Explanation, Stats
from firstfault.adapters.torch import tensors
from firstfault.adapters.torch.diagnose.account import finding_of
from firstfault.adapters.torch.diagnose.plan import Sign, place_of
from firstfault.adapters.torch.names import Names
from firstfault.adapters.torch.watch.judge import Case, Verdict

if TYPE_CHECKING:
    from firstfault.adapters.torch.watch.sentinel import Sentinel

# Batch normalization writes its statistics without touching their version, so small buffers are always read.
# A larger one is read only when its version changes, and is copied only under `skip`.
_SMALL = 1 << 14


@dataclass(eq=False)
class _Slot:
    owner: weakref.ref[torch.nn.Module]
    key: str
    name: str
    is_variance: bool
    before: str = "unknown"
    settled: bool = False  # what is wrong with it has been told, or is as the program made it
    checked: tuple[int, int] | None = None
    copied: tuple[int, int] | None = None
    copy: Tensor | None = None

    def get(self) -> Tensor | None:
        return None if (owner := self.owner()) is None else owner._buffers.get(self.key)


class BufferWatch:
    def __init__(self, sentinel: Sentinel, model: torch.nn.Module) -> None:
        self._sentinel = weakref.ref(sentinel)
        self._undoes = sentinel.session.policy == "skip"
        self._kept = False
        negative = Stats(count=1, min=-1.0, max=-1.0)
        self._slots = [
            _Slot(weakref.ref(module), key, name, _native.judge_state(name, negative) is not None)
            for prefix, module in model.named_modules()
            for key in (module._buffers if isinstance(module._buffers, dict) else ())
            for name in [f"{prefix}.{key}".lstrip(".")]
        ]
        self.has_buffers = bool(self._slots)
        for slot in self._slots:
            stats = Stats() if (buffer := slot.get()) is None else tensors.stats_of(buffer)
            slot.before = (
                "unknown" if not stats.count else "infinite" if stats.inf and not slot.is_variance else "finite"
            )
            if stats.nan == stats.count > 0 and not slot.is_variance:  # a placeholder for a value to come
                slot.settled = True

    def keep(self) -> None:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for slot in self._slots:
                buffer = slot.get()
                if type(buffer) is not Tensor or buffer.is_meta:
                    slot.copy = None
                elif buffer.numel() <= _SMALL:
                    slot.copy = buffer.clone()
                elif self._undoes and slot.copied != (stamp := _stamp(buffer)):
                    slot.copy, slot.copied = buffer.clone(), stamp
        self._kept = True

    def release(self) -> None:
        self._kept = False

    def earlier(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer, with what it held before this step."""
        pairs = ((slot.get(), slot.copy) for slot in self._slots if self._kept)
        return [(now, then) for now, then in pairs if now is not None and then is not None and now.shape == then.shape]

    def restore(self) -> None:
        for buffer, values in self.earlier():
            buffer.data.copy_(values)

    def check(self, entry: Entry, outputs: list[Tensor]) -> None:
        on_devices = []
        for slot in self._slots:
            if (buffer := slot.get()) is None:
                continue
            if not _native.is_viewable(buffer):
                on_devices += [(slot, buffer)] if _is_due(slot, buffer) else []
            elif _is_due(slot, buffer):
                stats = _native.scan(buffer)
                if stats.bad or (slot.is_variance and stats.min < 0):
                    self._judge(slot, buffer, stats, entry, outputs)
                else:
                    slot.before, slot.settled = "finite", False
        if on_devices:
            for (slot, buffer), norm in zip(
                on_devices, tensors.norms_of([each for _, each in on_devices]), strict=True
            ):
                if norm != norm:
                    self._judge(slot, buffer, tensors.stats_of(buffer), entry, outputs)

    def _judge(self, slot: _Slot, buffer: Tensor, stats: Stats, entry: Entry, outputs: list[Tensor]) -> None:
        sentinel = self._sentinel()
        explanation = None if slot.settled else _native.judge_state(slot.name, stats, slot.before)
        if sentinel is None or explanation is None or sentinel.judge.resting:
            return
        copy = next((then for now, then in self.earlier() if now is buffer), None)
        was_valid = copy is not None and _native.judge_state(slot.name, tensors.stats_of(copy), slot.before) is None
        verdict = _diagnose(sentinel, buffer, slot.name, explanation, entry, outputs, was_valid)
        if verdict is None:
            slot.before = "infinite"
        elif sentinel.judge.convict(verdict, droppable=was_valid):
            self.restore()
            sentinel.gradients.doomed.add(entry.id)
            sentinel.tape.alert = True
        else:
            slot.settled = True


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return (id(buffer), -1 if buffer.is_inference() else buffer._version)


def _is_due(slot: _Slot, buffer: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(buffer) or not buffer.is_floating_point():
        return False
    if buffer.numel() <= _SMALL or slot.is_variance:
        return True
    before, slot.checked = slot.checked, _stamp(buffer)
    return before != slot.checked


def _diagnose(
    sentinel: Sentinel,
    buffer: Tensor,
    name: str,
    explanation: Explanation,
    entry: Entry,
    outputs: list[Tensor],
    was_valid: bool,
) -> Verdict | None:
    name = Names().tensor(buffer) or name
    stats = tensors.stats_of(buffer)
    writers = [each for each in sentinel.tape.entries() if any(a.written and a.value is buffer for a in each.arguments)]
    culprit = entry if was_valid or not writers else writers[-1]
    seen = finding_of(
        explanation, "silent", "observed", place_of(culprit), phase="state", step=culprit.step, tensor=name
    )
    seen.operands = [tensors.describe(name, buffer)]
    if not stats.bad:
        return Verdict(seen)
    plans = sentinel.plans(Sign.BUFFER if culprit is entry else Sign.OUTPUT, [culprit])
    for plan in plans:
        plan.suspects = [buffer]
    verdict = sentinel.judge.diagnose(Case(seen, name, plans, [buffer]))
    found = verdict.finding
    if not stats.nan and (not verdict.explained or found.phase == "state") and _is_written_as_mask(stats):
        return None
    if not verdict.explained or found.phase == "state":
        return Verdict(seen)
    if tensors.any_bad(outputs, allow_negative_infinity=True):
        found.notes.append(f"it has also reached {name}, which would outlast a discarded step")
        return verdict
    finding = dataclasses.replace(found, code=seen.code, kind="silent", tensor=name, fix=seen.fix, phase="state")
    finding.cause, finding.notes = seen.cause, [f"how it came about: {found.cause}", *found.notes]
    return dataclasses.replace(verdict, finding=finding)


def _is_written_as_mask(stats: Stats) -> bool:
    """No operation was seen to compute these infinities, and they look like a mask or a starting value."""
    return stats.negative_inf == stats.inf or stats.inf == stats.count
