"""Defines what `jax.jit` returns to a watched program."""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any

from firstfault._integrations.jax import compat, integration
from firstfault._integrations.jax.compat import config, core

if TYPE_CHECKING:
    from firstfault._integrations.jax.steps import Step

compat.hide_frames(__file__)


class Jitted:
    """Acts as JAX's own jitted function, and passes its calls through the watcher."""

    __slots__ = ("__dict__", "__weakref__", "_firstfault_function", "_firstfault_steps")

    def __init__(self, function: Any) -> None:
        self._firstfault_function = function
        self._firstfault_steps: dict[object, Step | None] = {}
        self.__dict__ = function.__dict__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, current = self._firstfault_function, integration.watcher
        if current is None or not core.trace_state_clean() or config.disable_jit.value:
            return function(*args, **kwargs)
        begun = current.before(function, self._firstfault_steps, args, kwargs)
        return current.after(begun, function(*args, **kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_firstfault_function"), name)

    def __dir__(self) -> list[str]:
        return dir(self._firstfault_function)

    def __repr__(self) -> str:
        return repr(self._firstfault_function)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._firstfault_function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle JAX's own object, as whoever loads it may not have firstfault."""
        return self._firstfault_function.__reduce_ex__(protocol)

    # Spelled out, because `isinstance(f, jax.stages.Wrapped)` does not ask `__getattr__` from Python 3.12 on.
    lower = property(operator.attrgetter("_firstfault_function.lower"))
    trace = property(operator.attrgetter("_firstfault_function.trace"))

    def clear_cache(self) -> None:
        """Forget the function's steps along with JAX's compiled code."""
        self._firstfault_steps.clear()
        self._firstfault_function.clear_cache()
