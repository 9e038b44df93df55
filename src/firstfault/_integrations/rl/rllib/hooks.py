"""The environments that RLlib's runners step, and the exceptions that Ray would take away before we saw them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from firstfault._diagnosis.environments.integration import EnvHooks
from firstfault._runtime import process

Function = Callable[..., Any]
post = EnvHooks("RLlib")


@functools.cache
def install() -> None:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    owner: Any
    for owner in (SyncVectorEnv, AsyncVectorEnv):
        owner.step, owner.reset = _watched(owner.step, resets=False), _watched(owner.reset, resets=True)
    for owner in (SingleAgentEnvRunner, MultiAgentEnvRunner):
        owner.sample = examined(owner.sample)


def examined(method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            process.examine(error)
            raise

    return wrapper


def _watched(method: Function, resets: bool) -> Function:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        actions = None if resets else args[0] if args else kwargs.get("actions", ())
        post.safely(lambda: post.lookout(self).before(actions))
        result = method(self, *args, **kwargs)
        post.safely(_after, self, result, resets)
        return result

    return wrapper


def _after(vector: Any, result: Any, resets: bool) -> None:
    lookout = post.lookout(vector)
    if (found := lookout.look(result[0], None if resets else result[1])) and post.session is not None:
        lookout.report(found, post.session)
    for index in () if resets else (result[2] | result[3]).nonzero()[0].tolist():
        lookout.ended(index, later="SAME" not in str(getattr(vector, "autoreset_mode", "")))
