"""The arguments that the user's modules were made with, so that a replay can run an edited `__init__`."""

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

from firstfault._base import source
from firstfault._integrations.torch import compiler
from firstfault._integrations.torch.hooks.wrapping import Function, replace

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter

_PLAIN = (type(None), int, float, complex, str, enum.Enum, pathlib.PurePath, torch.dtype, torch.device, torch.Size)
_MOST_VALUES = 512


class _Weak(weakref.ref[Any]):
    """Unlike a reference that the program itself passed."""


@dataclass
class Construction:
    owner: weakref.ref[Module]
    values: dict[str, Any]  # by parameter, defaults included
    file: str  # of the call
    line: int

    def arguments(self) -> dict[str, Any]:
        """Raises ReferenceError if one of them no longer exists."""
        return dict(_mapped(self.values, _alive))


_made: dict[int, Construction] = {}


def install(adapter: Adapter) -> None:
    replace(Module, "__init__", functools.partial(_noting, adapter))


def construction_of(module: Module) -> Construction | None:
    return _made.get(id(module))


def _noting(adapter: Adapter, initialise: Function) -> Function:
    def wrapper(self: Module, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if not is_dynamo_compiling() and compiler.callback() is None and adapter.context.enabled:
            try:  # noqa: SIM105
                _note(self)
            except Exception:  # without it, a replay says that it cannot try an edit of this constructor
                pass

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
        return type(value)([_mapped(each, change) for each in value])
    if type(value) is dict:
        return {key: _mapped(each, change) for key, each in value.items()}
    if type(value) is types.SimpleNamespace:
        return types.SimpleNamespace(**_mapped(vars(value), change))
    return change(value)


def _kept(value: Any, _: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if not _is_settings(value):
        return _Weak(value)
    twin = object.__new__(type(value))
    vars(twin).update(_mapped(vars(value), lambda each: each))
    return twin


def _is_settings(value: Any) -> bool:
    """A small object of plain values, such as `Config(width=8)`, which the program often does not keep."""
    kind = type(value)
    if not (hasattr(kind, "__dataclass_fields__") or kind.__name__ == "Namespace") or hasattr(kind, "__del__"):
        return False
    parts = [each if type(each) in (tuple, list) else [each] for each in vars(value).values()]
    return sum(map(len, parts)) <= _MOST_VALUES and all(isinstance(each, _PLAIN) for part in parts for each in part)


def _alive(value: Any) -> Any:
    if not isinstance(value, _Weak):
        return value
    if (target := value()) is None:
        raise ReferenceError
    return target
