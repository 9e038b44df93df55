"""Compiled functions: each call is taped whole, and so are the backward passes and the steps that it makes."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from firstfault._integrations.torch import compiler
from firstfault._native import compiled_tape, outermost_tape

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter
    from firstfault._integrations.torch.hooks.wrapping import Function


def taped(compiled: Function) -> Function:
    compiler.on_backward = _backward
    compiler.intercept_backward()
    known: list[weakref.ref[Module]] | None = None

    @compiler.exempt
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal known
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return compiled(*args, **kwargs)
        sentinel = tape.hooks
        if known is None:  # not when it was compiled: a decorated function comes before its model
            known = list(map(weakref.ref, sentinel.safely(compiler.models_of, compiled) or ()))
        models = [model for each in known if (model := each()) is not None]
        models += [each for each in (*args, *kwargs.values()) if issubclass(type(each), Module)]
        result = tape.call_compiled(compiled, args, kwargs, models)
        if sentinel.compiled.weights:
            tape.pause()
            try:
                sentinel.safely(sentinel.compiled.returned)
            finally:
                tape.resume()
        return result

    return functools.wraps(compiled)(wrapper)


def step(adapter: Adapter, callback: object, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An optimizer's step between two graphs. Dynamo is off, and `callback` turns it on."""
    if compiler.is_rehearsing():
        return rehearse_step(args, kwargs)
    traced = functools.partial(compiler.under, callback, run)
    # Dynamo would trace the wrapper of a closure.
    if (tape := compiled_tape()) is None or any(map(callable, (*args[1:], *kwargs.values()))):
        adapter.nested_step()
        if tape is not None:
            tape.hooks.compiled.hides_steps = True
        return traced(*args, **kwargs)
    tape.gradients_written = True  # for all we know: a clip is a part of the graph
    return tape.step(traced, args, kwargs)


def rehearse_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stand in for an optimizer's step in a replay: run its closure, and leave the weights alone."""
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    with torch.enable_grad():
        return closure() if callable(closure) else None


def _backward(run: Function, losses: tuple[Tensor, ...], gradients: Any, *options: Any) -> Any:
    if (tape := compiled_tape()) is None:
        return run()
    sentinel = tape.hooks
    if tape.alert:
        sentinel.safely(sentinel.compiled.before_backward)
    kwargs = {"create_graph": options[1], "inputs": options[2] or None}
    result = tape.backward_inside(lambda *_, **__: run(), torch.autograd.backward, (losses, gradients), kwargs)
    if not sentinel.context.has_optimizer or sentinel.compiled.hides_steps:
        sentinel.safely(sentinel.compiled.after_backward)
    return result
