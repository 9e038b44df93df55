"""Tapes each call of a compiled function whole, with the backward passes and the steps that it makes."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from firstfault._integrations.torch import compiler
from firstfault._integrations.torch.hooks.wrapping import replace, untaped
from firstfault._native import compiled_tape, outermost_tape
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager


def install(tapes: TapeManager) -> None:
    """Patch the compiler and the exporters, whose own calls of the program's code are no training."""
    replace(torch, "compile", functools.partial(_compiling, tapes))
    replace(torch, "save load", untaped())
    replace(torch.fx.Tracer, "trace", untaped())
    replace(torch.export, "export", untaped())
    replace(torch.export, "export_for_training", untaped(), optional=True)  # neither in 2.4 nor in the newest
    replace(torch.jit, "trace trace_module _get_trace_graph", untaped(), optional=True)  # 2.16 has no TorchScript


def _compiling(tapes: TapeManager, compile_: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiled = untaped()(compile_)(*args, **kwargs)
        given = args[0] if args else kwargs.get("model")
        # A compiled module is taped as any other. With no function yet, the decorator comes back to torch.compile.
        if given is None or compiled is given or isinstance(compiled, Module | type):
            return compiled
        tapes.diagnoser.has_compiled = True
        return _taped(compiled)

    return wrapper


def _taped(compiled: Function) -> Function:
    compiler.intercept_backward()
    known: list[weakref.ref[Module]] | None = None

    @compiler.exempt
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal known
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return compiled(*args, **kwargs)
        checker = tape.hooks
        if known is None:  # not when it was compiled: a decorated function comes before its model
            known = list(map(weakref.ref, checker.guarded(compiler.models_of, compiled) or ()))
        models = [model for reference in known if (model := reference()) is not None]
        models += [arg for arg in (*args, *kwargs.values()) if issubclass(type(arg), Module)]
        result = tape.call_compiled(compiled, args, kwargs, models)
        if checker.compiled.weights:
            with tape.paused:
                checker.guarded(checker.compiled.returned)
        return result

    return functools.wraps(compiled)(wrapper)


def step(tapes: TapeManager, callback: object, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Check an optimizer's step between two graphs. Dynamo is off, and `callback` turns it on."""
    if compiler.is_rehearsing():
        return rehearse_step(args, kwargs)
    traced = functools.partial(compiler.under, callback, run)
    # Dynamo would trace the wrapper of a closure.
    if (tape := compiled_tape()) is None or any(map(callable, (*args[1:], *kwargs.values()))):
        tapes.nested_step()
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
