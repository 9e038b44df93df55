"""Notices training that no watched `jit` call carries, so that such a run is not called healthy.

The hooks on compiled code run only when JAX compiles it or first calls it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from firstfault import _native
from firstfault._base import isolation
from firstfault._integrations.jax import arrays, compat, integration
from firstfault._integrations.jax.flow import Flows, Mark
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, patch

compat.hide_frames(__file__)

_AHEAD_OF_TIME = "a step that was compiled ahead of time"
_OUTSIDE = "a step under pmap, vmap or scan, or in a jit object that was copied or made earlier"
_EAGER = "steps that are not jitted, one of which gave a gradient that is not finite"

_guard = guard("JAX's steps outside jit", framework="jax")
_training: weakref.WeakSet[Any] = weakref.WeakSet()  # lowerings and executables that update weights


def install() -> None:
    """Patch the ways to run a step that pass no watched function."""
    patch(compat.pjit, "_pjit_call_impl_python", functools.partial(_then, _called))
    patch(compat.api, "_vjp3_bwd", functools.partial(_then, _differentiated))
    patch(compat.stages.Traced, "lower", functools.partial(_then, _lowered))
    patch(compat.stages.Lowered, "compile", functools.partial(_then, _compiled))
    patch(compat.stages.Compiled, "call", lambda call: staticmethod(_then(_called_compiled, call)))


def _then(after: Callable[..., None], original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if integration.watcher is not None:
            _guard.call(after, result, args, kwargs)
        return result

    return wrapper


def _updates_weights(jaxpr: Any) -> bool:
    """Return whether a result is an argument that has been moved along a gradient."""
    flows, given = Flows(jaxpr), [getattr(argument.aval, "shape", None) for argument in jaxpr.invars]
    return flows.has_backward and any(
        flow.direct >> at & 1 and shape == getattr(result.aval, "shape", ())
        for flow, result in zip(flows.results, jaxpr.outvars, strict=True)
        if flow.marks & Mark.GRADIENT
        for at, shape in enumerate(given)
    )


def _is_programs() -> bool:
    """Return whether this thread runs the program's own code, with no other integration watching it."""
    return integration.watcher is not None and not integration.watcher.is_busy and not isolation.is_diagnosing()


def _report(what: str, reason: str = "other") -> None:
    if integration.watcher is not None:
        integration.watcher.session.unwatched(what, reason, blind=True)


def _called(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not _native.note_jit_miss() and _is_programs() and _updates_weights(compat.opened(kwargs["jaxpr"])):
        _report(_OUTSIDE, "pmap")


def _lowered(lowered: Any, args: Any, kwargs: Any) -> None:
    if _is_programs() and _updates_weights(compat.opened(args[0].jaxpr)):
        _training.add(lowered._lowering)


def _compiled(compiled: Any, args: Any, kwargs: Any) -> None:
    if args[0]._lowering in _training:
        _training.add(compiled._executable)


def _called_compiled(_: Any, args: Any, kwargs: Any) -> None:
    """Report a compiled step at its first call. One that is compiled only to count its operations is never called."""
    if args[0].executable in _training:
        _report(_AHEAD_OF_TIME)


def _differentiated(result: Any, args: Any, kwargs: Any) -> None:
    """Report a gradient outside jit only if it is bad, as it may be for a saliency map."""
    leaves = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array) and arrays.is_float(leaf.dtype)]
    if not leaves or any(isinstance(leaf, compat.core.Tracer) for leaf in leaves):
        return
    if integration.local.listener is not None:
        integration.local.listener(leaves)
    elif _is_programs() and arrays.any_bad(leaves):
        _report(_EAGER)
