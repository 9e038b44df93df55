"""Defines the deferred check of one optimizer's step."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import assigned, damage
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.device import backup, stand_ins
from firstfault._integrations.torch.device.backlog import DeferredCheck
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker


class UpdateCheck(DeferredCheck):
    """Measures the losses and gradients before a step, and the weights after it."""

    def __init__(self, checker: ThreadChecker, optimizer: Optimizer) -> None:
        super().__init__(checker, id(optimizer))
        self.optimizer, self.parameters = optimizer, parameters_of(optimizer)
        self.gradients, self._positions = stand_ins.gradients_of(self.parameters)
        self.weights = [self.parameters[at] for at in self._positions]
        self.kept: list[tuple[Tensor, Tensor]] = []  # each tensor, with its values from before the step
        self.gate: Tensor | None = None  # 1 if the step is not to be made
        self.is_scaled = checker.tape.fused_scaling  # the gate is then the GradScaler's own
        self._step, self._progress = checker.context.steps, checker.diagnoser.optimizers[optimizer]
        self._rows: dict[str, Tensor | None] = {}

    @functools.cached_property
    def addresses(self) -> set[int]:
        """Return the addresses of the tensors that have been backed up."""
        return {tensors.address(tensor) for tensor, _ in self.kept}

    def begin(self, input_scale: Tensor | None) -> None:
        """Measure what the step is about to use."""
        unread = self.checker.gradients.take_unread()
        self._losses = [(entry, resets) for entry, _, resets in unread]
        self._norms = measure.norms(self.gradients)
        self._rows = {"gradients": self._norms, "losses": measure.numbers([loss[1] for loss in unread])}
        self._rows["scale"] = input_scale
        self._safe_norm = min(math.sqrt(torch.finfo(dtype).max) for dtype in {g.dtype for g in self.gradients})
        self._was_written = self.checker.tape.gradients_written
        self._groups = [dict(group) for group in self.optimizer.param_groups]
        for group in self._groups:
            if isinstance(group.get("lr"), Tensor):  # a scheduler writes to it in place
                group["lr"] = group["lr"].clone()
        self.gate = getattr(self.optimizer, "found_inf", None) if self.is_scaled else None

    def set_gate(self, earlier: Tensor | None) -> None:
        """Turn the step off on the device if a gradient is not finite. Use it only where that stops the run."""
        gate = self._norms.sum().isfinite().logical_not().float()
        self.gate = gate if earlier is None else gate.maximum(earlier.to(gate.device))
        vars(self.optimizer)["found_inf"] = self.gate

    def remove_gate(self) -> None:
        """Take our `found_inf` off the optimizer."""
        if self.gate is not None and not self.is_scaled:
            vars(self.optimizer).pop("found_inf", None)

    def end(self) -> None:
        """Measure what the step has left, and send all the values to the host."""
        rows = self._rows | {"weights": measure.norms(self.weights)}
        rows["gate"] = measure.numbers([] if self.gate is None else [self.gate])
        is_due = self._progress.steps % _native.WeightNorms.STATE_PERIOD == 0
        if is_due and measure.are_measurable(state := self._state()):
            rows["state"] = measure.norms(state)
        # Only an optimizer from elsewhere may have a clip of its own.
        if not type(self.optimizer).__module__.startswith("torch.optim."):
            rows["left"] = measure.norms(self.gradients)
        self.reading, self._rows, self.gradients = Reading(**rows), {}, []

    def accept(self, values: Values) -> bool:
        if self.is_scaled and any(values["gate"]):
            self.checker.tape.take_back_step(self._step)
            return False
        if self._is_doubtful(values) or self._is_damaged(values) or max(values["gradients"]) > self._safe_norm:
            return False
        self.checker.tape.exchange(self.moment)
        try:
            self._remember(values)
        finally:
            self.checker.tape.exchange(self.moment)
        return True

    def examine(self, values: Values) -> None:
        checker, optimizer = self.checker, self.optimizer
        norms = stand_ins.spread(values["gradients"], self._positions, len(self.parameters))
        try:
            with assigned(optimizer, "param_groups", self._groups), assigned(checker.steps, "optimizer", optimizer):
                if self._is_doubtful(values):
                    with self.undone(), stand_ins.gradients_like(self.parameters, norms):
                        self._examine_before(values)
                if not checker.diagnoser.is_quiet and not any(values["gate"]):
                    self._remember(values)
                    self._examine_after(values, norms)
        finally:
            checker.gradients.forget()
            checker.clips.forget()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        diagnoser, session = self.checker.diagnoser, self.checker.session
        moved = diagnoser.weights_moved or not (self.kept or any(self.reading.wait()["gate"]))
        with assigned(diagnoser, "weights_moved", moved), backup.put_back(self.kept, lambda: session.stopped):
            yield

    def _state(self) -> list[Tensor]:
        found = damage.state_of(self.optimizer)
        return [value for owner, _, value in found if value.shape == owner.shape and value.is_floating_point()]

    def _is_doubtful(self, values: Values) -> bool:
        finite = math.isfinite(sum(values["gradients"]) + sum(values["losses"]))
        return not finite or self.checker.tape.alert or (self._was_written and not any(values["gradients"]))

    def _is_damaged(self, values: Values) -> bool:
        if math.isfinite(sum(values["weights"]) + sum(values["state"])):
            return False
        pairs = zip(self.weights, values["weights"], strict=True)
        unknown = [norm for weight, norm in pairs if math.isnan(norm) or id(weight) not in self._progress.known_bad]
        return not math.isfinite(sum(unknown) + sum(values["state"]))

    def _remember(self, values: Values) -> None:
        tape, history, count = self.checker.tape, self._progress.history, len(self.parameters)
        gradients, weights = (self._as_surveyed(values[name]) for name in ("gradients", "weights"))
        tape.observe(values["losses"][-1] if values["losses"] else None, next(iter(values["scale"]), None))
        if tape.remember_step(history, [math.nan] * count if self.is_scaled else gradients, self._groups):
            self._progress.warn(self.checker.diagnoser.handler)
        history.weigh(weights)
        tape.unclipped_norms = []

    def _as_surveyed(self, values: list[float]) -> list[float]:
        if len(values) == len(self.parameters) and math.isfinite(sum(values)):
            return values
        norms = stand_ins.spread(values, self._positions, len(self.parameters))
        return [math.nan if norm == math.inf else norm or 0.0 for norm in norms]

    def _examine_before(self, values: Values) -> None:
        checker, diagnoser = self.checker, self.checker.diagnoser
        for (entry, resets), loss in zip(self._losses, values["losses"], strict=True):
            checker.gradients.unread.append((entry, torch.tensor(loss, dtype=torch.float64, device="cpu"), resets))
        if self.is_scaled and any(values["gate"]):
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

    def _examine_after(self, values: Values, norms: stand_ins.Norms) -> None:
        checker, diagnosis = self.checker, None
        near_overflow = max(values["gradients"]) > self._safe_norm
        if near_overflow and values["left"]:
            left = stand_ins.spread(values["left"], self._positions, len(self.parameters))
            with stand_ins.gradients_like(self.parameters, left):
                diagnosis = checker.clips.inside_optimizer(self.parameters, self._as_surveyed(values["gradients"]))
        if diagnosis is None and not self._is_damaged(values) and not tensors.any_bad(self._state()):
            return
        with self.undone():
            known = stand_ins.replayed_gradients(checker, self.parameters) if self.kept else []
        with stand_ins.gradients_like(self.parameters, norms, known):
            diagnosis = diagnosis or damage.in_weights(checker, self.optimizer, self._progress, None)
            if diagnosis is None and not checker.diagnoser.is_quiet:
                diagnosis = damage.in_state(checker, self.optimizer, self._step if near_overflow else None)
            if diagnosis is not None:
                with self.undone():
                    checker.diagnoser.handle(diagnosis, intact=diagnosis.finding.step is not None)
