"""Where the adapter reaches into JAX: the making of jitted functions, and files opened for writing."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import jax
import jax.dlpack
from jax._src import pjit, traceback_util

from firstfault._base import source
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.jax import arrays, jitted
from firstfault._integrations.jax.jitted import Jitted
from firstfault._integrations.jax.watcher import Watcher

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

traceback_util.register_exclusion(__file__)

_OWN = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_ON_THE_WAY = ("jit", "pjit", "<lambda>", "reraise_with_filtered_traceback")
_replaced: list[tuple[dict[str, Any], str, object, object]] = []


def install(session: Session) -> None:
    _replace(vars(pjit), "make_jit", _watching(pjit.make_jit))
    _replace(vars(jax), "device_put", _noting_borrowers(jax.device_put))
    _replace(vars(jax.dlpack), "from_dlpack", borrowed.noting(jax.dlpack.from_dlpack))
    for namespace, name, function in list(_made_earlier()):
        _replace(namespace, name, Jitted(function))
    jitted.watcher = Watcher(session, _hear_saves)
    _hook_process()


def remove() -> None:
    watcher, jitted.watcher = jitted.watcher, None
    while _replaced:
        namespace, name, original, replacement = _replaced.pop()
        if namespace.get(name) is replacement:
            namespace[name] = original
    if watcher is not None:
        watcher.finish()


def _replace(namespace: dict[str, Any], name: str, replacement: object) -> None:
    _replaced.append((namespace, name, namespace[name], replacement))
    namespace[name] = replacement


def _watching(make_jit: Callable[..., Any]) -> Callable[..., Any]:
    """Every way to `jax.jit` leads here, also a name that was imported before the watching began."""

    @functools.wraps(make_jit)
    def make_watched(*args: Any, **kwargs: Any) -> Any:
        function = make_jit(*args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(_OWN):
            if frame.f_code.co_name not in _ON_THE_WAY:
                return function
            frame = frame.f_back
        return Jitted(function)

    return make_watched


def _noting_borrowers(device_put: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(device_put)
    def put(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = device_put(x, *args, **kwargs)
        with contextlib.suppress(Exception):  # not every kind of array gives its address
            for array, given in zip(jax.tree.leaves(result), jax.tree.leaves(x), strict=True):
                if arrays.shares_memory(array, given):
                    borrowed.note(array)
        return result

    return put


def _made_earlier() -> Iterator[tuple[dict[str, Any], str, Any]]:
    """In a notebook the step is jitted in one cell, and the `watch` block is in another."""
    frames = [frame.f_globals for frame in source.users_frames(sys._getframe())]
    modules = [vars(each) for each in list(sys.modules.values()) if type(each) is type(sys)]
    own = [each for each in modules if isinstance(file := each.get("__file__"), str) and source.is_users(file)]
    for namespace in {id(each): each for each in (*frames, *own)}.values():
        for name, value in list(namespace.items()):
            home = namespace
            if str(type(value).__module__).startswith("flax.nnx") and "jitted_fn" in getattr(value, "__dict__", ()):
                home, name, value = vars(value), "jitted_fn", value.jitted_fn
            is_jitted = type(value).__name__ == "PjitFunction" and hasattr(value, "_jit_info")  # a copy has lost it
            if is_jitted and not str(getattr(value, "__module__", "")).startswith("jax."):
                yield home, name, value


@functools.cache
def _hook_process() -> None:
    atexit.register(_at_exit)  # the session's own may come after JAX has shut its devices down
    os.register_at_fork(after_in_child=_after_fork)


def _at_exit() -> None:
    if jitted.watcher is not None:
        jitted.watcher.finish()


def _after_fork() -> None:
    """The parent's arrays cannot be read here: the threads that compute them are gone."""
    if jitted.watcher is not None:
        jitted.watcher = Watcher(jitted.watcher.session, _hear_saves)


def _hear_saves() -> None:
    _hear_files()
    if hasattr(orbax := sys.modules.get("orbax.checkpoint"), "AsyncCheckpointer"):
        _hear_orbax(orbax)


@functools.cache
def _hear_orbax(orbax: Any) -> None:
    """It writes on threads of its own."""

    def heard(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def save_after_check(*args: Any, **kwargs: Any) -> Any:
            if jitted.watcher is not None:
                jitted.watcher.saving()
            return save(*args, **kwargs)

        return save_after_check

    for owner in (orbax.Checkpointer, orbax.AsyncCheckpointer):
        owner.save = heard(owner.save)


@functools.cache
def _hear_files() -> None:
    """To save a checkpoint is to open a file or make a folder, which is heard before an older file is emptied."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
        elif event != "os.mkdir":
            return
        if jitted.watcher is not None and "__pycache__" not in str(arguments[0]):
            jitted.watcher.saving()

    sys.addaudithook(audit)
