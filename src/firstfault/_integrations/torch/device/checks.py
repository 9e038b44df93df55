"""Defines the deferred checks between two updates: of clips, accumulated gradients, buffers and written parameters."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.device import stand_ins
from firstfault._integrations.torch.device.backlog import DeferredCheck
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferChecks, Slot
    from firstfault._integrations.torch.checks.checker import ThreadChecker


class _OfGradients(DeferredCheck):
    """Measures the gradients as they are when it is made."""

    def __init__(self, checker: ThreadChecker, parameters: list[Tensor]) -> None:
        super().__init__(checker, (type(self), id(parameters[0])))
        gradients, self._positions = stand_ins.gradients_of(parameters)
        self._parameters, self._measured = parameters, measure.norms(gradients)

    def _norms(self, values: Values) -> list[float | None]:
        return stand_ins.spread(values["gradients"], self._positions, len(self._parameters))


class ClipCheck(_OfGradients):
    """Checks PyTorch's own clip."""

    def end(self, total: Tensor) -> None:
        """Send the norms to the host, with the total that the clip returned."""
        self.resets, self._total = self.checker.tape.resets, total.double().reshape(1).clone()
        self.reading = Reading(gradients=self._measured, total=self._total)

    def has_overflowed(self) -> Tensor:
        """Return, on the device, whether the total is infinite although every gradient is finite."""
        return self._total[0].add(self._measured.sum().mul(0)).eq(math.inf)

    def accept(self, values: Values) -> bool:
        if not math.isfinite(sum(values["gradients"])):
            return False
        self.checker.tape.unclipped_norms = [norm or 0.0 for norm in self._norms(values)]
        return math.isfinite(values["total"][0])

    def examine(self, values: Values) -> None:
        if math.isfinite(sum(values["gradients"])):
            self.checker.clips.suspect(self._parameters, [norm or 0.0 for norm in self._norms(values)])
        else:
            with stand_ins.gradients_like(self._parameters, self._norms(values)):
                self.checker.gradients.discarded()


class ArithmeticCheck(_OfGradients):
    """Checks the numbers that the program computes from its gradients, as in a clip of its own."""

    def __init__(self, checker: ThreadChecker, parameters: list[Tensor]) -> None:
        super().__init__(checker, parameters)
        self.resets = checker.tape.resets
        self.numbers: list[tuple[Entry, Tensor]] = []

    def end(self) -> None:
        """Send the norms and the numbers to the host."""
        numbers = measure.numbers([number for _, number in self.numbers])
        self.reading = Reading(gradients=self._measured, numbers=numbers)

    def accept(self, values: Values) -> bool:
        return not any(map(math.isinf, values["numbers"])) or not math.isfinite(sum(values["gradients"]))

    def examine(self, values: Values) -> None:
        first = next(at for at, number in enumerate(values["numbers"]) if math.isinf(number))
        with stand_ins.gradients_like(self._parameters, self._norms(values)):
            self.checker.clips.overflowed(*self.numbers[first])


class AccumulationCheck(_OfGradients):
    """Checks the backward passes that the tape is about to forget."""

    def __init__(self, checker: ThreadChecker, parameters: list[Tensor]) -> None:
        super().__init__(checker, parameters)
        self._unread = checker.gradients.take_unread()
        self.reading = Reading(gradients=self._measured, losses=measure.numbers([loss[1] for loss in self._unread]))

    def accept(self, values: Values) -> bool:
        return math.isfinite(sum(values["gradients"]) + sum(values["losses"]))

    def examine(self, values: Values) -> None:
        self.checker.gradients.unread.extend(self._unread)
        with stand_ins.gradients_like(self._parameters, self._norms(values)):
            self.checker.gradients.check_accumulated(self._parameters)
        self.checker.tape.alert = True


