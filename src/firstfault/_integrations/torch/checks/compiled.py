"""What a compiled graph does unseen, and only its effects tell: zeroing the gradients, and updating by hand."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.gradients import parameters_on

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.checks.judge import Verdict


class CompiledSteps:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self.weights: list[Tensor] = []  # those that the running function may be about to update by hand
        self.hides_steps = False  # an optimizer's step has a closure, so it is checked as an update by hand
        self._norms: list[float] = []
        self._verdict: Verdict | None = None

    def before_backward(self) -> None:
        """A loss is under suspicion. If it has left no bad gradient, the program has discarded it."""
        if not math.isnan(tensors.survey(each.grad for each in parameters_on(self._tape)).largest):
            self._tape.gradients_zeroed()

    def after_backward(self) -> None:
        """No step will be seen. The diagnosis cannot wait to see whether the weights change: it needs them."""
        if self._judge.resting:
            return
        self.weights = parameters_on(self._tape)
        self._norms = tensors.survey(self.weights).norms
        case = self._sentinel.gradients.gradient_case(self.weights)
        self._verdict = None if case is None else self._judge.diagnose(case)

    def returned(self) -> None:
        weights, verdict = self.weights, self._verdict
        self.weights, self._verdict, self.hides_steps = [], None, False
        survey = tensors.survey(weights)
        if verdict is not None and math.isnan(survey.largest):
            self._judge.convict(verdict, intact=False)
        if survey.norms != self._norms:
            self._sentinel.steps.close(counts=True)
