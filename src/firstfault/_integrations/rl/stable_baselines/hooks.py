"""Each layer of a VecEnv. A bad value is that of the innermost layer to give it, if the outermost still gives it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from firstfault._diagnosis.environments import bad_values
from firstfault._diagnosis.environments.bad_values import REWARD, BadEnvValue
from firstfault._diagnosis.environments.integration import EnvHooks
from firstfault._diagnosis.environments.monitor import EnvMonitor

Function = Callable[..., Any]
post = EnvHooks("Stable-Baselines3")


class _Call(threading.local):
    depth = 0
    origins: tuple[tuple[Any, BadEnvValue], ...] = ()  # of the bad values that the layer below gave, with their layers


_call = _Call()


@functools.cache
def install() -> None:
    from stable_baselines3.common.vec_env import VecEnv, subproc_vec_env

    _hook(VecEnv)
    VecEnv.__init_subclass__ = classmethod(_subclassing)  # type: ignore[method-assign, assignment]
    subproc_vec_env._worker = _working(subproc_vec_env._worker)


def _subclassing(cls: type[Any], /, **options: Any) -> None:
    from stable_baselines3.common.vec_env import VecEnv

    super(VecEnv, cls).__init_subclass__(**options)
    _hook(cls)


def _hook(cls: type[Any]) -> None:
    for name in ("step_wait", "reset"):
        if callable(method := vars(cls).get(name)) and not getattr(method, "__isabstractmethod__", False):
            setattr(cls, name, _watched(method, resets=name == "reset"))
    for subclass in cls.__subclasses__():
        _hook(subclass)


def _watched(method: Function, resets: bool) -> Function:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass that calls its base's method is one layer.
        if getattr(type(self), "reset" if resets else "step_wait") is not wrapper:
            return method(self, *args, **kwargs)
        return _run(self, functools.partial(method, self, *args, **kwargs), resets)

    return wrapper


def _run(vector: Any, method: Function, resets: bool) -> Any:
    """Apart from the wrapper, which cloudpickle takes along with a class of the program's."""
    post.safely(_before, vector, resets)
    _call.depth += 1
    try:
        result = method()
    finally:
        _call.depth -= 1
    post.safely(_after, vector, result, resets)
    return result


def _before(vector: Any, resets: bool) -> None:
    _call.origins = ()
    post.lookout(vector).before(None if resets else vars(vector).get("actions", ()))


def _after(vector: Any, result: Any, resets: bool) -> None:
    lookout = post.lookout(vector)
    observations, rewards, dones, infos = (result, None, None, ()) if resets else result
    found = lookout.look((), rewards)
    for index in () if dones is None else dones.nonzero()[0].tolist():
        found += lookout.look(infos[index].get("terminal_observation"), only=index)
        lookout.ended(index)
    found += lookout.look(observations)
    _call.origins = tuple(_origin_of(each, _call.origins) or (vector, each) for each in found)
    if _call.depth == 0 and post.session is not None:
        origins, _call.origins = _call.origins, ()
        for each, (layer, origin) in zip(found, origins, strict=True):
            # A wrapper that stacks frames or keeps statistics repeats an earlier value, in other features.
            maker, is_first = post.lookout(layer), lookout.is_first(each)
            if (is_first or "venv" not in vars(layer) or maker.has_made(origin)) and maker.is_new(origin):
                _trace(layer, origin)
                origin.store(post.session)


def _origin_of(sighting: BadEnvValue, below: tuple[tuple[Any, BadEnvValue], ...]) -> tuple[Any, BadEnvValue] | None:
    alike = [pair for pair in below if (pair[1].part == REWARD) == (sighting.part == REWARD)]
    return max(alike, key=lambda pair: (pair[1].part == sighting.part, pair[1].index == sighting.index), default=None)


def _trace(layer: Any, sighting: BadEnvValue) -> None:
    if (workers := vars(layer).get("processes")) is None or sighting.index is None or post.session is None:
        post.lookout(layer).trace(sighting)
        return
    for told in bad_values.stored_in(post.session.folder):
        if (told.pid, told.part, told.step) == (workers[sighting.index].pid, sighting.part, sighting.step):
            sighting.name, sighting.stack, sighting.complaint = told.name, told.stack, told.complaint


def _working(work: Function) -> Function:
    @functools.wraps(work)
    def wrapper(remote: Any, parent: Any, maker: Any, *args: Any) -> Any:
        make = maker.var
        watched = _Connection(remote)
        maker.var = lambda: watched.serve(make())
        return work(watched, parent, maker, *args)

    return wrapper


class _Connection:
    """A worker's end of its pipe, through which each command and result passes. Only the worker can find the line."""

    def __init__(self, remote: Any) -> None:
        self._remote, self._command = remote, ""
        self._lookout: EnvMonitor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._remote, name)

    def serve(self, env: Any) -> Any:
        self._lookout = post.safely(EnvMonitor, "", [env])
        return env

    def recv(self) -> Any:
        self._command, data = message = self._remote.recv()
        if self._lookout is not None and self._command in ("step", "reset"):
            post.safely(self._lookout.before, [data] if self._command == "step" else None)
        return message

    def send(self, result: Any) -> None:
        if self._lookout is not None and self._command in ("step", "reset"):
            post.safely(self._look, self._lookout, result)
        self._remote.send(result)

    def _look(self, lookout: EnvMonitor, result: Any) -> None:
        found = []
        if self._command == "step":
            found = lookout.look(result[3].get("terminal_observation", ()), result[1], only=0)
            if result[2]:
                lookout.ended(0)
        for sighting in filter(lookout.is_new, [*found, *lookout.look(result[0], only=0)]):
            lookout.trace(sighting)
            sighting.index = None
            if post.session is not None:
                sighting.store(post.session)
