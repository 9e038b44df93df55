"""Decides which of one thread's checks can be deferred. Any that cannot, first makes all that were."""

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
from firstfault._integrations.torch.device.backlog import Backlog, DeferredCheck
from firstfault._integrations.torch.device.outputs import Outputs
from firstfault._integrations.torch.device.update import UpdateCheck
from firstfault._native import Entry, Trait
from firstfault._numeric.device import cuda, measure

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferChecks, Slot
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_MOST_MEASURED = 1 << 18
_MOST_DEFERRED = 8192
_UPDATES_A_WRITE_RECURS_IN = 8


class DeviceChecks:
    """Takes the calls of `ThreadChecker` for tensors on a device."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self.thread = threading.current_thread()
        session = checker.session
        # A step cannot be dropped once the next has been computed from it.
        is_asked = os.environ.get("FIRSTFAULT_DEVICE_WAIT") == "1"
        self._always_waits = is_asked or session.policy == "skip" or session.inspect_step is not None
        self._backlog, self._outputs = Backlog(checker), Outputs(checker)
        self._backups: weakref.WeakKeyDictionary[Optimizer, backup.WeightBackup] = weakref.WeakKeyDictionary()
        self._arithmetic: checks.ArithmeticCheck | None = None
        self._writes: dict[int, tuple[Entry, list[Tensor]]] = {}  # the last to each place
        self._written: dict[int, tuple[int, Tensor]] = {}  # lately, each with the step
        self._inspected: tuple[Entry, Tensor] | None = None
        self._input_scale: Tensor | None = None

    def flush(self) -> None:
        """Wait for the device, and make every check that was deferred."""
        if not self._tape.behind or cuda.is_capturing():
            return
        with measure.unobserved():
            self._send()
            self._tape.behind = False
            self._diagnoser.behind.discard(self)
            self._backlog.read_all()
            inspected, self._inspected = self._inspected, None
            if self._diagnoser.is_quiet:
                self._backups.clear()
                self._written.clear()
                return self._outputs.forget()
            self._outputs.read()
            if inspected is not None and tensors.any_bad([inspected[1]]):
                self._checker.evaluation.bad_reading(*inspected)

    def catch_up(self) -> None:
        """Flush, and read the loss and the input's scale, before an update that is checked at once."""
        self.flush()
        if self._diagnoser.is_quiet or cuda.is_capturing():
            return
        with measure.unobserved():
            unread, scale = self._checker.gradients.unread, self._input_scale
            self._tape.observe(float(unread[-1][1].real) if unread else None, None if scale is None else float(scale))
            self._checker.gradients.bad_loss()

    def begin_update(self, optimizer: Optimizer) -> UpdateCheck | None:
        """Begin the deferred check of a step. Return None if it must be checked at once."""
        if cuda.is_capturing():
            self._checker.session.unwatched("the steps that a CUDA graph replays")
        self._outputs.forget()
        with measure.unobserved():
            if self._may_defer():
                self._backlog.read(id(optimizer))
                self._send()
            update = self._prepare(optimizer) if self._may_defer() else None
        if update is None:
            self.catch_up()
        return update

    def end_update(self, update: UpdateCheck) -> None:
        """Queue the check of a step that has been taken."""
        with measure.unobserved():
            update.end()
            self._add(update)

    def updated(self) -> None:
        """Drop what an update has made stale."""
        self._backlog.eager_updates = max(self._backlog.eager_updates - 1, 0)
        self._inspected = self._input_scale = None
        self._outputs.forget()

    def clip(self, parameters: list[Tensor], clip: Callable[[], Tensor]) -> Tensor | None:
        """Run a clip and defer its check. Return None, without running it, if it must be checked at once."""
        if (check := self._checker.guarded(self._begin_clip, parameters)) is None:
            return None
        try:
            total = clip()
        except RuntimeError:  # error_if_nonfinite, which leaves the gradients as they were
            self._checker.guarded(self.flush)
            self._checker.guarded(self._checker.clips.refused, parameters)
            raise
        self._checker.guarded(self._end_clip, check, total)
        return total

    def defers_accumulation(self, parameters: list[Tensor]) -> bool:
        """Defer the check of accumulated gradients if possible, and return whether it was."""
        with measure.unobserved():
            return self._can_measure(parameters) and self._add(checks.AccumulationCheck(self._checker, parameters))

    def defers_buffers(self, watch: BufferChecks, due: list[tuple[Slot, Tensor]], entry: Entry) -> bool:
        """Defer the check of these buffers if possible, and return whether it was."""
        if not self._may_defer() or not measure.are_measurable([buffer for _, buffer in due]):
            return False
        with measure.unobserved():
            return self._add(checks.BufferCheck(self._checker, watch, due, entry))

    def puts_off_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Hold a model's outputs unread if possible, and return whether they need no check now."""
        if cuda.is_capturing() or self._diagnoser.is_quiet:
            return True
        floats = [output for output in outputs if output.is_floating_point() or output.is_complex()]
        if self._tape.following or not measure.are_measurable(floats):
            return False
        self._outputs.add(entry, inputs, outputs)
        self._mark_deferred()
        if self._outputs.is_full:
            self.flush()
        return True

    def hold(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Follow a call that may use held outputs, and flush if the program reads its result."""
        if self._outputs.follow(entry, inputs, outputs) and (entry.traits & Trait.READS_OUT or self._outputs.is_full):
            self.flush()

    def puts_off_write(self, entry: Entry, inputs: list[Tensor]) -> bool:
        """Defer the check of a write to parameters if possible, and return whether it was."""
        targets = [tensor for argument, tensor in zip(entry.arguments, inputs, strict=True) if argument.written]
        if not self._may_defer() or not measure.are_measurable(targets) or len(self._writes) > _MOST_DEFERRED:
            self.flush()
            return False
        # A model that averages the weights takes their NaN, and a replay may call that model.
        last = self._last_update()
        if last is not None and last.kept and not last.addresses.issuperset(map(tensors.address, targets)):
            self.flush()
        self._written.update({target.data_ptr(): (self._checker.context.steps, target) for target in targets})
        self._writes[targets[0].data_ptr()] = (entry, targets)
        return self._mark_deferred()

    def read_elsewhere(self, entry: Entry, tensor: Tensor) -> float | None:
        """Flush if the program waits for this value, which then costs next to nothing, and return it."""
        is_number = tensor.numel() == 1 and measure.are_measurable([tensor])
        if entry.traits & Trait.READS_OUT:
            self.flush()
            return float(tensor.detach()) if is_number else None
        if is_number:
            self._inspected = (entry, tensor.detach())
            self._mark_deferred()
        return None

    def number_elsewhere(self, entry: Entry, number: Tensor) -> None:
        """Add a number that was computed from gradients to the step's `ArithmeticCheck`."""
        is_number = number.numel() == 1 and measure.are_measurable([number])
        if not is_number or cuda.is_capturing() or self._diagnoser.is_quiet:
            return
        if self._arithmetic is None or self._arithmetic.resets != self._tape.resets:
            parameters = parameters_on(self._tape)
            if not measure.are_measurable(stand_ins.gradients_of(parameters)[0]):
                return
            with measure.unobserved():
                self._arithmetic = checks.ArithmeticCheck(self._checker, parameters)
        if len(self._arithmetic.numbers) < _MOST_DEFERRED:
            self._arithmetic.numbers.append((entry, number.detach()))
        self._mark_deferred()

    def measure_input(self, tensor: Tensor) -> None:
        """Measure the root mean square of an input, or of the first rows of a large one."""
        self._input_scale = None
        if measure.are_measurable([tensor]) and tensor.numel() and not cuda.is_capturing():
            with measure.unobserved():
                if tensor.numel() > _MOST_MEASURED:
                    tensor = tensor[: max(1, len(tensor) * _MOST_MEASURED // tensor.numel())]
                self._input_scale = measure.norms([tensor]) / math.sqrt(tensor.numel())

    def _may_defer(self) -> bool:
        is_calm = self._checker.context.calm and not self._tape.alert and not self._backlog.eager_updates
        waits = self._always_waits or self._diagnoser.is_quiet or not is_calm
        # A rank that read a check early would wait for the others, while they waited for it in the next collective.
        return not waits and self._diagnoser.peers is None and not cuda.is_capturing()

    def _can_measure(self, parameters: list[Tensor]) -> bool:
        return self._may_defer() and measure.are_measurable(stand_ins.gradients_of(parameters)[0])

    def _prepare(self, optimizer: Optimizer) -> UpdateCheck | None:
        progress = self._diagnoser.optimizers.get(optimizer)
        if progress is None or not progress.steps or progress.needs_waiting:
            return None
        update = UpdateCheck(self._checker, optimizer)
        if not progress.follows(len(update.parameters)) or not measure.are_measurable(update.gradients):
            return None
        # A step that is compiled would be compiled again for the gate.
        may_gate = not self._checker.session.settings.ignore and not self._diagnoser.has_compiled
        gated = may_gate and backup.can_be_gated(optimizer) and self._diagnoser.would_stop(progress)
        if not gated and not (update.is_scaled and hasattr(optimizer, "found_inf")):
            if (kept := self._back_up(update)) is None:
                return None
            update.kept = kept
        update.begin(self._input_scale)
        if gated:
            last = self._last_update()
            update.set_gate(None if last is None or last.is_scaled else last.gate)
        return update

    def _back_up(self, update: UpdateCheck) -> list[tuple[Tensor, Tensor]] | None:
        needed = [p for p in update.parameters if p.requires_grad or p.grad is not None]
        if self._written:
            since, own = self._checker.context.steps - _UPDATES_A_WRITE_RECURS_IN, set(map(tensors.address, needed))
            self._written = {key: pair for key, pair in self._written.items() if pair[0] >= since}
            needed += [tensor for _, tensor in self._written.values() if tensors.address(tensor) not in own]
        if not measure.are_on_device(needed):
            return None
        # The state is only for the last good weights.
        state = damage.state_of(update.optimizer) if self._checker.session.policy != "warn" else ()
        wanted = [value for _, _, value in state if type(value) is Tensor and value.layout is torch.strided]
        return self._backups.setdefault(update.optimizer, backup.WeightBackup()).keep(needed, wanted)

    def _begin_clip(self, parameters: list[Tensor]) -> checks.ClipCheck | None:
        with measure.unobserved():
            if self._can_measure(parameters):
                return checks.ClipCheck(self._checker, parameters)
        self.flush()
        return None

    def _end_clip(self, check: checks.ClipCheck, total: Tensor) -> None:
        with measure.unobserved():
            check.end(total)
            self._add(check)

    def _last_update(self) -> UpdateCheck | None:
        return next((check for check in reversed(self._backlog.checks) if isinstance(check, UpdateCheck)), None)

    def _send(self) -> None:
        """Turn what has been gathered call by call into checks."""
        writes, arithmetic, self._writes, self._arithmetic = self._writes, self._arithmetic, {}, None
        if writes:
            self._add(checks.WriteCheck(self._checker, list(writes.values())))
        if arithmetic is not None:
            arithmetic.end()
            self._add(arithmetic)

    def _add(self, check: DeferredCheck) -> bool:
        self._mark_deferred()
        self._backlog.add(check)
        return True

    def _mark_deferred(self) -> bool:
        self._tape.behind = True
        self._diagnoser.behind.add(self)
        return True
