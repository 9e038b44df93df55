"""Defines the deferred check of the weights and the optimizer state that a step has left."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import assigned, damage
from firstfault._integrations.torch.checks.diagnoser import Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.device import stand_ins
from firstfault._integrations.torch.device.backlog import DeferredCheck
from firstfault._integrations.torch.device.gate import GatedStep
from firstfault._integrations.torch.names import Names
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_STAND_INS = "the step's gradients had been replaced by then, so its update was run again with others of the same norm"


class WeightsCheck(DeferredCheck):
    """Checks one step of an optimizer. `before` is its gate, or the norms of its gradients if those were waited for."""

    def __init__(self, checker: ThreadChecker, optimizer: Optimizer, before: GatedStep | list[float]) -> None:
        super().__init__(checker, (WeightsCheck, id(optimizer)))
        self._optimizer, self._before, self._parameters = optimizer, before, parameters_of(optimizer)
        self._progress = checker.diagnoser.optimizers[optimizer]
        self._groups = before.groups if isinstance(before, GatedStep) else stand_ins.settings_of(optimizer)

    def send(self, weights: dict[int, Tensor], norms_on_host: list[float]) -> None:
        """Send the norms of these weights, by position, to the host. Now and then those of the state go with them."""
        self._positions, self._norms, state = list(weights), norms_on_host, dict[int, Tensor]()
        if self._progress.weight_norms.is_state_due(self._progress.steps):
            self._progress.weight_norms.state_checked()
            state = tensors.measurable(enumerate(self._state()))
        of_state = measure.norms([*state.values()]) if state else None
        self.reading = Reading(weights=measure.norms([*weights.values()]), state=of_state)

    def follows_update(self) -> bool:
        return not isinstance(self._before, GatedStep) or self._before.was_made

    def accept(self, values: Values) -> bool:
        if not self.follows_update():
            return True
        for position, norm in zip(self._positions, values["weights"], strict=True):
            self._norms[position] = norm
        self._progress.history.weigh(stand_ins.as_surveyed(self._norms))
        return not self._damaged(values) and math.isfinite(sum(values["state"])) and not self._is_near_overflow

    def examine(self, values: Values) -> None:
        checker, optimizer = self.checker, self._optimizer
        with assigned(optimizer, "param_groups", self._groups), assigned(checker.steps, "optimizer", optimizer):
            if not any(map(self._examine_weight, self._damaged(values))) and (diagnosis := self._in_state()):
                checker.diagnoser.handle(diagnosis, intact=False)

    def seen(self, values: Values) -> Finding | None:
        if not (damaged := self._damaged(values)):
            return None
        names, weight, is_nan = Names(), self._parameters[min(damaged)], math.isnan(damaged[min(damaged)])
        message = Message("torch.bad_weights", name=names.parameter(weight), is_nan=is_nan)
        return self.observed(message, is_nan, phase="optimizer", tensor=names.tensor(weight))

    @property
    def _is_near_overflow(self) -> bool:
        return isinstance(self._before, GatedStep) and self._before.is_near_overflow

    @property
    def _gradient_norms(self) -> stand_ins.Norms:
        return self._before.norms if isinstance(self._before, GatedStep) else self._before

    def _damaged(self, values: Values) -> dict[int, float]:
        """Return the norms that are not finite by position, except where an infinity was there before."""
        if math.isfinite(sum(values["weights"])):
            return {}
        bad = {at: norm for at, norm in zip(self._positions, values["weights"], strict=True) if not math.isfinite(norm)}
        known = self._progress.known_bad
        return {at: norm for at, norm in bad.items() if math.isnan(norm) or id(self._parameters[at]) not in known}

    def _state(self) -> list[Tensor]:
        return [value for owner, _, value in damage.state_of(self._optimizer) if value.shape == owner.shape]

    def _examine_weight(self, position: int) -> bool:
        """Report the weight if its update has damaged it, and return whether it has."""
        weight, norm = self._parameters[position], self._gradient_norms[position] or 0.0
        is_gone = weight.grad is None or not math.isclose(tensors.survey([weight.grad]).largest, norm, rel_tol=1e-6)
        # An update that spoils only some of a weight's values nearly always does so where their gradient is zero.
        direction = weight.isfinite().to(weight.dtype) if is_gone else weight.grad
        only = [math.nan if at == position else 0.0 for at in range(len(self._parameters))]
        with stand_ins.gradients_like([weight], [norm], [direction]):
            if (diagnosis := damage.in_weights(self.checker, self._optimizer, self._progress, None, only)) is None:
                return False
            if is_gone and diagnosis.update is not None:
                diagnosis.finding.confidence = "inferred"
                diagnosis.finding.notes.append(_STAND_INS)
            self.checker.diagnoser.handle(diagnosis, intact=False)
        return True

    def _in_state(self) -> Diagnosis | None:
        if self.checker.diagnoser.is_quiet or not tensors.any_bad(self._state()):
            return None
        if not self._is_near_overflow:
            return damage.in_state(self.checker, self._optimizer, None)
        known = stand_ins.replayed_gradients(self.checker, self._parameters)
        with stand_ins.gradients_like(self._parameters, self._gradient_norms, known):
            return damage.in_state(self.checker, self._optimizer, self.step)
