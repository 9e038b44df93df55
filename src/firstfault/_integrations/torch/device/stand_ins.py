"""Gradients for a step whose own are gone, so that its checks can be made as they would have been at the time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.plan import Sign

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

Norms = Sequence[float | None]  # None for a parameter that had no gradient


def gradients_of(parameters: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """With the positions of the parameters that have one."""
    gradients = [each.grad for each in parameters]
    return [each for each in gradients if each is not None], [at for at, g in enumerate(gradients) if g is not None]


def spread(values: list[float], positions: list[int], count: int) -> list[float | None]:
    norms: list[float | None] = [None] * count
    for position, value in zip(positions, values, strict=True):
        norms[position] = value
    return norms


@contextlib.contextmanager
def gradients_like(parameters: list[Tensor], norms: Norms, known: Sequence[Tensor | None] = ()) -> Iterator[None]:
    """Each has its measured norm. Unless its direction is `known`, it is one value repeated, and takes no memory."""
    present = [each.grad for each in parameters]
    try:
        for each, norm, direction in zip(parameters, norms, known or [None] * len(parameters), strict=True):
            each.grad = None if norm is None else _with_norm(each, norm, direction)
        yield
    finally:
        for each, gradient in zip(parameters, present, strict=True):
            each.grad = gradient


def replayed_gradients(sentinel: Sentinel, parameters: list[Tensor]) -> list[Tensor | None]:
    """Those of the backward passes on the tape, before any clip. Empty if they cannot be run again."""
    from firstfault._integrations.torch.diagnose.replay import Replay

    found: list[Tensor | None] = []

    class Keeping(Replay):
        def _look(self, last: list[Tensor]) -> None:
            found.extend(each.grad for each in parameters)

    for plan in sentinel.plans(Sign.GRADIENT, sentinel.gradients.passes()):
        plan.parameters = parameters
        sentinel.judge.apart(lambda plan=plan: iter([Keeping(plan, naming=False, places=False).run().present]))  # type: ignore[misc]
    return found


def _with_norm(parameter: Tensor, norm: float, direction: Tensor | None) -> Tensor:
    if direction is not None and (own := tensors.norms_of([direction])[0]) > 0:
        return direction if math.isclose(own, norm, rel_tol=1e-6) else direction * (norm / own)
    value = torch.tensor(norm / math.sqrt(max(parameter.numel(), 1)), dtype=torch.float64, device=parameter.device)
    return value.to(getattr(parameter, "grad_dtype", None) or parameter.dtype).expand(parameter.shape)
