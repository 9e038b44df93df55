"""Checks the weights after steps that a CUDA graph has replayed, of which nothing else can be seen."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.diagnoser import Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.device.backlog import DeferredCheck
from firstfault._integrations.torch.names import names_within
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading, Values

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_STEPS_IN_A_CHECK = 16  # a program that uses a graph has no time to spare for launches


@dataclass
class _Steps:
    """One optimizer's steps since its last check."""

    first: int
    place: Place
    parameters: list[Tensor]
    names: list[str]


class ReplayedSteps:
    """Gathers the steps that no check covers yet."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker = checker
        self._unchecked: dict[Optimizer, _Steps] = {}
        self._names = weakref.WeakKeyDictionary[Optimizer, list[str]]()  # the model may be gone by the last check

    def add(self, optimizer: Optimizer) -> bool:
        """Add the step that has just been counted, and return whether a check is due."""
        steps = self._checker.context.steps
        if optimizer not in self._unchecked:
            parameters = parameters_of(optimizer)
            if len(self._names.get(optimizer, ())) != len(parameters):
                self._names[optimizer] = names_within(self._checker.diagnoser.models.values(), parameters)
            self._unchecked[optimizer] = _Steps(
                steps - 1, Place(Place.here().stack), parameters, self._names[optimizer]
            )
        return steps - self._unchecked[optimizer].first >= _STEPS_IN_A_CHECK

    def take_checks(self) -> list[GraphCheck]:
        """Return a check of each optimizer's steps so far."""
        unchecked, self._unchecked = self._unchecked, {}
        return [GraphCheck(self._checker, steps) for steps in unchecked.values()]


class GraphCheck(DeferredCheck):
    """Looks for NaN in the weights. An infinity may be meant, and otherwise soon gives NaN."""

    def __init__(self, checker: ThreadChecker, steps: _Steps) -> None:
        super().__init__(checker, (GraphCheck, id(steps.parameters[0])))
        weights = tensors.measurable(enumerate(steps.parameters))
        self._steps, self._positions = steps, list(weights)
        self.reading = Reading(weights=measure.norms([*weights.values()]) if weights else None)

    @property
    def place(self) -> Place:
        return self._steps.place

    def follows_update(self) -> bool:
        return True

    def accept(self, values: Values) -> bool:
        return not math.isnan(sum(values["weights"]))

    def examine(self, values: Values) -> None:
        if (finding := self.seen(values)) is not None:
            diagnosis = Diagnosis(finding, explained=False)
            self.checker.diagnoser.handle(diagnosis, intact=False, parameters=self._steps.parameters)

    def seen(self, values: Values) -> Finding | None:
        first, last = self._steps.first, self.step - 1
        for position, norm in zip(self._positions, values["weights"], strict=True):
            if math.isnan(norm):
                name = self._steps.names[position]
                message = Message("torch.bad_graph", name=name, first=first, last=last, several=first < last)
                step = None if first < last else first
                return finding_of(message, "nan", "observed", self.place, step=step, tensor=name)
        return None
