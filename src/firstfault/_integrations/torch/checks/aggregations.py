"""Reads a model's weights when it is loaded and when its training starts, to check a hand-written aggregation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from firstfault._base.findings import Finding
from firstfault._diagnosis.federation.growth import Weights, position_to_sample
from firstfault._diagnosis.handwritten.trainings import TrainingLog
from firstfault._integrations.torch import compat, tensors

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser
    from firstfault._integrations.torch.checks.progress import OptimizerProgress
    from firstfault._integrations.torch.diagnose.plan import Plan


class AggregationChecks:
    """Logs each training's first weights."""

    def __init__(self, diagnoser: Diagnoser) -> None:
        self._diagnoser = diagnoser
        self.log = TrainingLog(diagnoser.session)

    def started(self, progress: OptimizerProgress) -> None:
        """Log the weights before an optimizer's first step."""
        if (read := _read(progress.parameters())) is not None:
            with compat.DisableTorchDispatch():  # the log may sample the tensors that these were made from
                self.log.started(*read, self._diagnoser.context.steps, progress.history)

    def loaded(self, model: Module) -> None:
        """Log the weights after `load_state_dict`. An optimizer that has trained this model may go on to train it."""
        if (progress := self._progress_of([model])) is not None:
            self.started(progress)
        elif self.log.has_clients and (read := _read(model.parameters())) is not None:
            with compat.DisableTorchDispatch():
                self.log.loaded(*read, self._diagnoser.context.steps)

    def blame(self, fault: Finding, plan: Plan | None) -> Finding:
        """Return the aggregation's fault in place of one that it caused, or else the same fault."""
        models = list(plan.modules()) if plan is not None and self.log.has_clients else []
        untrained = models if self._progress_of(models) is None else []
        parameters = {id(parameter): parameter for model in untrained for parameter in model.parameters()}
        return self.log.blame(fault, *(_read(parameters.values()) or ()))

    def _progress_of(self, models: list[Module]) -> OptimizerProgress | None:
        own = {id(parameter) for model in models for parameter in model.parameters()}
        known = (*reversed(self._diagnoser.recent), *self._diagnoser.optimizers.values())
        return next((progress for progress in known if not own.isdisjoint(map(id, progress.parameters()))), None)


def _read(parameters: Iterable[Tensor | None]) -> tuple[int, Weights] | None:
    """Return the number of trained values and their `Weights`, unless some are sharded or of a special type."""
    with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
        trained = [parameter for parameter in parameters if parameter is not None and parameter.requires_grad]
        if not trained or not all(map(_is_plain, trained)):
            return None
        norm = math.hypot(*sorted(tensors.survey(trained).norms))
        sampled = trained[position_to_sample(trained)].detach()
        return sum(parameter.numel() for parameter in trained), Weights.of(norm, sampled)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Parameter, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and not tensor.is_meta and tensor.untyped_storage().nbytes() > 0
