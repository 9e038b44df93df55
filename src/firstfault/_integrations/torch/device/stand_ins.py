"""Makes gradients for a step whose own are gone, so that it can be checked as it would have been at the time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.plan import Sign

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

Norms = Sequence[float | None]  # None for a parameter that had no gradient


def gradients_of(parameters: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Return the gradients, and the positions of the parameters that have one."""
    gradients = {at: gradient for at, parameter in enumerate(parameters) if (gradient := parameter.grad) is not None}
    return list(gradients.values()), list(gradients)


def spread(values: list[float], positions: list[int], count: int) -> list[float | None]:
    """Return a list of `count` norms with these values at these positions, and None elsewhere."""
    return list(map(dict(zip(positions, values, strict=True)).get, range(count)))


def as_surveyed(norms: Norms) -> list[float]:
    """Return norms as the engine gives them: NaN for a tensor that is not finite, and 0 for none."""
    return [math.nan if norm == math.inf else norm or 0.0 for norm in norms]


def number(value: float) -> Tensor:
    """Return a tensor on the host in place of a loss or an output that has been read."""
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Copy an optimizer's groups, which a scheduler is about to change, if need be in place."""
    groups = [dict(group) for group in optimizer.param_groups]
    for group in groups:
        if isinstance(group.get("lr"), Tensor):
            group["lr"] = group["lr"].clone()
    return groups


@contextlib.contextmanager
def gradients_like(parameters: list[Tensor], norms: Norms, known: Sequence[Tensor | None] = ()) -> Iterator[None]:
    """Give each parameter a gradient of this norm for a while: the `known` one scaled, or one value repeated."""
    present = [parameter.grad for parameter in parameters]
    try:
        for parameter, norm, direction in zip(parameters, norms, known or [None] * len(parameters), strict=True):
            parameter.grad = None if norm is None else _with_norm(parameter, norm, direction)
        yield
    finally:
        for parameter, gradient in zip(parameters, present, strict=True):
            parameter.grad = gradient


def replayed_gradients(checker: ThreadChecker, parameters: list[Tensor]) -> list[Tensor | None]:
    """Return the gradients of the backward passes on the tape, before any clip. Empty if there is no replay."""
    from firstfault._integrations.torch.diagnose.replay import Replay

    found: list[Tensor | None] = []

    class Keeping(Replay):
        """Keeps the gradients that the replay ends with."""

        def _look(self, last: list[Tensor]) -> None:
            found.extend(parameter.grad for parameter in parameters)

    for plan in checker.plans(Sign.GRADIENT, checker.gradients.passes(), parameters=parameters):
        checker.diagnoser.isolated(lambda plan=plan: iter([Keeping(plan, naming=False, places=False).run().present]))  # type: ignore[misc]
    return found


def _with_norm(parameter: Tensor, norm: float, direction: Tensor | None) -> Tensor:
    if direction is not None and (own := tensors.norms_of([direction])[0]) > 0:
        return direction if math.isclose(own, norm, rel_tol=1e-6) else direction * (norm / own)
    value = torch.tensor(norm / math.sqrt(max(parameter.numel(), 1)), dtype=torch.float64, device=parameter.device)
    if type(parameter) not in (Tensor, torch.nn.Parameter):  # a sharded parameter takes only a gradient of its kind
        return torch.full_like(parameter, float(value))
    return value.to(getattr(parameter, "grad_dtype", None) or parameter.dtype).expand(parameter.shape)
