"""Checks a model's buffers after each of its calls, and copies them before a step so that it can be undone."""

from __future__ import annotations

import dataclasses
import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.checks.buffer_copies import BufferCopies
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Stats, Worst
from firstfault._numeric.device import cuda, measure

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_SMALL = _native.Buffers.SMALL


@dataclass
class Slot:
    """What is known of one buffer."""

    position: int
    name: str
    before: str  # what it held when it was last seen valid: "unknown", "finite" or "infinite"
    is_variance: bool
    is_accepted: bool  # what is wrong with it has been reported, or is as the program made it
    began_as_nan: bool  # which stands for "not set yet"
    stamp: tuple[int, int] | None = None  # of a large buffer on a device, when it was last read

    @property
    def tolerated(self) -> Worst:
        """Return the worst value that the buffer may hold with nothing to report."""
        if self.is_accepted or self.is_variance:
            return Worst.nan if self.is_accepted else Worst.finite
        if self.before == "infinite":
            return Worst.inf
        is_mask = _native.check_state(self.name, Stats(count=2, inf=1, negative_inf=1), "finite") is None
        return Worst.negative_inf if is_mask else Worst.finite


class BufferChecks:
    """Watches one model's buffers. The tape calls `keep` and `check` for those that it cannot deal with itself."""

    def __init__(self, checker: ThreadChecker, model: torch.nn.Module) -> None:
        self._checker, self._model = weakref.ref(checker), weakref.ref(model)
        self._copies_all = checker.session.policy == "skip"
        self.buffers = _native.Buffers(self._copies_all)
        self._slots: list[Slot] = []
        self._copies = BufferCopies({}, False)  # those that the engine could not make
        self.past: BufferCopies | None = None  # those of an earlier step, while its check is read late
        self._context = checker.context
        for prefix, module in model.named_modules():
            for key in module._buffers if isinstance(module._buffers, dict) else ():
                self._add(module, key, f"{prefix}.{key}".lstrip("."))
        self.has_buffers = bool(self._slots)

    def keep(self, positions: list[int]) -> None:
        """Copy these buffers before a step."""
        with measure.unobserved():
            found = {at: buffer for at in positions if type(buffer := self.buffers.get(at)) is Tensor}
            self._copies = BufferCopies({} if cuda.is_capturing() else found, self._copies_all)

    def kept(self) -> BufferCopies | None:
        """Return the copies, if they are of this step."""
        return self._copies if self.buffers.kept_in == self._context.epoch else None

    def earlier(self) -> list[tuple[Tensor, Tensor]]:
        """Return each buffer with what it held before this step."""
        pairs = []
        copies = self.kept() if self.past is None else self.past
        values = {} if copies is None else copies.values()
        for position in () if copies is None else range(len(self._slots)):
            now, then = self.buffers.get(position), values.get(position)
            if now is not None and (copy := self.buffers.copy(position)) and len(copy) == now.nbytes:
                then = torch.frombuffer(copy, dtype=now.dtype).view(now.shape)
            if now is not None and then is not None and now.shape == then.shape:
                pairs.append((now, then))
        return pairs

    def was_placeholder(self, buffer: Tensor) -> bool:
        """Return whether the buffer was all NaN to begin with."""
        return any(slot.began_as_nan and self.buffers.get(at) is buffer for at, slot in enumerate(self._slots))

    def restore(self) -> None:
        """Put back what the buffers held before this step."""
        for buffer, values in self.earlier():
            buffer.data.copy_(values)

    def check(self, positions: list[int], entry: Entry, outputs: list[Tensor]) -> None:
        """Check these buffers after a call of the model, now or once their device has caught up."""
        if (checker := self._checker()) is None or checker.diagnoser.is_quiet or cuda.is_capturing():
            return
        with compat.DisableTorchFunction():
            doubtful = [(self._slots[position], self.buffers.get(position)) for position in positions]
            doubtful = [(slot, buffer) for slot, buffer in doubtful if _is_due(slot, buffer)]
            on_device = bool(doubtful) and tensors.runs_behind(doubtful[0][1])
            if not doubtful or (on_device and checker.device.defers_buffers(self, doubtful, entry)):
                return
        if on_device:
            checker.flush()
        self.examine(doubtful, entry, outputs)

    def now(self, slots: list[Slot]) -> list[tuple[Slot, Tensor]]:
        """Return the buffers that these slots hold at present."""
        wanted = set(map(id, slots))
        found = ((slot, self.buffers.get(at)) for at, slot in enumerate(self._slots) if id(slot) in wanted)
        return [(slot, buffer) for slot, buffer in found if buffer is not None]

    def examine(self, doubtful: list[tuple[Slot, Tensor]], entry: Entry, outputs: list[Tensor]) -> None:
        """Read these buffers, and report any that is invalid."""
        with compat.DisableTorchFunction():
            norms = tensors.survey(buffer for _, buffer in doubtful).norms
            for (slot, buffer), norm in zip(doubtful, norms, strict=True):
                stats = tensors.stats_of(buffer) if math.isnan(norm) or buffer.is_cpu or slot.is_variance else Stats()
                if not stats.bad and not stats.min < 0:
                    slot.before, slot.is_accepted = "finite", False
                else:
                    self._report(slot, buffer, stats, entry, outputs)
                self.buffers.tolerate(slot.position, slot.tolerated)

    def check_rest(self, checker: ThreadChecker, *, ending: bool) -> None:
        """Read what is left of the buffers that are read a part at a time, if they are this thread's."""
        for position in self.buffers.check_rest(ending) if checker is self._checker() else ():
            slot, buffer = self._slots[position], self.buffers.get(position)
            explanation = _native.check_state(slot.name, stats := tensors.stats_of(buffer), slot.before)
            is_accepted = slot.is_accepted or (not stats.nan and _is_written_as_mask(stats))
            if explanation is not None and not is_accepted and not checker.diagnoser.is_quiet:
                origin = checker.context.origin_of_bad(buffer)
                seen = _seen(buffer, slot.name, explanation, place_of(origin[0]) if origin else Place(), None)
                checker.diagnoser.handle(Diagnosis(seen, stored=[buffer]), ending=ending)

    def _add(self, module: torch.nn.Module, key: str, name: str) -> None:
        is_variance = _native.check_state(name, Stats(count=1, min=-1.0, max=-1.0)) is not None
        self.buffers.add(module, key, is_variance)
        if is_variance:
            self._context.watch_signs()
        with compat.DisableTorchFunction():
            stats = tensors.stats_of(module._buffers[key])
        before = "unknown" if not stats.count else "infinite" if stats.inf and not is_variance else "finite"
        is_placeholder = stats.nan == stats.count > 0 and not is_variance
        slot = Slot(
            len(self._slots), name, before, is_variance, is_accepted=is_placeholder, began_as_nan=is_placeholder
        )
        self._slots.append(slot)

    def _report(self, slot: Slot, buffer: Tensor, stats: Stats, entry: Entry, outputs: list[Tensor]) -> None:
        checker = self._checker()
        is_unset = slot.began_as_nan and stats.nan == stats.count and not tensors.any_bad(outputs)
        explanation = None if slot.is_accepted or is_unset else _native.check_state(slot.name, stats, slot.before)
        if checker is None or explanation is None or checker.diagnoser.is_quiet:
            return
        copy = next((then for now, then in self.earlier() if now is buffer), None)
        was_valid = copy is not None and _native.check_state(slot.name, tensors.stats_of(copy), slot.before) is None
        session, peers = checker.session, checker.diagnoser.peers
        is_late = not was_valid and self.buffers.is_late(slot.position)
        parameters = None if (model := self._model()) is None else list[Tensor](model.parameters())

        def diagnose(known: Diagnosis | None = None) -> Diagnosis | None:
            diagnosis = known or _diagnose(checker, buffer, slot.name, explanation, entry, outputs, was_valid, is_late)
            slot.before = "infinite" if diagnosis is None else slot.before
            is_skipped = diagnosis and session.policy == "skip" and not session.rule_for(diagnosis.finding)
            slot.is_accepted = diagnosis is not None and not is_skipped
            self.buffers.tolerate(slot.position, slot.tolerated)
            return diagnosis

        # The other ranks cannot be asked before the update.
        if peers is not None and was_valid and entry.grad_enabled and peers.votes_after(entry.callable):
            slot.is_accepted = True
            peers.deferred.append(diagnose)
        elif (diagnosis := diagnose()) is None:
            return
        elif checker.diagnoser.handle(diagnosis, droppable=was_valid, parameters=parameters):
            self.restore()
            checker.gradients.dropped_calls.add(entry.id)
            checker.tape.alert = True
        else:
            slot.is_accepted = True


