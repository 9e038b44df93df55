"""Watches what RLlib hides from PyTorch's integration: its environments, its bad gradients and its exceptions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from typing import TYPE_CHECKING, Any

from firstfault._base.catalogue import Message
from firstfault._diagnosis.environments.integration import EnvIntegration
from firstfault._integrations.rl import compat
from firstfault._integrations.torch import tensors
from firstfault._native import Tape, outermost_tape
from firstfault._runtime import process
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._runtime.session import Session


class RLlibIntegration(EnvIntegration):
    """Patches RLlib's runners and learners, and Gymnasium's vectors."""

    minimum_version, tested_version = "2.31", "2.61"

    def install(self, session: Session) -> None:
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
        from ray.rllib.core.learner.learner import Learner
        from ray.rllib.core.learner.torch.torch_learner import TorchLearner
        from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        for vector in (SyncVectorEnv, AsyncVectorEnv):
            patch(vector, "step", functools.partial(_monitored, resets=False))
            patch(vector, "reset", functools.partial(_monitored, resets=True))
        patch(SingleAgentEnvRunner, "sample", _examined)
        patch(MultiAgentEnvRunner, "sample", _examined)
        patch(TorchLearner, "apply_gradients", _checked)
        for name in compat.update_methods(Learner):
            patch(Learner, name, _examined)  # Ray can pickle an actor's method only if it is where its name says

    def trace_back(self, finding: Finding) -> Finding:
        if finding.code != "FF0601" or not any(f"{os.sep}rllib{os.sep}" in frame.file for frame in finding.stack[:1]):
            return super().trace_back(finding)
        finding = dataclasses.replace(finding).reword(Message("environments.rllib_clip", clip=finding.message))
        if (clip := finding.stack[0]) != finding.location:
            finding.notes = [*finding.notes, f"the clip is RLlib's {clip.function}, at {clip.file}:{clip.line}"]
        return finding


integration = RLlibIntegration("RLlib", "rllib")


def _examined(method: Function) -> Function:
    """Wrap an actor's method, to look for a fault behind its exception before Ray sends that away."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            process.examine(error)
            raise

    return wrapper


def _monitored(method: Function, resets: bool) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        actions = None if resets else args[0] if args else kwargs.get("actions", ())
        integration.guarded(lambda: integration.monitor(self).before(actions))
        result = method(self, *args, **kwargs)
        integration.guarded(_after, self, result, resets)
        return result

    return wrapper


def _after(vector: Any, result: Any, resets: bool) -> None:
    monitor = integration.monitor(vector)
    for bad in filter(monitor.is_new, monitor.look(result[0], None if resets else result[1])):
        monitor.trace(bad)
        bad.store(integration.session)
    for index in () if resets else (result[2] | result[3]).nonzero()[0].tolist():
        monitor.ended(index, later=compat.resets_in_next_step(vector))


def _checked(apply: Function) -> Function:
    """Wrap `apply_gradients`, which turns NaN into 0 and an infinity into 3.4e38 before the optimizer sees them."""

    def wrapper(self: Any, gradients_dict: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if (tape := outermost_tape()) is not None and getattr(self, "_grad_scalers", None) is None:
                with tape.paused:
                    if tape.hooks.guarded(_is_dropped, tape.hooks, self, gradients_dict):
                        return None
                    tape.hooks.guarded(_hide_zeroing, tape, apply, self, undo)
            return apply(self, gradients_dict, *args, **kwargs)

    return wrapper


def _hide_zeroing(tape: Tape, apply: Function, learner: Any, undo: contextlib.ExitStack) -> None:
    """Keep PyTorch's checks from taking a `zero_grad` just before the update for a step that has been discarded."""

    def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        with tape.paused:
            type(optimizer).zero_grad(optimizer, *args, **kwargs)

    for optimizer in compat.optimizers_that_are_zeroed(apply, learner):
        if "zero_grad" not in vars(optimizer):
            optimizer.zero_grad = functools.partial(zero_grad, optimizer)
            undo.callback(delattr, optimizer, "zero_grad")


def _is_dropped(checker: ThreadChecker, learner: Any, gradients: dict[Any, Any]) -> bool:
    diagnoser = checker.diagnoser
    if diagnoser.is_quiet or not math.isnan(tensors.survey(gradients.values()).largest):
        return False
    parameters = list(learner._params.values())
    if (anomaly := checker.gradients.anomaly(parameters)) is None:
        return False
    if dropped := diagnoser.handle(diagnoser.diagnose(anomaly), droppable=True):
        checker.steps.drop(parameters)
    return dropped
