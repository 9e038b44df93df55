"""Turns a fused optimizer's step off on the device if its gradients are bad, so that their check can be read late."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._integrations.torch.checks import assigned
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.device import stand_ins
from firstfault._integrations.torch.device.backlog import DeferredCheck
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker


def has_gate(optimizer: Optimizer) -> bool:
    """Return whether setting `found_inf` to 1 turns the step off. Only PyTorch's fused kernels accept that."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
    )


class GatedStep(DeferredCheck):
    """Measures the losses and the gradients before a step that is not made if a gradient is bad."""

    def __init__(self, checker: ThreadChecker, optimizer: Optimizer) -> None:
        super().__init__(checker, (GatedStep, id(optimizer)))
        self.optimizer, self.parameters = optimizer, parameters_of(optimizer)
        self._progress = checker.diagnoser.optimizers[optimizer]
        self.is_scaled = hasattr(optimizer, "found_inf")  # the gate is then the GradScaler's own
        self._was_written = checker.tape.gradients_written
        self.groups = stand_ins.settings_of(optimizer)

    def begin(self, input_scale: Tensor | None, alarms: list[Tensor]) -> None:
        """Send the norms to the host, and compute the gate, which also closes if one of the `alarms` is true."""
        gradients, self._positions = stand_ins.gradients_of(self.parameters)
        self._safe_norm = min(math.sqrt(torch.finfo(dtype).max) for dtype in measure.dtypes_of(gradients))
        unread, norms = self.checker.gradients.take_unread(), measure.norms(gradients)
        self._losses = [(entry, resets) for entry, _, resets in unread]
        self.gate: Tensor = vars(self.optimizer)["found_inf"] if self.is_scaled else _gate(norms, alarms)
        losses = measure.numbers([loss for _, loss, _ in unread])
        self.reading = Reading(gradients=norms, losses=losses, scale=input_scale, gate=measure.numbers([self.gate]))

    def set_gate(self) -> None:
        """Put the gate on the optimizer."""
        vars(self.optimizer)["found_inf"] = self.gate

    def remove_gate(self) -> None:
        """Take our `found_inf` off the optimizer."""
        if not self.is_scaled:
            vars(self.optimizer).pop("found_inf", None)

    @property
    def was_made(self) -> bool:
        """Return whether the gate let the step through."""
        return not any(self.reading.wait()["gate"])

    @property
    def norms(self) -> list[float | None]:
        """Return the norm of each parameter's gradient, or None if it had none."""
        return stand_ins.spread(self.reading.wait()["gradients"], self._positions, len(self.parameters))

    @property
    def is_near_overflow(self) -> bool:
        """Return whether the square of a gradient may have overflowed in the optimizer."""
        return max(self.reading.wait()["gradients"]) > self._safe_norm

    def accept(self, values: Values) -> bool:
        tape = self.checker.tape
        if self.is_scaled and not self.was_made:
            tape.take_back_step(self.step)
            return False
        is_wiped = self._was_written and not any(values["gradients"])
        if tape.alert or is_wiped or not math.isfinite(sum(values["gradients"]) + sum(values["losses"])):
            return False
        tape.exchange(self.moment)
        try:
            self._remember(values)
        finally:
            tape.exchange(self.moment)
        return True

    def examine(self, values: Values) -> None:
        checker, optimizer = self.checker, self.optimizer
        try:
            with assigned(optimizer, "param_groups", self.groups), assigned(checker.steps, "optimizer", optimizer):
                with self._unfrozen(), stand_ins.gradients_like(self.parameters, self.norms):
                    self._examine(values)
                if not checker.diagnoser.is_quiet and self.was_made:
                    self._remember(values)
        finally:
            checker.gradients.forget()
            checker.clips.forget()

    def seen(self, values: Values) -> Finding | None:
        bad = [norm for norm in values["gradients"] if not math.isfinite(norm)]
        if self.is_scaled or not bad:
            return None
        message = Message("torch.bad_gradients", bad=len(bad), total=len(self.parameters), name=None, label=None)
        return self.observed(message, any(map(math.isnan, bad)), phase="backward")

    @contextlib.contextmanager
    def _unfrozen(self) -> Iterator[None]:
        """Let the parameters that had gradients have them again. A GAN freezes each network in turn."""
        with contextlib.ExitStack() as undo:
            for parameter in (self.parameters[at] for at in self._positions):
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
            yield

    def _remember(self, values: Values) -> None:
        tape = self.checker.tape
        norms = [math.nan] * len(self.parameters) if self.is_scaled else stand_ins.as_surveyed(self.norms)
        tape.observe(values["losses"][-1] if values["losses"] else None, next(iter(values["scale"]), None))
        if tape.remember_step(self._progress.history, norms, self.groups):
            self._progress.warn(self.checker.diagnoser.handler)
        tape.unclipped_norms = []

    def _examine(self, values: Values) -> None:
        checker, diagnoser = self.checker, self.checker.diagnoser
        for (entry, resets), loss in zip(self._losses, values["losses"], strict=True):
            checker.gradients.unread.append((entry, stand_ins.number(loss), resets))
        if self.is_scaled and not self.was_made:
            checker.scaling.skipped(math.inf, self.optimizer)
            return
        if self._was_written and not any(values["gradients"]):
            checker.clips.wiped(self.parameters)
        if (anomaly := checker.gradients.anomaly(self.parameters)) is not None and anomaly.ending == "gradient":
            # How many of a gradient's values were bad is no longer known.
            anomaly.seen.reword(anomaly.seen.message.with_parameters(label=None))
            anomaly.symptoms = []
        if (diagnosis := diagnoser.diagnose(anomaly) if anomaly else checker.clips.diagnosis()) is not None:
            diagnoser.handle(diagnosis)


def _gate(norms: Tensor, alarms: list[Tensor]) -> Tensor:
    is_closed = norms.sum().mul(0).ne(0)
    for alarm in alarms:
        is_closed = is_closed.logical_or(alarm.to(is_closed.device))
    return is_closed.float()
