"""Measures all that a step without a gate must know before it is made, for one wait."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from firstfault import _native

Stamps = dict[int, tuple[int, int]]


@dataclass
class AwaitedGradients:
    """What has been read before a step."""

    survey: _native.Survey  # of the optimizer's gradients
    are_others_finite: bool  # those of the optimizers whose steps would be dropped with this one
    found_inf: bool  # a GradScaler has turned the step off


class ClippedGradients:
    """Remembers the norms that a clip has waited for. It cannot make them larger, so its step need not wait again."""

    def __init__(self, parameters: list[Tensor], survey: _native.Survey) -> None:
        is_ordinary = math.isfinite(sum(survey.norms)) and not survey.near_overflow
        self._norms = dict(zip(map(id, parameters), survey.norms, strict=True)) if is_ordinary else {}
        self._stamps: Stamps = {}

    def clipped(self, parameters: list[Tensor]) -> None:
        """Note the gradients as the clip has left them."""
        self._stamps = _stamps(parameters) if self._norms else {}

    def norms_of(self, parameters: list[Tensor]) -> dict[int, float]:
        """Return the norms by position, for the gradients that have not changed since."""
        same = {key for key, stamp in _stamps(parameters).items() if self._stamps.get(key) == stamp}
        return {at: self._norms[id(parameter)] for at, parameter in enumerate(parameters) if id(parameter) in same}


def _stamps(parameters: Iterable[Tensor]) -> Stamps:
    return {id(p): (id(gradient), gradient._version) for p in parameters if (gradient := p.grad) is not None}
