"""Notices training that no watched `jit` call carries, so that such a run is not called healthy.

The hooks on compiled code run only when JAX compiles it or first calls it.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jax._src import api, core, pjit, source_info_util, stages, traceback_util

from firstfault._base import isolation
from firstfault._integrations.jax import arrays, jitted
from firstfault._integrations.jax.flow import Flows, Mark

source_info_util.register_exclusion(__file__)
traceback_util.register_exclusion(__file__)

Function = Callable[..., Any]
_AHEAD_OF_TIME = "a step that was compiled ahead of time"
_OUTSIDE = "a step under pmap, vmap or scan, or in a jit object that was copied or made earlier"
_EAGER = "steps that are not jitted, one of which gave a gradient that is not finite"

_training: weakref.WeakSet[Any] = weakref.WeakSet()  # lowerings and executables that update weights


class _Local(threading.local):
    listener: Callable[[list[Any]], None] | None = None  # is given the gradients of each backward pass outside jit


local = _Local()


@functools.cache
def install() -> None:
    """Add the hooks. They stay, and do nothing without a watcher."""
    for owner, name, after in (
        (pjit, "_pjit_call_impl_python", _called),
        (api, "_vjp3_bwd", _differentiated),
        (stages.Traced, "lower", _lowered),
        (stages.Lowered, "compile", _compiled),
        (stages.Compiled, "call", _called_compiled),
    ):
        if (original := getattr(owner, name, None)) is not None:
            wrapper = _followed_by(original, after)
            setattr(owner, name, staticmethod(wrapper) if isinstance(vars(owner)[name], staticmethod) else wrapper)


def updates_weights(jaxpr: Any) -> bool:
    """Return whether a result is an argument that has been moved along a gradient."""
    flows, given = Flows(jaxpr), [getattr(each.aval, "shape", None) for each in jaxpr.invars]
    return flows.has_backward and any(
        flow.direct >> at & 1 and shape == getattr(result.aval, "shape", ())
        for flow, result in zip(flows.results, jaxpr.outvars, strict=True)
        if flow.marks & Mark.GRADIENT
        for at, shape in enumerate(given)
    )


def _followed_by(original: Function, after: Callable[..., None]) -> Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (watcher := jitted.watcher) is not None:
            try:
                after(result, args, kwargs)
            except Exception as failure:
                watcher.session.failed("JAX's steps outside jit", failure)
        return result

    return wrapper


def _is_programs() -> bool:
    """Return whether this thread runs the program's own code, with nobody else watching it."""
    return jitted.watcher is not None and not jitted.watcher.is_busy and not isolation.is_diagnosing()


def _is_in_watched_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is jitted.Jitted.__call__.__code__ and "begun" in frame.f_locals:
            return True
        frame = frame.f_back
    return False


def _report(what: str) -> None:
    if jitted.watcher is not None:
        jitted.watcher.session.unwatched(what, blind=True)


def _called(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _is_programs() and not _is_in_watched_call() and updates_weights(kwargs["jaxpr"].jaxpr):
        _report(_OUTSIDE)


def _lowered(lowered: Any, args: Any, kwargs: Any) -> None:
    if _is_programs() and updates_weights(args[0].jaxpr.jaxpr):
        _training.add(lowered._lowering)


def _compiled(compiled: Any, args: Any, kwargs: Any) -> None:
    if args[0]._lowering in _training:
        _training.add(compiled._executable)


def _called_compiled(_: Any, args: Any, kwargs: Any) -> None:
    """A step that is compiled only to count its operations is never called."""
    if args[0].executable in _training:
        _report(_AHEAD_OF_TIME)


def _differentiated(result: Any, args: Any, kwargs: Any) -> None:
    """A gradient outside jit may be for a saliency map, so only a bad one casts doubt on the run."""
    leaves = [each for each in jax.tree.leaves(result) if isinstance(each, jax.Array) and arrays.is_float(each.dtype)]
    if not leaves or any(isinstance(each, core.Tracer) for each in leaves):
        return
    if local.listener is not None:
        local.listener(leaves)
    elif _is_programs() and arrays.any_bad(leaves):
        _report(_EAGER)