class BufferCheck(DeferredCheck):
    """Checks a model's buffers after one of its calls. What is wrong with one is still there when this is read."""

    def __init__(
        self, checker: ThreadChecker, buffer_checks: BufferChecks, due: list[tuple[Slot, Tensor]], entry: Entry
    ) -> None:
        super().__init__(checker, id(buffer_checks))
        self._buffer_checks, self._slots, self._entry = buffer_checks, [slot for slot, _ in due], entry
        variances = [buffer for slot, buffer in due if slot.is_variance and not slot.is_accepted and buffer.numel()]
        flat = [var if var.dim() == 1 else var.flatten() for var in variances if var.device == variances[0].device]
        least = measure.numbers([torch.cat(flat).min()] if flat else [])
        self.reading = Reading(norms=measure.norms([buffer for _, buffer in due]), least=least)

    def accept(self, values: Values) -> bool:
        ordinary = not any(least < 0 for least in values["least"])
        for slot, norm in zip(self._slots, values["norms"], strict=True):
            if not math.isfinite(norm):
                ordinary = ordinary and (slot.is_accepted or (slot.before == "infinite" and norm == math.inf))
            elif not slot.is_variance:
                slot.before, slot.is_accepted = "finite", False
        return ordinary

    def examine(self, values: Values) -> None:
        # Only whether the call's outputs were finite matters.
        outputs = [stand_ins.number(math.nan if self._had_bad_output() else 0.0)]
        self._buffer_checks.examine(self._buffer_checks.now(self._slots), self._entry, outputs)

    def seen(self, values: Values) -> Finding | None:
        for slot, norm in zip(self._slots, values["norms"], strict=True):
            if math.isnan(norm) and not slot.is_accepted:
                message = Message("torch.bad_buffer", name=slot.name)
                return self.observed(message, True, phase="state", tensor=slot.name)
        return None

    def _had_bad_output(self) -> bool:
        if not (plans := self.checker.plans(Sign.OUTPUT, [self._entry])):
            return False
        plans[0].earlier = self._buffer_checks.earlier()
        return self.checker.shows_symptom(plans[0])


class WriteCheck(DeferredCheck):
    """Checks the parameters that the program has written to between updates, as in a moving average."""

    def __init__(self, checker: ThreadChecker, writes: list[tuple[Entry, list[Tensor]]]) -> None:
        super().__init__(checker, WriteCheck)
        # FSDP frees the memory of a parameter that it has gathered.
        self._writes = [(entry, targets) for entry, targets in writes if all(map(tensors.has_memory, targets))]
        places = {_place_in_memory(target): target for _, targets in self._writes for target in targets}
        self._places, self.reading = list(places), Reading(norms=measure.norms([*places.values()]) if places else None)

    def accept(self, values: Values) -> bool:
        return math.isfinite(sum(values["norms"]))

    def seen(self, values: Values) -> Finding | None:
        for place, norm in zip(self._places, values["norms"], strict=True):
            for entry, targets in self._writes_to(place)[-1:] if math.isnan(norm) else ():
                message = Message("torch.bad_weights", name=Names().parameter(targets[0]), is_nan=True)
                return finding_of(message, "nan", "observed", place_of(entry), phase="optimizer", step=entry.step)
        return None

    def examine(self, values: Values) -> None:
        by_hand = self.checker.by_hand
        for place, norm in zip(self._places, values["norms"], strict=True):
            writes = [] if math.isfinite(norm) else self._writes_to(place)
            if writes and tensors.any_bad(writes[0][1]):
                *earlier, last = [(entry, _as_inputs(entry, targets)) for entry, targets in writes]
                by_hand.after_bad_write(*next((write for write in earlier if by_hand.spoils(*write)), last))

    def _writes_to(self, place: tuple[int, int]) -> list[tuple[Entry, list[Tensor]]]:
        return [(entry, targets) for entry, targets in self._writes if place in map(_place_in_memory, targets)]


def _place_in_memory(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def _as_inputs(write: Entry, targets: list[Tensor]) -> list[Tensor]:
    """Return a tensor for each argument of a write. Its operands are gone, and the tape has what a replay needs."""
    written = iter(targets)
    return [next(written) if argument.written else targets[0] for argument in write.arguments]
