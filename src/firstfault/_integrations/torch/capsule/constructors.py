"""Records the arguments that the user's modules are made with, so that a replay can run an edited `__init__`."""

from __future__ import annotations

import enum
import functools
import inspect
import pathlib
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from firstfault._base import debug, source
from firstfault._integrations.torch import compiler
from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager

_PLAIN = (type(None), int, float, complex, str, enum.Enum, pathlib.PurePath, torch.dtype, torch.device, torch.Size)
_MOST_VALUES = 512


class _Weak(weakref.ref[Any]):
    """A weak reference of ours, as opposed to one that the program passed."""


@dataclass
class Construction:
    """One call of a module's constructor."""

    owner: weakref.ref[Module]
    values: dict[str, Any]  # by parameter, defaults included
    file: str  # of the call
    line: int

    def arguments(self) -> dict[str, Any]:
        """Return the arguments. Raise ReferenceError if one of them no longer exists."""
        return dict(_mapped(self.values, _alive))


_made: dict[int, Construction] = {}


def install(tapes: TapeManager) -> None:
    """Patch `Module.__init__`."""
    replace(Module, "__init__", functools.partial(_noting, tapes))


def construction_of(module: Module) -> Construction | None:
    """Return the call that made a module, if it was recorded."""
    return _made.get(id(module))


def _noting(tapes: TapeManager, initialise: Function) -> Function:
    def wrapper(self: Module, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if not is_dynamo_compiling() and compiler.callback() is None and tapes.context.enabled:
            with debug.tolerate():  # without the arguments, a replay says that it cannot try an edit of `__init__`
                _note(self)

    return wrapper


def _note(module: Module) -> None:
    code = getattr(inspect.unwrap(type(module).__init__), "__code__", None)
    if code is None or not source.is_users(code.co_filename):
        return
    if "locals" in code.co_names or "vars" in code.co_names:
        return  # reading a frame's variables would change the dictionary that these return
    frame: Any = sys._getframe(2)
    while frame.f_code is not code:
        frame = frame.f_back
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    variables = frame.f_locals
    (_, constructed), *values = [(name, variables[name]) for name in code.co_varnames[:count]]
    if type(variables) is dict and sys.gettrace() is None:
        variables.clear()  # before Python 3.13 this is a snapshot, which would keep alive what the constructor deletes
    if constructed is not module:
        return
    room = iter(range(_MOST_VALUES))
    kept = _mapped(dict(values), lambda value: _kept(value, next(room)))
    owner = weakref.ref(module, functools.partial(_made.pop, id(module)))
    _made[id(module)] = Construction(owner, kept, frame.f_back.f_code.co_filename, frame.f_back.f_lineno)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(item, change) for item in value])
    if type(value) is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) is types.SimpleNamespace:
        return types.SimpleNamespace(**_mapped(vars(value), change))
    return change(value)


def _kept(value: Any, _: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if not _is_settings(value):
        return _Weak(value)
    copied = object.__new__(type(value))
    vars(copied).update(_mapped(vars(value), lambda item: item))
    return copied


def _is_settings(value: Any) -> bool:
    """Return whether this is a small object of plain values, such as `Config(width=8)`, which is often dropped."""
    kind = type(value)
    if not (hasattr(kind, "__dataclass_fields__") or kind.__name__ == "Namespace") or hasattr(kind, "__del__"):
        return False
    parts = [v if type(v) in (tuple, list) else [v] for v in vars(value).values()]
    return sum(map(len, parts)) <= _MOST_VALUES and all(isinstance(v, _PLAIN) for part in parts for v in part)


def _alive(value: Any) -> Any:
    if not isinstance(value, _Weak):
        return value
    if (target := value()) is None:
        raise ReferenceError
    return target
