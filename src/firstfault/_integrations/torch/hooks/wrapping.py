"""Wrappers that step aside inside a taped call, and inside the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from firstfault._integrations.torch.compiler import exempt
from firstfault._native import outermost_tape

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

Function = Callable[..., Any]


def replace(owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
    """What a version of PyTorch lacks needs no wrapping."""
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(exempt(wrap(original))))


def untaped(then: Callable[[Sentinel, Any], object] | None = None) -> Callable[[Function], Function]:
    """Runs a function with the tape paused. `then` is called after it with its first argument, still paused."""

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (tape := outermost_tape()) is None:
                return original(*args, **kwargs)
            tape.pause()
            try:
                result = original(*args, **kwargs)
                if then is not None and tape.hooks is not None:
                    tape.hooks.safely(then, tape.hooks, args[0] if args else None)
                return result
            finally:
                tape.resume()

        return wrapper

    return wrap


def settled(original: Function) -> Function:
    """For what saves, replaces or frees the weights: no check of theirs may be left for later."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (tape := outermost_tape()) is not None and tape.hooks.judge.behind:
            tape.pause()
            try:
                tape.hooks.safely(tape.hooks.judge.settle)
            finally:
                tape.resume()
        return original(*args, **kwargs)

    return wrapper


def taped_whole(original: Function) -> Function:
    """Makes a call one entry of the tape, whatever it calls in turn."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return original(*args, **kwargs)
        return tape.call(original, args, kwargs)

    return wrapper
