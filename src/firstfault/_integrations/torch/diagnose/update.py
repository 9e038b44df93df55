"""Runs an optimizer's step again, on a copy of the one parameter that it damaged."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.explainer import explainer_of
from firstfault._integrations.torch.diagnose.replay import recorded
from firstfault._integrations.torch.names import Names


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Return the optimizer's group that has this parameter."""
    return next(group for group in optimizer.param_groups if any(member is parameter for member in group["params"]))


def evidence_of(optimizer: Optimizer, parameter: Tensor, name: str) -> dict[str, Any]:
    """Return what the cause rules need to know of the optimizer."""
    settings = {
        key: float(value)
        for key, value in group_of(optimizer, parameter).items()
        if type(value) is not bool and (isinstance(value, int | float) or getattr(value, "shape", None) == ())
    }
    return {"phase": "optimizer", "optimizer": type(optimizer).__name__, "settings": settings, "tensor": name}


def as_bad_trial_point(optimizer: Optimizer, parameter: Tensor, name: str, last_loss: object) -> Message:
    """Explain weights that an optimizer's own arithmetic spoiled between two evaluations of its closure."""
    evidence = evidence_of(optimizer, parameter, name)
    explanation = tensors.already_bad(parameter, "parameter", evidence.pop("tensor"), **evidence)
    if explanation.code != "FF0403":
        return explanation
    is_number = isinstance(last_loss, float) or (isinstance(last_loss, Tensor) and last_loss.numel() == 1)
    loss = float(last_loss.detach() if isinstance(last_loss, Tensor) else last_loss) if is_number else 0.0  # type: ignore[arg-type]
    is_huge = not abs(loss) < torch.finfo(parameter.dtype).max ** 0.25
    facts = {"optimizer": type(optimizer).__name__, "tensor": name, "dtype": tensors.dtype_name(parameter)}
    return Message("torch_origins.trial_point", loss=loss if is_huge else None, **facts)


def rerun_update(optimizer: Optimizer, parameter: Tensor, name: str, names: Names) -> Iterator[Finding]:
    """Yield the finding that the update gives. The old weights and state are gone, so bad entries are replaced."""
    stand_in = torch.nn.Parameter(tensors.sanitized(parameter))
    stand_in.grad = None if parameter.grad is None else parameter.grad.clone()
    alone = object.__new__(type(optimizer))
    vars(alone).update({key: {} if key.endswith("_hooks") else value for key, value in vars(optimizer).items()})
    alone.param_groups = [{**group_of(optimizer, parameter), "params": [stand_in]}]
    alone.state = copy.copy(optimizer.state)
    alone.state.clear()
    alone.state[stand_in] = {key: _finite(value) for key, value in optimizer.state.get(parameter, {}).items()}
    step = inspect.unwrap(type(optimizer).step, stop=lambda layer: not getattr(layer, "hooked", False))
    with recorded(step, alone) as (recorder, _):
        if (explainer := explainer_of(recorder, [stand_in], names)) is not None and explainer.bad_input is None:
            yield explainer.finding(name, **evidence_of(optimizer, parameter, name))


def _finite(value: Any) -> Any:
    return value.nan_to_num(0, 0, 0) if isinstance(value, Tensor) else copy.deepcopy(value)
