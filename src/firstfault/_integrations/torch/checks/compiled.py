"""Infers from its effects what a compiled graph does unseen: zeroing the gradients, and updating by hand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, autograd

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.gradients import parameters_on

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.checks.diagnoser import Diagnosis


class CompiledSteps:
    """Checks the backward passes and the updates inside one call of a compiled function."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self.weights: list[Tensor] = []  # those that the running function may be about to update by hand
        self.hides_steps = False  # an optimizer's step has a closure, so it is checked as an update by hand
        self._norms: list[float] = []
        self._diagnosis: Diagnosis | None = None

    def backward(self, run: Callable[[], Any], losses: tuple[Tensor, ...], gradients: Any, *options: Any) -> Any:
        """Run and tape a backward pass inside a compiled function. The arguments after `run` are the engine's."""
        if self._tape.alert:
            self._checker.guarded(self._before_backward)
        kwargs = {"create_graph": options[1], "inputs": options[2] or None}
        result = self._tape.backward_inside(lambda *_, **__: run(), autograd.backward, (losses, gradients), kwargs)
        if not self._checker.context.has_optimizer or self.hides_steps:
            self._checker.guarded(self._after_backward)
        return result

    def _before_backward(self) -> None:
        """Drop a bad loss that has left no bad gradient, as the program has discarded it."""
        if not math.isnan(tensors.survey(parameter.grad for parameter in parameters_on(self._tape)).largest):
            self._tape.gradients_zeroed()

    def _after_backward(self) -> None:
        """Diagnose bad gradients now. No step will be seen, and it may change the weights that a replay needs."""
        if self._diagnoser.is_quiet:
            return
        self.weights = parameters_on(self._tape)
        self._norms = tensors.survey(self.weights).norms
        anomaly = self._checker.gradients.gradient_anomaly(self.weights)
        self._diagnosis = None if anomaly is None else self._diagnoser.diagnose(anomaly)

    def returned(self) -> None:
        """Count an update if the function has changed the weights, and report it if they are bad."""
        weights, diagnosis = self.weights, self._diagnosis
        self.weights, self._diagnosis, self.hides_steps = [], None, False
        survey = tensors.survey(weights)
        if diagnosis is not None and math.isnan(survey.largest):
            self._diagnoser.handle(diagnosis, intact=False)
        if survey.norms != self._norms:
            self._checker.steps.close(counts=True)
