"""Gives an RLlib learner a clip that is right for every finite gradient.

config.learners(learner_class=with_safe_clip(PPOTorchLearner))
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.torch_utils import clip_gradients
from torch import Tensor

from firstfault import _native
from firstfault._numeric import gradients as _gradients

__all__ = ["SafeClip", "with_safe_clip"]

Learner = TypeVar("Learner", bound=TorchLearner)


class SafeClip:
    """Goes before a TorchLearner among a class's bases. `grad_clip` and `grad_clip_by` mean what they did."""

    @staticmethod
    def _get_clip_function() -> Callable[..., Any]:
        return _clip

    @staticmethod
    def _get_global_norm_function() -> Callable[..., Any]:
        return _limited


def with_safe_clip(learner: type[Learner]) -> type[Learner]:
    """Return a subclass of this learner, such as PPOTorchLearner or your own, that has the safe clip."""
    if not isinstance(learner, type) or not issubclass(learner, TorchLearner):
        raise TypeError(f"with_safe_clip takes a subclass of TorchLearner, not {learner!r}")
    return learner if issubclass(learner, SafeClip) else type(f"Safe{learner.__name__}", (SafeClip, learner), {})


def _clip(gradients: dict[Any, Any], *, grad_clip: float | None = None, grad_clip_by: str = "value") -> Tensor | None:
    if grad_clip is None or grad_clip_by not in ("norm", "global_norm"):
        return clip_gradients(gradients, grad_clip=grad_clip, grad_clip_by=grad_clip_by)  # type: ignore[return-value]
    if grad_clip_by == "global_norm":
        return _limited(gradients.values(), grad_clip)
    for gradient in gradients.values():
        _limited([gradient], grad_clip)
    return None


def _limited(gradients: Iterable[Tensor | None], limit: float = float("inf")) -> Tensor:
    """Scale the gradients to the limit, and return the norm that they had. If one is not finite, none is changed."""
    present = [gradient for gradient in gradients if gradient is not None and gradient.numel()]
    with torch.no_grad():
        norm = _native.total_norm(_gradients.norms(present, 2.0, None), 2.0)
        if (factor := _native.clip_factor(norm, float(limit))) is not None:
            _gradients.scale(present, factor, None)
        return _gradients.norm_as_tensor(float(norm), present)
