"""Patches the making of jitted functions and of arrays that borrow memory, and notices when files are saved."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import jax.dlpack

from firstfault import _native
from firstfault._base import debug, source
from firstfault._integrations.jax import compat, integration, unseen
from firstfault._integrations.jax.jitted import Jitted
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, Undo, patch, when_imported

compat.hide_frames(__file__)

_OWN = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_ON_THE_WAY = ("jit", "pjit", "<lambda>", "reraise_with_filtered_traceback")

_guard = guard("a jitted function", blind=True, framework="jax")


def install() -> None:
    """Add the hooks that stay for the life of the process."""
    unseen.install()
    # The session's own handler may come after JAX has shut its devices down.
    atexit.register(lambda: integration.watcher.finish() if integration.watcher else None)


def watch_jit() -> Iterator[Undo]:
    """Have `jax.jit` return watched functions, and wrap those that the program has already. Yield how to undo it."""
    yield patch(compat.pjit, "make_jit", _watching)
    yield patch(jax, "device_put", _noting_borrowers)
    yield patch(compat.api, "device_put", _noting_borrowers)  # by which `jnp.asarray` may share NumPy's memory
    yield patch(jax.dlpack, "from_dlpack", _noting_borrower)
    for namespace, name, function in list(_made_earlier()):
        namespace[name] = watched = Jitted(function)
        yield functools.partial(_unwrap, namespace, name, watched)


@functools.cache
def watch_saves() -> None:
    """Have the pending steps checked before any save. The audit hook has a cost, so this waits for the first step."""
    _native.check_jax_before_saves()
    when_imported("orbax.checkpoint", _watch_orbax)


def _unwrap(namespace: dict[str, Any], name: str, watched: Jitted) -> None:
    if namespace.get(name) is watched:
        namespace[name] = watched._firstfault_function


def _watching(make_jit: Function) -> Function:
    """Wrap the function that every way to `jax.jit` leads to. What JAX or firstfault jits for itself is left alone."""

    def make_watched(*args: Any, **kwargs: Any) -> Any:
        function = make_jit(*args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(_OWN):
            if frame.f_code.co_name not in _ON_THE_WAY:
                return function
            frame = frame.f_back
        return _guard.call(Jitted, function) or function

    return make_watched


def _noting_borrowers(device_put: Function) -> Function:
    def put(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = device_put(x, *args, **kwargs)
        with debug.tolerate():  # not every kind of array gives its address
            _native.note_jax_borrowers(result, x)
        return result

    return put


def _noting_borrower(from_dlpack: Function) -> Function:
    def borrow(*args: Any, **kwargs: Any) -> Any:
        _native.note_jax_borrower(array := from_dlpack(*args, **kwargs))
        return array

    return borrow


def _made_earlier() -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield the program's jitted functions. A notebook may jit its step in a cell before the `watch` block."""
    frames = [frame.f_globals for frame in source.users_frames(sys._getframe())]
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
    own = [space for space in modules if isinstance(file := space.get("__file__"), str) and source.is_users(file)]
    for namespace in {id(space): space for space in (*frames, *own)}.values():
        for name, value in list(namespace.items()):
            home = namespace
            if str(type(value).__module__).startswith("flax.nnx") and "jitted_fn" in getattr(value, "__dict__", ()):
                home, name, value = vars(value), "jitted_fn", value.jitted_fn
            is_jitted = type(value).__name__ == "PjitFunction" and hasattr(value, "_jit_info")  # a copy has lost it
            if is_jitted and not str(getattr(value, "__module__", "")).startswith("jax."):
                yield home, name, value


def _watch_orbax(orbax: Any) -> None:
    """Patch Orbax's `save`, which opens its files on other threads."""

    def checking(save: Function) -> Function:
        def save_after_check(*args: Any, **kwargs: Any) -> Any:
            if integration.watcher is not None:
                integration.watcher.before_save()
            return save(*args, **kwargs)

        return save_after_check

    patch(orbax.Checkpointer, "save", checking)
    patch(orbax.AsyncCheckpointer, "save", checking)
