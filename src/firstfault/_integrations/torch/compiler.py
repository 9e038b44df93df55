"""Finds what torch.compile hides: the models behind a function, and the backward passes and steps between its graphs.

Dynamo traces our wrappers as calls that only pass through. Where a graph ends at one, it runs as plain Python, with
Dynamo still waiting for the next frame: so the wrapper's frame is exempt, and Dynamo is off for all that it calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from firstfault._base import source
from firstfault._integrations.torch.compat import eval_frame
from firstfault._native import compiled_tape
from firstfault._runtime.patch import patch

Function = TypeVar("Function", bound=Callable[..., Any])

set_callback = eval_frame.set_eval_frame
_MOST_OBJECTS = 256
_replay = threading.local()


def exempt(function: Function) -> Function:
    """Keep Dynamo from compiling the function's own frame. It can still be traced as a part of another."""
    if inspect.isfunction(function):
        if hasattr(eval_frame, "set_code_exec_strategy"):
            strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
            eval_frame.set_code_exec_strategy(function.__code__, strategy)
        else:
            eval_frame.skip_code(function.__code__)
    return function


@exempt
def _callback_by_exchange() -> object:
    set_callback(before := set_callback(None))
    return before


# Not None inside a compiled function.
callback: Callable[[], object] = getattr(eval_frame, "get_eval_frame_callback", _callback_by_exchange)


@exempt
def under(given: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with this as Dynamo's callback. None turns Dynamo off."""
    before = set_callback(given)
    try:
        return function(*args, **kwargs)
    finally:
        set_callback(before)


def is_compiled(target: object) -> bool:
    """Return whether a function, or any part of a module, is compiled."""
    if isinstance(target, Module):
        return any("_orig_mod" in part._modules or "_compiled_call_impl" in vars(part) for part in target.modules())
    return hasattr(target, "_torchdynamo_orig_callable")


def models_of(function: object) -> list[Module]:
    """Return the modules that a function reaches through its object, its closure, its globals and other functions."""
    found: list[Module] = []
    waiting, seen = [function], set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(item := waiting.pop(0)) not in seen:
            seen.add(id(item))
            if issubclass(type(item), Module):
                found.append(item)  # type: ignore[arg-type]
            else:
                waiting += _reached_by(item)
    return found


def _reached_by(item: Any) -> Iterable[object]:
    if type(item) is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if inspect.ismethod(item):
        owner = item.__self__
        attributes = () if isinstance(owner, Module) else getattr(owner, "__dict__", {}).values()
        return [owner, item.__func__, *attributes]
    if not inspect.isfunction(item):
        return ()
    if not source.is_users(item.__code__.co_filename):
        return [vars(item).get("_torchdynamo_orig_callable") or vars(item).get("__wrapped__")]
    reached = [item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__]
    for cell in item.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not bound yet
            reached.append(cell.cell_contents)
    return reached


class _Reached(BaseException):
    """Leaves a function at its backward pass, with the losses."""


def is_rehearsing() -> bool:
    """Return whether this thread is inside `rehearsed`."""
    return getattr(_replay, "passes_left", None) is not None


@contextlib.contextmanager
def rehearsed(until_backward: int) -> Iterator[list[Any]]:
    """Leave out the block's backward passes and steps. End it at this pass, if any, and give that pass's losses."""
    intercept_backward()
    losses: list[Any] = []
    _replay.passes_left = until_backward
    try:
        yield losses
    except _Reached as reached:
        losses += reached.args[0]
    finally:
        _replay.passes_left = None


@functools.cache
def intercept_backward() -> None:
    """Patch the call of autograd's engine, which lies beneath anything that Dynamo traces or knows by name."""
    patch(torch.autograd, "_engine_run_backward", _intercepting)


def _intercepting(run: Callable[..., Any]) -> Callable[..., Any]:
    @exempt
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            if (passes_left := getattr(_replay, "passes_left", None)) is not None:
                _replay.passes_left -= 1
                if passes_left == 1:
                    raise _Reached(args[0])
                return ()
            if (tape := compiled_tape()) is not None:
                traced = functools.partial(under, callback(), run, *args, **kwargs)
                return under(None, tape.hooks.compiled.backward, traced, *args)
        return run(*args, **kwargs)

    return run_backward
