"""What torch.compile hides: the models behind a function, and the backward passes and steps between its graphs.

Dynamo traces our wrappers as calls that only pass through. Where a graph ends at one, it runs as plain Python, with
Dynamo still waiting for the next frame: so the wrapper's frame is exempt, and Dynamo is off for all that it calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module

from firstfault._base import source
from firstfault._native import compiled_tape

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
set_callback = _frames.set_eval_frame
_MOST_OBJECTS = 256
_replay = threading.local()


def exempt(function: Function) -> Function:
    """Its own frame is never compiled. It can still be traced as a part of another."""
    if inspect.isfunction(function):
        if hasattr(_frames, "set_code_exec_strategy"):
            strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
            _frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            _frames.skip_code(function.__code__)
    return function


@exempt
def _callback_by_exchange() -> object:
    set_callback(before := set_callback(None))
    return before


# Not None inside a compiled function.
callback: Callable[[], object] = getattr(_frames, "get_eval_frame_callback", _callback_by_exchange)


@exempt
def under(given: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with this as Dynamo's callback. None turns Dynamo off."""
    before = set_callback(given)
    try:
        return function(*args, **kwargs)
    finally:
        set_callback(before)


def is_compiled(target: object) -> bool:
    if isinstance(target, Module):
        return any("_orig_mod" in each._modules or "_compiled_call_impl" in vars(each) for each in target.modules())
    return hasattr(target, "_torchdynamo_orig_callable")


def models_of(function: object) -> list[Module]:
    """Those that it can reach through its object, its closure, the globals that it names and the functions there."""
    found: list[Module] = []
    waiting, seen = [function], set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.pop(0)) not in seen:
            seen.add(id(each))
            if issubclass(type(each), Module):
                found.append(each)  # type: ignore[arg-type]
            else:
                waiting += _reached_by(each)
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


@dataclass
class _Rehearsal:
    passes_left: int


class _Reached(BaseException):
    """Leaves a function at its backward pass, with the losses."""


def is_rehearsing() -> bool:
    return getattr(_replay, "now", None) is not None


@contextlib.contextmanager
def rehearsed(until_backward: int) -> Iterator[list[Any]]:
    """Leaves out the backward passes and steps in the block, and ends it at this pass, if any, giving its losses."""
    intercept_backward()
    losses: list[Any] = []
    _replay.now = _Rehearsal(until_backward)
    try:
        yield losses
    except _Reached as reached:
        losses += reached.args[0]
    finally:
        _replay.now = None


# Given the engine's function and its arguments, for a backward pass inside a compiled function.
on_backward: Callable[..., Any] | None = None


@functools.cache
def intercept_backward() -> None:
    """This is beneath anything that Dynamo traces or knows by name."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @exempt
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            if (rehearsal := getattr(_replay, "now", None)) is not None:
                rehearsal.passes_left -= 1
                if rehearsal.passes_left == 0:
                    raise _Reached(args[0])
                return ()
            if on_backward is not None and compiled_tape() is not None:
                return under(None, on_backward, functools.partial(under, callback(), run, *args, **kwargs), *args)
        return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined]
