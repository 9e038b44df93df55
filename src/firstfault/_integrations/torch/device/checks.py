"""The checks between one update and the next: of clips, accumulated gradients, buffers and written parameters."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.device import stand_ins
from firstfault._integrations.torch.device.backlog import Check
from firstfault._integrations.torch.diagnose.plan import Sign
from firstfault._native import Entry
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferWatch, Slot
    from firstfault._integrations.torch.checks.checker import Sentinel


class _OfGradients(Check):
    """It measures them as they are when it is made."""

    def __init__(self, sentinel: Sentinel, parameters: list[Tensor]) -> None:
        super().__init__(sentinel, (type(self), id(parameters[0])))
        gradients, self._positions = stand_ins.gradients_of(parameters)
        self._parameters, self._measured = parameters, measure.norms(gradients)

    def _norms(self, values: Values) -> list[float | None]:
        return stand_ins.spread(values["gradients"], self._positions, len(self._parameters))


class Clip(_OfGradients):
    """PyTorch's own."""

    def end(self, total: Tensor) -> None:
        self.reading = Reading(gradients=self._measured, total=measure.numbers([total]))

    def accept(self, values: Values) -> bool:
        if not math.isfinite(sum(values["gradients"])):
            return False
        self.sentinel.tape.unclipped_norms = [each or 0.0 for each in self._norms(values)]
        return math.isfinite(values["total"][0])

    def examine(self, values: Values) -> None:
        if math.isfinite(sum(values["gradients"])):
            self.sentinel.clips.suspect(self._parameters, [each or 0.0 for each in self._norms(values)])
        else:
            with stand_ins.gradients_like(self._parameters, self._norms(values)):
                self.sentinel.gradients.discarded()


class Arithmetic(_OfGradients):
    """The numbers that the program computes from its gradients, as in a clip of its own."""

    def __init__(self, sentinel: Sentinel, parameters: list[Tensor]) -> None:
        super().__init__(sentinel, parameters)
        self.resets = sentinel.tape.resets
        self.numbers: list[tuple[Entry, Tensor]] = []

    def end(self) -> None:
        self.reading = Reading(gradients=self._measured, numbers=measure.numbers([each for _, each in self.numbers]))

    def accept(self, values: Values) -> bool:
        return not any(map(math.isinf, values["numbers"])) or not math.isfinite(sum(values["gradients"]))

    def examine(self, values: Values) -> None:
        first = next(at for at, number in enumerate(values["numbers"]) if math.isinf(number))
        with stand_ins.gradients_like(self._parameters, self._norms(values)):
            self.sentinel.clips.overflowed(*self.numbers[first])


class Accumulation(_OfGradients):
    """Backward passes that the tape is about to forget."""

    def __init__(self, sentinel: Sentinel, parameters: list[Tensor]) -> None:
        super().__init__(sentinel, parameters)
        self._unread = sentinel.gradients.take_unread()
        self.reading = Reading(gradients=self._measured, losses=measure.numbers([each[1] for each in self._unread]))

    def accept(self, values: Values) -> bool:
        return math.isfinite(sum(values["gradients"]) + sum(values["losses"]))

    def examine(self, values: Values) -> None:
        self.sentinel.gradients.unread.extend(self._unread)
        with stand_ins.gradients_like(self._parameters, self._norms(values)):
            self.sentinel.gradients.check_accumulated(self._parameters)
        self.sentinel.tape.alert = True


class Buffers(Check):
    """A model's, after one of its calls. What is wrong with one is still there when this is read."""

    def __init__(self, sentinel: Sentinel, watch: BufferWatch, due: list[tuple[Slot, Tensor]], entry: Entry) -> None:
        super().__init__(sentinel, id(watch))
        self._watch, self._slots, self._entry = watch, [slot for slot, _ in due], entry
        variances = [each for slot, each in due if slot.is_variance and not slot.settled and each.numel()]
        flat = [each if each.dim() == 1 else each.flatten() for each in variances if each.device == variances[0].device]
        least = measure.numbers([torch.cat(flat).min()] if flat else [])
        self.reading = Reading(norms=measure.norms([each for _, each in due]), least=least)

    def accept(self, values: Values) -> bool:
        ordinary = not any(each < 0 for each in values["least"])
        for slot, norm in zip(self._slots, values["norms"], strict=True):
            if not math.isfinite(norm):
                ordinary = ordinary and (slot.settled or (slot.before == "infinite" and norm == math.inf))
            elif not slot.is_variance:
                slot.before, slot.settled = "finite", False
        return ordinary

    def examine(self, values: Values) -> None:
        # Only whether the call's outputs were finite matters.
        outputs = [torch.tensor(math.nan if self._had_bad_output() else 0.0, device="cpu")]
        self._watch.examine(self._watch.now(self._slots), self._entry, outputs)

    def _had_bad_output(self) -> bool:
        from firstfault._integrations.torch.diagnose.replay import Replay

        for plan in self.sentinel.plans(Sign.OUTPUT, [self._entry]):
            plan.earlier = self._watch.earlier()
            return bool(self.sentinel.judge.apart(lambda: iter([Replay(plan, places=False).run().present])).result)  # noqa: B023
        return False


class Writes(Check):
    """Parameters that the program has written to between updates, as in a moving average."""

    def __init__(self, sentinel: Sentinel, writes: list[tuple[Entry, list[Tensor]]]) -> None:
        super().__init__(sentinel, Writes)
        self._writes = writes
        self.reading = Reading(norms=measure.norms([each for _, targets in writes for each in targets]))

    def accept(self, values: Values) -> bool:
        return math.isfinite(sum(values["norms"]))

    def examine(self, values: Values) -> None:
        for entry, targets in self._writes:
            if tensors.any_bad(targets):
                # Its operands are gone, and the tape has what a replay needs of them.
                written = iter(targets)
                inputs = [next(written) if each.written else targets[0] for each in entry.arguments]
                self.sentinel.by_hand.after_bad_write(entry, inputs)
