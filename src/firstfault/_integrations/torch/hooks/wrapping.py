"""Makes wrappers that only pass the call through inside a taped call, and inside the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from firstfault._integrations.torch.compiler import exempt
from firstfault._native import outermost_tape
from firstfault._runtime.patch import Function, patch

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker


def replace(owner: object, names: str, wrap: Callable[[Function], Function], *, optional: bool = False) -> None:
    """Patch each of these space-separated names with a wrapper whose own frame Dynamo never compiles."""
    for name in names.split():
        patch(owner, name, lambda original: exempt(wrap(original)), optional=optional)


def untaped(then: Callable[[ThreadChecker, Any], object] | None = None) -> Callable[[Function], Function]:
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


def flushing(original: Function) -> Function:
    """Wrap a function so that the deferred checks are made before it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (tape := outermost_tape()) is not None and tape.hooks.diagnoser.behind:
            with tape.paused:
                tape.hooks.guarded(tape.hooks.diagnoser.flush)
        return original(*args, **kwargs)

    return wrapper


def taped_whole(original: Function) -> Function:
    """Wrap a function so that a call is one entry of the tape, whatever it calls in turn."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            return original(*args, **kwargs)
        return tape.call(original, args, kwargs)

    return wrapper
