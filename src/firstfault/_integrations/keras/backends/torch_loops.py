"""A Keras optimizer in a PyTorch loop of the program's own: a PyTorch optimizer stands for it, and takes its steps."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from firstfault import _native
from firstfault._base.source import Place
from firstfault._integrations import keras as adapter
from firstfault._integrations import torch as torch_adapter
from firstfault._integrations.keras.backends import torch_statistics
from firstfault._integrations.torch import tensors

_stand_ins: weakref.WeakKeyDictionary[Any, StandIn] = weakref.WeakKeyDictionary()


class StandIn(torch.optim.Optimizer):
    stands_in = True
    apply: Callable[[], object] | None = None

    def step(self) -> None:  # type: ignore[override]
        apply, self.apply = self.apply, None
        if apply is not None:
            apply()


def applying(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Gradients that are not in `.grad` are left to the tape, which sees a hand-written update."""

    def wrapper(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or (tape := _native.outermost_tape()) is None:
            return apply(self, grads, trainable_variables)
        step = torch_adapter.integration.steps()
        result = watched(self, grads, trainable_variables, tape)
        tape.pause()
        try:
            torch_statistics.after_update(step)
        finally:
            tape.resume()
        return result

    def watched(self: Any, grads: Any, trainable_variables: Any, tape: Any) -> Any:
        variables = list(
            getattr(self, "_trainable_variables", ()) if trainable_variables is None else trainable_variables
        )
        tape.pause()
        try:
            stand_in = tape.hooks.guarded(_stand_in, self, grads, variables)
            if stand_in is not None and hasattr(self, "inner_optimizer"):
                tape.scaled = True
                if tensors.any_bad(each for each in grads if each is not None):
                    tape.hooks.guarded(lambda: tape.hooks.steps.close(counts=False))
                    return apply(self, grads, variables)
            elif stand_in is not None and (_drops_clip(self, grads, variables) or torch_statistics.drops_step(grads)):
                return tape.hooks.guarded(tape.hooks.steps.drop, [each._value for each in variables])
        finally:
            tape.resume()
        if stand_in is None:
            return apply(self, grads, trainable_variables and variables)

        def update() -> None:
            apply(self, grads, variables)
            _note_state(stand_in, self, variables)

        stand_in.apply = update
        try:
            return stand_in.step()
        finally:
            stand_in.apply = None

    return wrapper


def _stand_in(optimizer: Any, grads: Any, variables: list[Any]) -> StandIn | None:
    weights = [getattr(each, "_value", None) for each in variables]
    if not isinstance(grads, list | tuple) or len(grads) != len(weights) or not weights:
        return None
    if not all(isinstance(each, torch.Tensor) and each.grad is grad for each, grad in zip(weights, grads, strict=True)):
        return None
    inner, found = getattr(optimizer, "inner_optimizer", optimizer), _stand_ins.get(optimizer)
    if found is None or list(map(id, found.param_groups[0]["params"])) != list(map(id, weights)):
        settings = {name: each for name, each in vars(inner).items() if name[0] != "_" and type(each) is float}
        found = _stand_ins[optimizer] = type(type(inner).__name__, (StandIn,), {})(weights, settings)
    found.param_groups[0]["lr"] = getattr(inner._learning_rate, "_value", math.nan)
    return found


def _note_state(stand_in: StandIn, optimizer: Any, variables: list[Any]) -> None:
    """Its variables are named after their weights, and are made in its first step."""
    for variable in () if stand_in.state else variables:
        prefix = variable.path.replace("/", "_") + "_"
        own = (each for each in optimizer.variables if each.name.startswith(prefix) and each.shape == variable.shape)
        stand_in.state[variable._value] = {each.name.removeprefix(prefix): each._value for each in own}


def _drops_clip(optimizer: Any, grads: Any, variables: list[Any]) -> bool:
    """True if the optimizer's own clip is about to overflow, and the step is to be dropped."""
    judge = adapter.judge
    is_stock = (optimizer.clipnorm or optimizer.global_clipnorm) and "_clip_gradients" not in vars(optimizer)
    if not is_stock or judge is None or judge.resting or optimizer.loss_scale_factor:
        return False
    with judge.guard():
        norms, first = tensors.survey(grads).norms, next(each for each in grads if each is not None)
        largest = max(norms) if optimizer.clipnorm else math.hypot(*norms)
        if any(map(math.isnan, norms)) or largest <= torch.finfo(first.dtype).max ** 0.5:
            return False
        from firstfault._integrations.keras.checks import clips

        named = [(each.path, norm) for each, norm in zip(variables, norms, strict=True)]
        finding = clips.finding_of(named, tensors.dtype_name(first), bool(optimizer.clipnorm), Place.here())
        finding.step, finding.confidence = torch_adapter.integration.steps(), "observed"
        return judge.sentence_state(finding, droppable=True)
    return False
