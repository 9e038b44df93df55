"""A learner turns NaN gradients into 0 and infinite ones into 3.4e38 before its optimizer, and so we, can see them."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from firstfault._integrations.rl.rllib.hooks import Function, examined
from firstfault._integrations.torch import tensors
from firstfault._native import outermost_tape

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel


@functools.cache
def install() -> None:
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.core.learner.torch.torch_learner import TorchLearner

    owner: Any = TorchLearner
    owner.apply_gradients = _checked(owner.apply_gradients)
    owner = Learner  # Ray pickles an actor's methods, which works only if each is where its name says
    owner.update = examined(owner.update)


def _checked(apply: Function) -> Function:
    @functools.wraps(apply)
    def wrapper(self: Any, gradients_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if (tape := outermost_tape()) is not None and getattr(self, "_grad_scalers", None) is None:
            tape.pause()
            try:
                if tape.hooks.safely(_is_dropped, tape.hooks, self, gradients_dict):
                    return None
            finally:
                tape.resume()
        return apply(self, gradients_dict, *args, **kwargs)

    return wrapper


def _is_dropped(sentinel: Sentinel, learner: Any, gradients: dict[Any, Any]) -> bool:
    judge = sentinel.judge
    if judge.resting or not math.isnan(tensors.survey(gradients.values()).largest):
        return False
    parameters = list(learner._params.values())
    if (case := sentinel.gradients.case(parameters)) is None:
        return False
    if dropped := judge.convict(judge.diagnose(case), droppable=True):
        sentinel.steps.drop(parameters)
    return dropped
