"""Decides which of one thread's checks can be put off. Any that cannot, first settles all that were."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.gradients import parameters_on
from firstfault._integrations.torch.device import backup, checks, stand_ins
from firstfault._integrations.torch.device.backlog import Backlog, Check
from firstfault._integrations.torch.device.outputs import Outputs
from firstfault._integrations.torch.device.update import Update
from firstfault._native import Entry, Trait
from firstfault._numeric.device import cuda, measure

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferWatch, Slot
    from firstfault._integrations.torch.checks.checker import Sentinel

_MOST_MEASURED = 1 << 18
_MOST_PUT_OFF = 8192
_UPDATES_A_WRITE_RECURS_IN = 8


class DeviceWatch:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self.thread = threading.current_thread()
        session = sentinel.session
        # A step cannot be dropped once the next has been computed from it.
        self._always_waits = (
            session.policy == "skip"
            or session.inspect_step is not None
            or os.environ.get("FIRSTFAULT_DEVICE_WAIT") == "1"
        )
        self._backlog, self._outputs = Backlog(sentinel), Outputs(sentinel)
        self._asides: weakref.WeakKeyDictionary[Optimizer, backup.Aside] = weakref.WeakKeyDictionary()
        self._arithmetic: checks.Arithmetic | None = None
        self._writes: dict[int, tuple[Entry, list[Tensor]]] = {}  # the last to each place
        self._written: dict[int, tuple[int, Tensor]] = {}  # lately, each with the step
        self._inspected: tuple[Entry, Tensor] | None = None
        self._input_scale: Tensor | None = None

    def settle(self) -> None:
        """Wait for the device, and make every check that was put off."""
        if not self._tape.behind or cuda.is_capturing():
            return
        with measure.unobserved():
            self._send()
            self._tape.behind = False
            self._judge.behind.discard(self)
            self._backlog.read_all()
            inspected, self._inspected = self._inspected, None
            if self._judge.resting:
                self._asides.clear()
                self._written.clear()
                return self._outputs.forget()
            self._outputs.read()
            if inspected is not None and tensors.any_bad([inspected[1]]):
                self._sentinel.evaluation.bad_reading(*inspected)

    def catch_up(self) -> None:
        """Before an update that is checked at once."""
        self.settle()
        if self._judge.resting or cuda.is_capturing():
            return
        with measure.unobserved():
            unread, scale = self._sentinel.gradients.unread, self._input_scale
            self._tape.observe(float(unread[-1][1].real) if unread else None, None if scale is None else float(scale))
            self._sentinel.gradients.bad_loss()

    def begin_update(self, optimizer: Optimizer) -> Update | None:
        """None if the step must be checked at once."""
        if cuda.is_capturing():
            self._sentinel.session.unwatched("the steps that a CUDA graph replays")
        self._outputs.forget()
        with measure.unobserved():
            if self._may_put_off():
                self._backlog.read(id(optimizer))
                self._send()
            update = self._prepare(optimizer) if self._may_put_off() else None
        if update is None:
            self.catch_up()
        return update

    def end_update(self, update: Update) -> None:
        with measure.unobserved():
            update.end()
            self._add(update)

    def updated(self) -> None:
        self._backlog.wary = max(self._backlog.wary - 1, 0)
        self._inspected = self._input_scale = None
        self._outputs.forget()

    def clip(self, parameters: list[Tensor], clip: Callable[[], Tensor]) -> Tensor | None:
        """None if it has not been run, and must be checked at once."""
        if (check := self._sentinel.safely(self._begin_clip, parameters)) is None:
            return None
        try:
            total = clip()
        except RuntimeError:  # error_if_nonfinite, which leaves the gradients as they were
            self._sentinel.safely(self.settle)
            self._sentinel.safely(self._sentinel.clips.refused, parameters)
            raise
        self._sentinel.safely(self._end_clip, check, total)
        return total

    def puts_off_accumulation(self, parameters: list[Tensor]) -> bool:
        with measure.unobserved():
            return self._can_measure(parameters) and self._add(checks.Accumulation(self._sentinel, parameters))

    def puts_off_buffers(self, watch: BufferWatch, due: list[tuple[Slot, Tensor]], entry: Entry) -> bool:
        if not self._may_put_off() or not measure.are_measurable([each for _, each in due]):
            return False
        with measure.unobserved():
            return self._add(checks.Buffers(self._sentinel, watch, due, entry))

    def puts_off_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        if cuda.is_capturing() or self._judge.resting:
            return True
        floats = [each for each in outputs if each.is_floating_point() or each.is_complex()]
        if self._tape.following or not measure.are_measurable(floats):
            return False
        self._outputs.add(entry, inputs, outputs)
        self._fall_behind()
        if self._outputs.is_full:
            self.settle()
        return True

    def hold(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if self._outputs.follow(entry, inputs, outputs) and (entry.traits & Trait.READS_OUT or self._outputs.is_full):
            self.settle()

    def puts_off_write(self, entry: Entry, inputs: list[Tensor]) -> bool:
        targets = [each for argument, each in zip(entry.arguments, inputs, strict=True) if argument.written]
        if not self._may_put_off() or not measure.are_measurable(targets) or len(self._writes) > _MOST_PUT_OFF:
            self.settle()
            return False
        # A model that averages the weights takes their NaN, and a replay may call that model.
        last = self._last_update()
        if last is not None and last.kept and not last.addresses.issuperset(map(tensors.address, targets)):
            self.settle()
        self._written.update({each.data_ptr(): (self._sentinel.context.steps, each) for each in targets})
        self._writes[targets[0].data_ptr()] = (entry, targets)
        return self._fall_behind()

    def read_elsewhere(self, entry: Entry, tensor: Tensor) -> float | None:
        """Once the program has waited for a value, the checks that were put off cost next to nothing."""
        is_number = tensor.numel() == 1 and measure.are_measurable([tensor])
        if entry.traits & Trait.READS_OUT:
            self.settle()
            return float(tensor.detach()) if is_number else None
        if is_number:
            self._inspected = (entry, tensor.detach())
            self._fall_behind()
        return None

    def number_elsewhere(self, entry: Entry, number: Tensor) -> None:
        if number.numel() != 1 or not measure.are_measurable([number]) or cuda.is_capturing() or self._judge.resting:
            return
        if self._arithmetic is None or self._arithmetic.resets != self._tape.resets:
            parameters = parameters_on(self._tape)
            if not measure.are_measurable(stand_ins.gradients_of(parameters)[0]):
                return
            with measure.unobserved():
                self._arithmetic = checks.Arithmetic(self._sentinel, parameters)
        if len(self._arithmetic.numbers) < _MOST_PUT_OFF:
            self._arithmetic.numbers.append((entry, number.detach()))
        self._fall_behind()

    def measure_input(self, tensor: Tensor) -> None:
        self._input_scale = None
        if measure.are_measurable([tensor]) and tensor.numel() and not cuda.is_capturing():
            with measure.unobserved():
                if tensor.numel() > _MOST_MEASURED:
                    tensor = tensor[: max(1, len(tensor) * _MOST_MEASURED // tensor.numel())]
                self._input_scale = measure.norms([tensor]) / math.sqrt(tensor.numel())

    def _may_put_off(self) -> bool:
        waits = (
            self._always_waits
            or self._judge.resting
            or self._backlog.wary
            or self._tape.alert
            or not self._sentinel.context.calm
        )
        # A rank that read a check early would wait for the others, while they waited for it in the next collective.
        return not waits and self._judge.peers is None and not cuda.is_capturing()

    def _can_measure(self, parameters: list[Tensor]) -> bool:
        return self._may_put_off() and measure.are_measurable(stand_ins.gradients_of(parameters)[0])

    def _prepare(self, optimizer: Optimizer) -> Update | None:
        progress = self._judge.optimizers.get(optimizer)
        if progress is None or not progress.steps or progress.needs_waiting:
            return None
        update = Update(self._sentinel, optimizer)
        if not progress.follows(len(update.parameters)) or not measure.are_measurable(update.gradients):
            return None
        # A step that is compiled would be compiled again for the gate.
        may_gate = not self._sentinel.session.settings.ignore and not self._judge.has_compiled
        gated = may_gate and backup.can_be_gated(optimizer) and self._judge.would_stop(progress)
        if not gated and not (update.is_scaled and hasattr(optimizer, "found_inf")):
            if (kept := self._keep_aside(update)) is None:
                return None
            update.kept = kept
        update.begin(self._input_scale)
        if gated:
            last = self._last_update()
            update.set_gate(None if last is None or last.is_scaled else last.gate)
        return update

    def _keep_aside(self, update: Update) -> list[tuple[Tensor, Tensor]] | None:
        needed = [each for each in update.parameters if each.requires_grad or each.grad is not None]
        if self._written:
            since, own = self._sentinel.context.steps - _UPDATES_A_WRITE_RECURS_IN, set(map(tensors.address, needed))
            self._written = {key: pair for key, pair in self._written.items() if pair[0] >= since}
            needed += [each for _, each in self._written.values() if tensors.address(each) not in own]
        if not measure.are_on_device(needed):
            return None
        # The state is only for the last good weights.
        state = damage.state_of(update.optimizer) if self._sentinel.session.policy != "warn" else ()
        wanted = [each for _, _, each in state if type(each) is Tensor and each.layout is torch.strided]
        return self._asides.setdefault(update.optimizer, backup.Aside()).keep(needed, wanted)

    def _begin_clip(self, parameters: list[Tensor]) -> checks.Clip | None:
        with measure.unobserved():
            if self._can_measure(parameters):
                return checks.Clip(self._sentinel, parameters)
        self.settle()
        return None

    def _end_clip(self, check: checks.Clip, total: Tensor) -> None:
        with measure.unobserved():
            check.end(total)
            self._add(check)

    def _last_update(self) -> Update | None:
        return next((each for each in reversed(self._backlog.checks) if isinstance(each, Update)), None)

    def _send(self) -> None:
        """What has been gathered call by call becomes one check."""
        writes, arithmetic, self._writes, self._arithmetic = self._writes, self._arithmetic, {}, None
        if writes:
            self._add(checks.Writes(self._sentinel, list(writes.values())))
        if arithmetic is not None:
            arithmetic.end()
            self._add(arithmetic)

    def _add(self, check: Check) -> bool:
        self._fall_behind()
        self._backlog.add(check)
        return True

    def _fall_behind(self) -> bool:
        self._tape.behind = True
        self._judge.behind.add(self)
        return True
