"""Checks batch norms' moving statistics in a PyTorch loop of the program's own, where they are not buffers."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations import keras as adapter
from firstfault._integrations import torch as torch_adapter
from firstfault._integrations.keras import hooks
from firstfault._integrations.torch import tensors
from firstfault._native import Explanation

if TYPE_CHECKING:
    from firstfault._integrations.keras.diagnoser import Diagnoser


class _Local(threading.local):
    def __init__(self) -> None:
        # The layers that have trained since the last update, with their earlier statistics under `skip`.
        self.trained: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self.skips = 0  # of the session, before the first of them
        self.judge: Callable[[], Diagnoser | None] = lambda: None  # a weak reference to the one that they trained under


_local = _Local()


def noting(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `BatchNormalization.call`, so that the next update checks the layer."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and kwargs.get("training") and (judge := adapter.judge) is not None:
            with judge.guard():
                if _local.judge() is not judge:  # a stop has left layers behind
                    _local.trained.clear()
                    _local.judge = weakref.ref(judge)
                if not hooks.is_in_fit() and self not in _local.trained:
                    _local.skips = _local.skips if _local.trained else judge.session.skips
                    kept = _statistics(self) if judge.session.policy == "skip" else ()
                    _local.trained[self] = [each._value.detach().clone() for each in kept]
        return call(self, *args, **kwargs)

    return wrapper


def drops_step(gradients: Any) -> bool:
    """Judge the statistics before an update, and return whether to drop it. A bad gradient is diagnosed first."""
    if (
        (judge := adapter.judge) is None
        or judge.resting
        or isolation.is_diagnosing()
        or judge.session.skips > _local.skips
    ):
        return False
    with judge.guard():
        if (found := _first_invalid()) is None or tensors.any_bad(each for each in gradients if each is not None):
            return False
        return _report(judge, found, torch_adapter.integration.steps())
    return False


def after_update(step: int | None) -> None:
    """Put the statistics back if the step was dropped. `step` counts the updates before it."""
    if (judge := adapter.judge) is not None and not judge.resting and not isolation.is_diagnosing():
        with judge.guard():
            if judge.session.skips > _local.skips or ((found := _first_invalid()) and _report(judge, found, step)):
                for layer, earlier in _local.trained.items():
                    for variable, values in zip(_statistics(layer), earlier, strict=False):
                        variable._value.data.copy_(values)
    _local.trained.clear()


def _statistics(layer: Any) -> list[Any]:
    return [layer.moving_mean, layer.moving_variance]


def _first_invalid() -> tuple[str, Explanation] | None:
    variables = [each for layer in _local.trained for each in _statistics(layer)]
    if (
        _local.judge() is not adapter.judge
        or not variables
        or not any(map(math.isnan, tensors.survey(each._value for each in variables).norms))
    ):
        return None
    judged = (
        (each.path, _native.check_state(each.path, tensors.stats_of(each._value), "finite")) for each in variables
    )
    return next(((name, invalid) for name, invalid in judged if invalid is not None), None)


def _report(judge: Diagnoser, found: tuple[str, Explanation], step: int | None) -> bool:
    finding = finding_of(found[1], "silent", "observed", Place.here(), phase="state", step=step, tensor=found[0])
    is_dropped = judge.sentence_state(finding, droppable=True)
    if not is_dropped:
        _local.trained.clear()
    return is_dropped
