"""Watches each layer of a Stable-Baselines3 VecEnv.

A bad value belongs to the innermost layer that gives it, and counts only if the outermost still gives it.
"""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, Any

from firstfault._diagnosis.environments import bad_values
from firstfault._diagnosis.environments.bad_values import REWARD, BadEnvValue
from firstfault._diagnosis.environments.integration import EnvIntegration
from firstfault._diagnosis.environments.monitor import EnvMonitor
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class _Call(threading.local):
    """Holds one thread's call through the layers."""

    depth = 0
    origins: tuple[tuple[Any, BadEnvValue], ...] = ()  # of the bad values that the layer below gave, with their layers


class StableBaselinesIntegration(EnvIntegration):
    """Patches every subclass of VecEnv, and the workers of SubprocVecEnv."""

    minimum_version, tested_version = "2.0", "2.9"
    call = _Call()

    def install(self, session: Session) -> None:
        from stable_baselines3.common.vec_env import VecEnv, subproc_vec_env

        _hook(VecEnv)
        patch(VecEnv, "__init_subclass__", lambda _: classmethod(_subclassing))
        patch(subproc_vec_env, "_worker", _working)


integration = StableBaselinesIntegration("Stable-Baselines3", "stable_baselines3")


def _subclassing(cls: type[Any], /, **options: Any) -> None:
    from stable_baselines3.common.vec_env import VecEnv

    super(VecEnv, cls).__init_subclass__(**options)
    _hook(cls)


def _hook(cls: type[Any]) -> None:
    for name in ("step_wait", "reset"):
        if callable(method := vars(cls).get(name)) and not getattr(method, "__isabstractmethod__", False):
            patch(cls, name, functools.partial(_monitored, resets=name == "reset"))
    for subclass in cls.__subclasses__():
        _hook(subclass)


def _monitored(method: Function, resets: bool) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass that calls its base's method is one layer.
        if getattr(type(self), "reset" if resets else "step_wait") is not wrapper:
            return method(self, *args, **kwargs)
        return _run(self, functools.partial(method, self, *args, **kwargs), resets)

    return wrapper


def _run(vector: Any, method: Function, resets: bool) -> Any:
    """Step or reset one layer. It is not in the wrapper, which cloudpickle takes along with a program's class."""
    integration.guarded(_before, vector, resets)
    integration.call.depth += 1
    try:
        result = method()
    finally:
        integration.call.depth -= 1
    integration.guarded(_after, vector, result, resets)
    return result


def _before(vector: Any, resets: bool) -> None:
    integration.call.origins = ()
    integration.monitor(vector).before(None if resets else vars(vector).get("actions", ()))


def _after(vector: Any, result: Any, resets: bool) -> None:
    monitor = integration.monitor(vector)
    observations, rewards, dones, infos = (result, None, None, ()) if resets else result
    found = monitor.look((), rewards)
    for index in () if dones is None else dones.nonzero()[0].tolist():
        found += monitor.look(infos[index].get("terminal_observation"), only=index)
        monitor.ended(index)
    found += monitor.look(observations)
    integration.call.origins = tuple(_origin_of(bad, integration.call.origins) or (vector, bad) for bad in found)
    if integration.call.depth == 0:
        origins, integration.call.origins = integration.call.origins, ()
        for bad, (layer, origin) in zip(found, origins, strict=True):
            # A wrapper that stacks frames or keeps statistics repeats an earlier value, in other features.
            maker, is_first = integration.monitor(layer), monitor.is_first(bad)
            if (is_first or "venv" not in vars(layer) or maker.has_made(origin)) and maker.is_new(origin):
                _trace(layer, origin)
                origin.store(integration.session)


def _origin_of(bad: BadEnvValue, below: tuple[tuple[Any, BadEnvValue], ...]) -> tuple[Any, BadEnvValue] | None:
    alike = [pair for pair in below if (pair[1].part == REWARD) == (bad.part == REWARD)]
    return max(alike, key=lambda pair: (pair[1].part == bad.part, pair[1].index == bad.index), default=None)


def _trace(layer: Any, bad: BadEnvValue) -> None:
    if (workers := vars(layer).get("processes")) is None or bad.index is None or integration.session is None:
        integration.monitor(layer).trace(bad)
        return
    for described in bad_values.stored_in(integration.session.folder):
        if (described.pid, described.part, described.step) == (workers[bad.index].pid, bad.part, bad.step):
            bad.name, bad.stack, bad.complaint = described.name, described.stack, described.complaint


def _working(work: Function) -> Function:
    def wrapper(remote: Any, parent: Any, maker: Any, *args: Any) -> Any:
        make = maker.var
        watched = _Connection(remote)
        maker.var = lambda: watched.serve(make())
        return work(watched, parent, maker, *args)

    return wrapper


class _Connection:
    """Wraps a worker's end of its pipe, to see each command and result. Only the worker can find the line."""

    def __init__(self, remote: Any) -> None:
        self._remote, self._command = remote, ""
        self._monitor: EnvMonitor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._remote, name)

    def serve(self, env: Any) -> Any:
        self._monitor = integration.guarded(EnvMonitor, "", [env])
        return env

    def recv(self) -> Any:
        self._command, data = message = self._remote.recv()
        if self._monitor is not None and self._command in ("step", "reset"):
            integration.guarded(self._monitor.before, [data] if self._command == "step" else None)
        return message

    def send(self, result: Any) -> None:
        if self._monitor is not None and self._command in ("step", "reset"):
            integration.guarded(self._look, self._monitor, result)
        self._remote.send(result)

    def _look(self, monitor: EnvMonitor, result: Any) -> None:
        found = []
        if self._command == "step":
            found = monitor.look(result[3].get("terminal_observation", ()), result[1], only=0)
            if result[2]:
                monitor.ended(0)
        for bad in filter(monitor.is_new, [*found, *monitor.look(result[0], only=0)]):
            monitor.trace(bad)
            bad.index = None
            bad.store(integration.session)
