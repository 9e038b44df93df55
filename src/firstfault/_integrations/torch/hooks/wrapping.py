"""Makes wrappers that only pass the call through inside a taped call, and inside the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from firstfault._integrations.torch.compiler import exempt, under
from firstfault._native import outermost_tape
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

Wrap = Callable[[Function], Function]


def replace(owner: object, names: str, wrap: Wrap, *, optional: bool = False) -> None:
    """Patch each of these space-separated names with a wrapper whose own frame Dynamo never compiles."""
    for name in names.split():
        patch(owner, name, lambda original: exempt(wrap(original)), optional=optional)


def untaped(then: Callable[[ThreadChecker, Any], object] | None = None) -> Wrap:
    """Return a wrapper that pauses the tape. It calls `then` afterwards with the first argument, still paused."""

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (tape := outermost_tape()) is None:
                return original(*args, **kwargs)
            with tape.paused:
                result = original(*args, **kwargs)
                if then is not None and tape.hooks is not None:
                    tape.hooks.guarded(then, tape.hooks, args[0] if args else None)
                return result

        return wrapper

    return wrap


def around(guarding: guard, before: Function | None = None, after: Function | None = None) -> Wrap:
    """Return a wrapper that also gives a call's arguments to these functions, inside a guard and with Dynamo off."""

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if before is not None and not is_dynamo_compiling():
                under(None, guarding.call, before, *args, **kwargs)
            result = original(*args, **kwargs)
            if after is not None and not is_dynamo_compiling():
                under(None, guarding.call, after, *args, **kwargs)
            return result

        return wrapper

    return wrap


def taped_whole(original: Function) -> Function:
    """Wrap a function so that a call is one entry of the tape, whatever it calls in turn."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return original(*args, **kwargs)
        return tape.call(original, args, kwargs)

    return wrapper
