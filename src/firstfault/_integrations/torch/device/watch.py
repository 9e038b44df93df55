"""Decides which of one thread's checks can be deferred. Any that cannot, first makes all that were."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.gradients import parameters_of, parameters_on
from firstfault._integrations.torch.device import checks, stand_ins
from firstfault._integrations.torch.device.asserts import AssertedInputs
from firstfault._integrations.torch.device.awaited import AwaitedGradients, ClippedGradients
from firstfault._integrations.torch.device.backlog import Backlog, DeferredCheck
from firstfault._integrations.torch.device.gate import GatedStep, has_gate
from firstfault._integrations.torch.device.graphs import ReplayedSteps
from firstfault._integrations.torch.device.outputs import Outputs
from firstfault._integrations.torch.device.weights import WeightsCheck
from firstfault._native import Entry, Trait
from firstfault._numeric.device import cuda, measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferChecks, Slot
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_MOST_MEASURED = 1 << 18
_MOST_DEFERRED = 8192


class DeviceChecks:
    """Takes the calls of `ThreadChecker` for tensors on a device."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self.thread = threading.current_thread()
        self._always_waits = os.environ.get("FIRSTFAULT_DEVICE_WAIT") == "1" or checker.session.inspect_step is not None
        self._backlog, self._outputs = Backlog(checker), Outputs(checker)
        self._asserted = AssertedInputs(checker)
        self._arithmetic: checks.ArithmeticCheck | None = None
        self._writes: list[tuple[Entry, list[Tensor]]] = []
        self._replayed = ReplayedSteps(checker)
        self._clipped: ClippedGradients | None = None
        self._inspected: tuple[Entry, Reading] | None = None
        self._input_scale: Tensor | None = None

    def flush(self) -> None:
        """Wait for the device, and make every check that was deferred."""
        if not self._tape.behind or cuda.is_capturing():
            return
        with measure.unobserved():
            self._send()
            self._tape.behind = False
            self._diagnoser.behind.pop(self, None)
            self._backlog.read_all()
            inspected, self._inspected = self._inspected, None
            if self._diagnoser.is_quiet:
                return self._outputs.forget()
            self._outputs.read()
            if inspected is not None and not math.isfinite(number := inspected[1].wait()["number"][0]):
                self._checker.evaluation.bad_reading(inspected[0], stand_ins.number(number))

    def catch_up(self, **rows: Tensor | None) -> Values:
        """Wait once, before an update that is checked at once: for these rows, the losses and the deferred checks."""
        gradients = self._checker.gradients
        if self._diagnoser.is_quiet or cuda.is_capturing():
            self.flush()
            return Values(list)
        with measure.unobserved():
            self._send()
            unread, scale, self._input_scale = gradients.take_unread(), self._input_scale, None
            reading = Reading(losses=measure.numbers([loss for _, loss, _ in unread]), scale=scale, **rows)
            self._backlog.read_arrived()  # while the device is still busy
            values = reading.wait()
            self.flush()
            self._tape.observe(next(reversed(values["losses"]), None), next(iter(values["scale"]), None))
            for (entry, _, resets), loss in zip(unread, values["losses"], strict=True):
                if not math.isfinite(loss) and not self._diagnoser.is_quiet:
                    gradients.unread.append((entry, stand_ins.number(loss), resets))
            gradients.bad_loss()
            if gradients.dropped_calls:
                gradients.drop_if_reported(gradients.passes())
        return values

    def seen_before_failure(self) -> tuple[Finding | None, Entry | None]:
        """Return the damage, and the call with a NaN output, that reached the host before a kernel failed."""
        return self._backlog.first_seen() or self._asserted.first_nan(), self._outputs.first_with_nan()

    def gate(self, optimizer: Optimizer) -> GatedStep | None:
        """Begin the deferred check of a step, and return it. Return None if the step must wait for its check."""
        self._outputs.forget()
        if cuda.is_capturing():
            self._checker.session.unwatched("the steps that a CUDA graph replays")
        if not has_gate(optimizer) or not self._may_gate(optimizer):
            return None
        with measure.unobserved():
            self._backlog.read((WeightsCheck, id(optimizer)))
            self._send()
            if not self._may_defer():
                return None
            step = GatedStep(self._checker, optimizer)
            step.begin(self._input_scale, [] if step.is_scaled else self._alarms())
            self._add(step)
        step.set_gate()
        return step

    def await_gradients(self, optimizer: Optimizer, others: list[Optimizer]) -> AwaitedGradients:
        """Wait for the norms of a step's gradients, and of those of the `others`, unless its clip has just done so."""
        survey, parameters = _native.survey_gradients(optimizer.param_groups), parameters_of(optimizer)
        rest = _native.survey_tensors(parameter.grad for other in others for parameter in parameters_of(other))
        clipped, self._clipped, found_inf = self._clipped, None, getattr(optimizer, "found_inf", None)
        with measure.unobserved():
            known = {} if clipped is None or self._tape.gradients_written else clipped.norms_of(parameters)
            own = tensors.measurable(pair for pair in survey.elsewhere if pair[0] not in known)
            foreign = tensors.measurable(rest.elsewhere)
            gate = measure.numbers([found_inf]) if isinstance(found_inf, Tensor) else None
            values = self.catch_up(own=self._norms(own), foreign=self._norms(foreign), gate=gate)
            survey = tensors.completed(survey, known | dict(zip(own, values["own"], strict=False)))
            rest = tensors.completed(rest, dict(zip(foreign, values["foreign"], strict=False)))
        return AwaitedGradients(survey, not math.isnan(rest.largest), any(values["gate"]))

    def defers_weights(self, optimizer: Optimizer, survey: _native.Survey, before: GatedStep | list[float]) -> bool:
        """Defer the check of what a step has left if possible, and return whether it was."""
        progress = self._diagnoser.optimizers[optimizer]
        # Most faults of an optimizer's own show in its first step.
        is_known = progress.steps > 1 and not progress.needs_waiting and not math.isnan(survey.largest)
        if not isinstance(before, GatedStep) and not (is_known and self._may_defer()):
            return False
        with measure.unobserved():
            if not (weights := tensors.measurable(elsewhere := survey.elsewhere)) or len(weights) < len(elsewhere):
                return False
            check = WeightsCheck(self._checker, optimizer, before)
            check.send(weights, survey.norms)
            return self._add(check)

    def replayed(self, optimizer: Optimizer) -> None:
        """Note a step that a CUDA graph has replayed, and check the weights after every few."""
        if self._diagnoser.is_quiet:
            return
        self._mark_deferred()
        with measure.unobserved():
            if self._replayed.add(optimizer):
                self._send()
        if self._always_waits:
            self.flush()

    def updated(self) -> None:
        """Drop what an update has made stale."""
        self._backlog.eager_updates = max(self._backlog.eager_updates - 1, 0)
        self._inspected = self._input_scale = self._clipped = None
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

    def await_clip(self, parameters: list[Tensor]) -> _native.Survey:
        """Wait for the norms of the gradients that are about to be clipped."""
        self._outputs.forget()
        survey = _native.survey_tensors(parameter.grad for parameter in parameters)
        with measure.unobserved():
            own = tensors.measurable(survey.elsewhere)
            survey = tensors.completed(survey, dict(zip(own, self.catch_up(own=self._norms(own))["own"], strict=False)))
        self._clipped = ClippedGradients(parameters, survey)
        return survey

    def clipped(self, parameters: list[Tensor]) -> None:
        """Note that the clip which was waited for has returned."""
        if self._clipped is not None:
            with measure.unobserved():
                self._clipped.clipped(parameters)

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
        """Defer the check of a model's outputs if possible, and return whether they need no check now."""
        if cuda.is_capturing() or self._diagnoser.is_quiet:
            return True
        floats = [output for output in outputs if output.is_floating_point() or output.is_complex()]
        if self._always_waits or self._tape.following or not measure.are_measurable(floats):
            return False
        with measure.unobserved():
            self._outputs.add(entry, inputs, outputs)
            self._mark_deferred()
            if not self._outputs.are_older_ones_finite():
                self.flush()
        return True

    def hold(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Follow a call that may use unread outputs, and flush if the program reads its result."""
        with measure.unobserved():
            if cuda.is_capturing() or not self._outputs.uses_one(inputs, outputs):
                return
            if not entry.traits & Trait.READS_OUT:
                self._outputs.follow(entry, inputs, outputs)
                return None if self._outputs.are_older_ones_finite() else self.flush()
        self.flush()
        if self._tape.following:
            self._checker.evaluation.follow(entry, inputs, outputs)

    def puts_off_write(self, entry: Entry, inputs: list[Tensor]) -> bool:
        """Defer the check of a write to parameters if possible, and return whether it was."""
        targets = [tensor for argument, tensor in zip(entry.arguments, inputs, strict=True) if argument.written]
        # While the program has a damaged model, a write may be what carries the damage into another.
        is_safe = self._may_defer() and not self._checker.session.damage.open
        if not is_safe or not measure.are_measurable(targets) or len(self._writes) > _MOST_DEFERRED:
            self.flush()
            return False
        self._writes.append((entry, targets))
        return self._mark_deferred()

    def read_elsewhere(self, entry: Entry, tensor: Tensor, is_known: bool) -> float | None:
        """Flush if the program waits for this value, which then costs next to nothing. Return it unless `is_known`."""
        is_number = tensor.numel() == 1 and measure.are_measurable([tensor]) and not cuda.is_capturing()
        if entry.traits & Trait.READS_OUT:
            self.flush()
            return float(tensor.detach()) if is_number and not is_known else None
        if is_number:
            with measure.unobserved():
                self._inspected = (entry, Reading(number=measure.numbers([tensor])))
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

    def before_assert(self, entry: Entry, values: Tensor) -> None:
        """Measure the input of a call that would fail a device-side assert on NaN."""
        with measure.unobserved():
            is_due = measure.are_measurable([values]) and values.numel() and not self._diagnoser.is_quiet
            if is_due and not cuda.is_capturing():
                self._asserted.add(entry, values.detach(), waits=self._always_waits)

    def measure_input(self, tensor: Tensor) -> None:
        """Measure the root mean square of an input, or of the first rows of a large one."""
        self._input_scale = None
        if measure.are_measurable([tensor]) and tensor.numel() and not cuda.is_capturing():
            with measure.unobserved():
                if tensor.numel() > _MOST_MEASURED:
                    tensor = tensor[: max(1, len(tensor) * _MOST_MEASURED // tensor.numel())]
                self._input_scale = measure.norms([tensor]) / math.sqrt(tensor.numel())

    def _may_defer(self) -> bool:
        is_calm = self._checker.context.calm or self._tape.skipping
        waits = self._always_waits or self._diagnoser.is_quiet or self._tape.alert or self._backlog.eager_updates
        return is_calm and not waits and not cuda.is_capturing()

    def _may_gate(self, optimizer: Optimizer) -> bool:
        # A step cannot be dropped once the next has been computed from it. A rank that read its check early would wait
        # for the others, while they waited for it in the next collective.
        if not self._may_defer() or self._tape.skipping or self._diagnoser.peers is not None:
            return False
        progress, parameters = self._diagnoser.optimizers.get(optimizer), parameters_of(optimizer)
        if progress is None or not progress.steps or progress.needs_waiting or not progress.follows(len(parameters)):
            return False
        gradients = stand_ins.gradients_of(parameters)[0]
        # The norm of finite float64 values can overflow, and the gate must not close on those.
        if not measure.are_measurable(gradients) or torch.float64 in measure.dtypes_of(gradients):
            return False
        if hasattr(optimizer, "found_inf"):
            return self._tape.fused_scaling
        # A step that is compiled would be compiled again for the gate.
        is_plain = not self._checker.session.settings.ignore and not self._diagnoser.has_compiled
        return is_plain and self._diagnoser.would_stop(progress)

    def _alarms(self) -> list[Tensor]:
        """Return what must close a gate besides its own gradients: the last gate, and an overflow of a clip since."""
        alarms: list[Tensor] = []
        for check in self._backlog.checks:
            if isinstance(check, GatedStep):
                alarms = [] if check.is_scaled else [check.gate]
            elif isinstance(check, checks.ClipCheck) and check.resets == self._tape.resets:
                alarms.append(check.has_overflowed())
        return alarms

    def _norms(self, numbered: dict[int, Tensor]) -> Tensor | None:
        is_wanted = numbered and not self._diagnoser.is_quiet and not cuda.is_capturing()
        return measure.norms([*numbered.values()]) if is_wanted else None

    def _can_measure(self, parameters: list[Tensor]) -> bool:
        return self._may_defer() and measure.are_measurable(stand_ins.gradients_of(parameters)[0])

    def _begin_clip(self, parameters: list[Tensor]) -> checks.ClipCheck | None:
        with measure.unobserved():  # under skip, a clip that would overflow is replaced
            is_deferred = not self._tape.skipping and self._can_measure(parameters)
            return checks.ClipCheck(self._checker, parameters) if is_deferred else None

    def _end_clip(self, check: checks.ClipCheck, total: Tensor) -> None:
        with measure.unobserved():
            check.end(total)
            self._add(check)

    def _send(self) -> None:
        """Turn what has been gathered call by call into checks."""
        writes, arithmetic, self._writes, self._arithmetic = self._writes, self._arithmetic, [], None
        for check in self._replayed.take_checks():
            self._add(check)
        if writes:
            self._add(checks.WriteCheck(self._checker, writes))
        if arithmetic is not None:
            arithmetic.end()
            self._add(arithmetic)

    def _add(self, check: DeferredCheck) -> bool:
        self._mark_deferred()
        self._backlog.add(check)
        return True

    def _mark_deferred(self) -> bool:
        if not self._tape.behind:
            self._diagnoser.flush_ended()  # a program may start a thread for each step
            self._tape.behind = self._diagnoser.behind[self] = True
        return True
