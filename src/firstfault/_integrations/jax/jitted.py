"""Defines what `jax.jit` returns to a watched program."""

from __future__ import annotations

import operator
import types
import weakref
from typing import Any

from firstfault import _native
from firstfault._integrations.jax import compat

compat.hide_frames(__file__)

_forms: weakref.WeakKeyDictionary[Any, dict[object, _native.JitForms]] = weakref.WeakKeyDictionary()


class Jitted(_native.JitProxy):
    """Acts as JAX's own jitted function. Its base passes each call through the watcher."""

    def __init__(self, function: Any) -> None:
        super().__init__(function, _forms_of(function))
        self.__dict__ = function.__dict__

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
        self._firstfault_forms.clear()
        self._firstfault_function.clear_cache()


def _forms_of(function: Any) -> _native.JitForms:
    """Return what is known of a function's calls. One that is jitted anew for each call is not learnt anew."""
    info = function._jit_info
    try:
        known = _forms.setdefault(function._fun, {})
    except TypeError:  # it has no hash, or no weak references
        known = {}
    key = info.static_argnums, info.static_argnames, info.donate_argnums, info.donate_argnames
    return known.get(key) or known.setdefault(key, _native.JitForms(info))
