"""The check of one optimizer's step: its losses and gradients before it, and its weights after."""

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
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.device import backup, stand_ins
from firstfault._integrations.torch.device.backlog import Check
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel


class Update(Check):
    def __init__(self, sentinel: Sentinel, optimizer: Optimizer) -> None:
        super().__init__(sentinel, id(optimizer))
        self.optimizer, self.parameters = optimizer, parameters_of(optimizer)
        self.gradients, self._positions = stand_ins.gradients_of(self.parameters)
        self.weights = [self.parameters[at] for at in self._positions]
        self.kept: list[tuple[Tensor, Tensor]] = []  # each tensor, with its values from before the step
        self.gate: Tensor | None = None  # 1 if the step is not to be made
        self.is_scaled = sentinel.tape.fused_scaling  # the gate is then the GradScaler's own
        self._step, self._progress = sentinel.context.steps, sentinel.judge.optimizers[optimizer]
        self._rows: dict[str, Tensor | None] = {}

    @functools.cached_property
    def addresses(self) -> set[int]:
        return {tensors.address(each) for each, _ in self.kept}

    def begin(self, input_scale: Tensor | None) -> None:
        unread = self.sentinel.gradients.take_unread()
        self._losses = [(entry, resets) for entry, _, resets in unread]
        self._norms = measure.norms(self.gradients)
        self._rows = {"gradients": self._norms, "losses": measure.numbers([each[1] for each in unread])}
        self._rows["scale"] = input_scale
        self._safe_norm = min(math.sqrt(torch.finfo(each).max) for each in {each.dtype for each in self.gradients})
        self._was_written = self.sentinel.tape.gradients_written
        self._groups = [dict(group) for group in self.optimizer.param_groups]
        for group in self._groups:
            if isinstance(group.get("lr"), Tensor):  # a scheduler writes to it in place
                group["lr"] = group["lr"].clone()
        self.gate = getattr(self.optimizer, "found_inf", None) if self.is_scaled else None

    def set_gate(self, earlier: Tensor | None) -> None:
        """A gradient that is not finite always stops the run, so no step that this holds back was a healthy one."""
        gate = self._norms.sum().isfinite().logical_not().float()
        self.gate = gate if earlier is None else gate.maximum(earlier.to(gate.device))
        vars(self.optimizer)["found_inf"] = self.gate

    def remove_gate(self) -> None:
        if self.gate is not None and not self.is_scaled:
            vars(self.optimizer).pop("found_inf", None)

    def end(self) -> None:
        rows = self._rows | {"weights": measure.norms(self.weights)}
        rows["gate"] = measure.numbers([] if self.gate is None else [self.gate])
        is_due = self._progress.steps % _native.Tape.STATE_PERIOD == 0
        if is_due and measure.are_measurable(state := self._state()):
            rows["state"] = measure.norms(state)
        # Only an optimizer from elsewhere may have a clip of its own.
        if not type(self.optimizer).__module__.startswith("torch.optim."):
            rows["left"] = measure.norms(self.gradients)
        self.reading, self._rows, self.gradients = Reading(**rows), {}, []

    def accept(self, values: Values) -> bool:
        if self.is_scaled and any(values["gate"]):
            self.sentinel.tape.take_back_step(self._step)
            return False
        if self._is_doubtful(values) or self._is_damaged(values) or max(values["gradients"]) > self._safe_norm:
            return False
        self.sentinel.tape.exchange(self.moment)
        try:
            self._remember(values)
        finally:
            self.sentinel.tape.exchange(self.moment)
        return True

    def examine(self, values: Values) -> None:
        sentinel = self.sentinel
        norms = stand_ins.spread(values["gradients"], self._positions, len(self.parameters))
        groups, self.optimizer.param_groups = self.optimizer.param_groups, self._groups
        try:
            with sentinel.steps.checking(self.optimizer):
                if self._is_doubtful(values):
                    with self.undone(), stand_ins.gradients_like(self.parameters, norms):
                        self._examine_before(values)
                if not sentinel.judge.resting and not any(values["gate"]):
                    self._remember(values)
                    self._examine_after(values, norms)
        finally:
            self.optimizer.param_groups = groups
            sentinel.gradients.forget()
            sentinel.clips.forget()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        judge, session = self.sentinel.judge, self.sentinel.session
        moved = judge.weights_moved
        judge.weights_moved = moved or not (self.kept or any(self.reading.wait()["gate"]))
        try:
            with backup.put_back(self.kept, lambda: session.stopped):
                yield
        finally:
            judge.weights_moved = moved

    def _state(self) -> list[Tensor]:
        found = damage.state_of(self.optimizer)
        return [each for owner, _, each in found if each.shape == owner.shape and each.is_floating_point()]

    def _is_doubtful(self, values: Values) -> bool:
        finite = math.isfinite(sum(values["gradients"]) + sum(values["losses"]))
        return not finite or self.sentinel.tape.alert or (self._was_written and not any(values["gradients"]))

    def _is_damaged(self, values: Values) -> bool:
        if math.isfinite(sum(values["weights"]) + sum(values["state"])):
            return False
        pairs = zip(self.weights, values["weights"], strict=True)
        unknown = [norm for each, norm in pairs if math.isnan(norm) or id(each) not in self._progress.known_bad]
        return not math.isfinite(sum(unknown) + sum(values["state"]))

    def _remember(self, values: Values) -> None:
        tape, history, count = self.sentinel.tape, self._progress.history, len(self.parameters)
        gradients, weights = (self._as_surveyed(values[name]) for name in ("gradients", "weights"))
        tape.observe(values["losses"][-1] if values["losses"] else None, next(iter(values["scale"]), None))
        if tape.remember_step(history, [math.nan] * count if self.is_scaled else gradients, self._groups):
            self._progress.warn(self.sentinel.session)
        history.weigh(weights)
        tape.unclipped_norms = []

    def _as_surveyed(self, values: list[float]) -> list[float]:
        if len(values) == len(self.parameters) and math.isfinite(sum(values)):
            return values
        norms = stand_ins.spread(values, self._positions, len(self.parameters))
        return [math.nan if each == math.inf else each or 0.0 for each in norms]

    def _examine_before(self, values: Values) -> None:
        sentinel, judge = self.sentinel, self.sentinel.judge
        for (entry, resets), loss in zip(self._losses, values["losses"], strict=True):
            sentinel.gradients.unread.append((entry, torch.tensor(loss, dtype=torch.float64, device="cpu"), resets))
        if self.is_scaled and any(values["gate"]):
            sentinel.scaling.skipped(math.inf, self.optimizer)
            return
        if self._was_written and not any(values["gradients"]):
            sentinel.clips.wiped(self.parameters)
        if (case := sentinel.gradients.case(self.parameters)) is not None and case.ending == "gradient":
            # How many of a gradient's values were bad is no longer known.
            case.seen.cause, case.symptoms = f"{case.seen.cause.partition(';')[0].rstrip('.')}.", []
        if (verdict := judge.diagnose(case) if case else sentinel.clips.verdict()) is not None:
            judge.convict(verdict)

    def _examine_after(self, values: Values, norms: stand_ins.Norms) -> None:
        sentinel, verdict = self.sentinel, None
        near_overflow = max(values["gradients"]) > self._safe_norm
        if near_overflow and values["left"]:
            left = stand_ins.spread(values["left"], self._positions, len(self.parameters))
            with stand_ins.gradients_like(self.parameters, left):
                verdict = sentinel.clips.inside_optimizer(self.parameters, self._as_surveyed(values["gradients"]))
        if verdict is None and not self._is_damaged(values) and not tensors.any_bad(self._state()):
            return
        with self.undone():
            known = stand_ins.replayed_gradients(sentinel, self.parameters) if self.kept else []
        with stand_ins.gradients_like(self.parameters, norms, known):
            verdict = verdict or damage.in_weights(sentinel, self.optimizer, self._progress, None)
            if verdict is None and not sentinel.judge.resting:
                verdict = damage.in_state(sentinel, self.optimizer, self._step if near_overflow else None)
            if verdict is not None:
                with self.undone():
                    sentinel.judge.convict(verdict, intact=verdict.finding.step is not None)