def _is_due(slot: Slot, buffer: Tensor) -> bool:
    is_lazy = type(buffer) is not Tensor and torch.nn.parameter.is_lazy(buffer)
    if is_lazy or not (buffer.is_floating_point() or buffer.is_complex()):
        return False
    if buffer.numel() <= _SMALL or _native.is_on_host(buffer):
        return True
    before, slot.stamp = slot.stamp, (id(buffer), -1 if buffer.is_inference() else buffer._version)
    return before != slot.stamp


def _seen(buffer: Tensor, name: str, explanation: Message, place: Place, step: int | None) -> Finding:
    """Return the finding of an invalid buffer. `step` is the one that wrote the value, if that is known."""
    name = Names().tensor(buffer) or name
    seen = finding_of(explanation, "silent", "observed", place, phase="state", step=step)
    seen.tensor, seen.operands = name, [tensors.describe(name, buffer)]
    if step is None:
        seen.notes.append("the step is not known, as the value was written by native code or outside a model call")
    return seen


def _diagnose(
    checker: ThreadChecker,
    buffer: Tensor,
    name: str,
    explanation: Message,
    entry: Entry,
    outputs: list[Tensor],
    was_valid: bool,
    is_late: bool,
) -> Diagnosis | None:
    stats = tensors.stats_of(buffer)
    writers = [call for call in checker.tape.entries() if any(a.written and a.value is buffer for a in call.arguments)]
    culprit = entry if was_valid or not writers else writers[-1]
    seen = _seen(buffer, name, explanation, place_of(culprit), None if is_late else culprit.step)
    name = seen.tensor or name
    if not stats.bad:
        return Diagnosis(seen, stored=[buffer])
    plans = checker.plans(Sign.BUFFER if culprit is entry else Sign.OUTPUT, [culprit], suspects=[buffer])
    diagnosis = checker.diagnoser.diagnose(Anomaly(seen, name, plans, [buffer]))
    found = diagnosis.finding
    if not stats.nan and (not diagnosis.explained or found.phase == "state") and _is_written_as_mask(stats):
        return None
    if found.code == "FF0101" and not stats.nan and not tensors.any_bad(outputs, allow_negative_infinity=True):
        return None  # the logarithm of a probability of 0, as in a table of priors
    if not diagnosis.explained or found.phase == "state":
        return Diagnosis(seen, stored=[buffer])
    if tensors.any_bad(outputs, allow_negative_infinity=True):
        found.notes.append(f"it has also reached {name}, which would outlast a discarded step")
        return diagnosis
    finding = dataclasses.replace(found, kind="silent", tensor=name, phase="state").reword(explanation)
    finding.notes = [f"how it came about: {found.cause}", *found.notes]
    return dataclasses.replace(diagnosis, finding=finding)


def _is_written_as_mask(stats: Stats) -> bool:
    """Return whether infinities that no operation was seen to compute look like a mask or a starting value."""
    return stats.negative_inf == stats.inf or stats.inf == stats.count
