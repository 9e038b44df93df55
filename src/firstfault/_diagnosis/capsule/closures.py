"""Packs and unpacks programs that are made of closures and NumPy's arrays, as those for JAX and Keras are.

A function with no name in its module is stored as its code and its cells, and keeps that module's globals. If it is
the user's, a replay gives it the code that the file now has.
"""

from __future__ import annotations

import ast
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from firstfault._base import source
from firstfault._diagnosis.capsule import packing, unpacking
from firstfault._diagnosis.capsule.arrays import is_numeric
from firstfault._diagnosis.capsule.collector import SPARE_BYTES
from firstfault._diagnosis.capsule.definitions import Source, is_literal

_DESCRIPTION = ("__name__", "__qualname__", "__module__")
Route = list[tuple[str, int]]  # to nested code: each name, and its position among those of that name


class Packer(packing.Packer):
    """Adds closures, arrays and plain objects. It drops a large attribute that no code in `ran` mentions."""

    def __init__(self, ran: Collection[types.CodeType]) -> None:
        super().__init__()
        self._mentioned = {name for code in ran for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
        self._earlier: dict[int, np.ndarray] = {}  # the values to store for a tensor, by its id

    def standing_for(self, held: Any, values: np.ndarray) -> Any:
        """Return the tensor to pack so that a variable which holds `held` is stored with these earlier values."""
        self._earlier[id(held)] = values
        return held

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if kind in (np.ndarray, np.memmap) and is_numeric(value.dtype):
            return self._share(value, self._numpy)
        if (found := super()._reference(value, kind)) is None and _is_plain_object(value):
            return self._share(value, self._object)
        return found

    def _callable(self, value: Any) -> tuple[Any, ...] | None:
        frozen = len(self.by_value)
        match found := super()._callable(value):
            case ("name", module, name):
                named = unpacking.member(sys.modules[module], name)
                depth = next(at for at, layer in enumerate(_layers(named)) if layer is value)
                return ("unwrapped", module, name, depth) if depth else found
        if found is None and type(value) is types.FunctionType and packing.has_home(value.__globals__):
            del self.by_value[frozen:]
            return self._share(value, self._function)
        return found

    def _numpy(self, array: np.ndarray) -> dict[str, Any]:
        return {"sort": "numpy", "part": self._part(array)}

    def _function(self, function: types.FunctionType) -> dict[str, Any]:
        code, module = function.__code__, function.__globals__["__name__"]
        is_frozen = code.co_name == "<lambda>" and source.is_users(code.co_filename)
        self.by_value.append(function.__qualname__ if is_frozen else f"{module}.{code.co_name.strip('<>')}")
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        return {
            "sort": "function",
            "module": module,
            "code": self.pack(code),
            "cells": self._state(self.variables(function, packing.cells_of(function))),
            "defaults": self._state(self.variables(function, defaults | (function.__kwdefaults__ or {}))),
            **self._state({**vars(function), **{name: getattr(function, name) for name in _DESCRIPTION}}),
        }

    def _object(self, value: Any) -> dict[str, Any]:
        state = self.attributes(value)
        return {"sort": "object", "class": self.pack(type(value)), **self._lean_state(state, state)}

    def _lean_state(self, attributes: dict[str, Any], doubtful: Collection[str]) -> dict[str, Any]:
        """Pack attributes. Those of `doubtful` that the step does not mention are kept only if they are small."""
        spare = [name for name in doubtful if name not in self._mentioned]
        entry = self._state({name: value for name, value in attributes.items() if name not in spare})
        for name in spare:
            packed = self.try_pack({name: attributes[name]}, SPARE_BYTES)
            entry["state" if packed else "absent"].append(packed or name)
        return entry


class Unpacker(unpacking.Unpacker):
    """Makes closures again, with the code that the user's files have now."""

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("unwrapped", module, name, depth):
                return list(_layers(self._find(module, name)))[: depth + 1][-1]
        return super()._resolve(reference)

    def _numpy(self, number: int, entry: dict[str, Any]) -> None:
        self.made[number] = self._arrays.get(entry["part"])

    def _function(self, number: int, entry: dict[str, Any]) -> None:
        if entry["module"] == "firstfault.optax":  # its stored code would call private helpers that may be gone
            max_norm = self._state(entry["cells"]).get("max_norm")
            clip = self._find(entry["module"], "clip_by_global_norm")(1 if max_norm is None else max_norm)
            self.made[number] = clip.init if max_norm is None else clip.update
            return
        home = vars(self._find(entry["module"], ""))
        code, literals = self._current(entry["module"], self.unpack(entry["code"]))
        cells = {name: types.CellType() for name in code.co_freevars}
        function = self.made[number] = types.FunctionType(code, home, closure=tuple(cells.values()))
        for name, value in self._state(entry).items():
            setattr(function, name, value)
        defaults = self._state(entry["defaults"]) | literals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        function.__defaults__ = tuple(defaults[name] for name in names[: code.co_argcount] if name in defaults)
        function.__kwdefaults__ = {name: defaults[name] for name in names[code.co_argcount :] if name in defaults}
        for name, value in self._state(entry["cells"]).items():
            if name in cells:
                cells[name].cell_contents = value

    def _current(self, module: str, stored: types.CodeType) -> tuple[types.CodeType, dict[str, Any]]:
        """Return the code that has replaced the stored code, and the literal defaults that it has."""
        if (old := self._program.recorded.get(module)) is None:
            return stored, {}
        new, start = self._program.sources[module], (stored.co_name, stored.co_firstlineno)
        alike = [(route, code) for route, code in _nested(old.code) if (code.co_name, code.co_firstlineno) == start]
        route = alike[0][0] if len(alike) == 1 else None
        if (code := next((code for found, code in _nested(new.code) if found == route), None)) is None:
            return stored, {}
        if code.co_name == "<lambda>":  # only its line may have changed: nothing tells that it is the same one
            return code if _body(code) == _body(stored) else stored, {}
        return code, _literal_defaults(new, code)


def _layers(value: Any) -> Iterator[Any]:
    yield value
    while (value := getattr(value, "__wrapped__", None)) is not None:
        yield value


def _is_plain_object(value: Any) -> bool:
    """Return whether all its classes are the user's, and none says how it is pickled."""
    bases = type(value).__mro__[:-1]
    files = [getattr(sys.modules.get(base.__module__), "__file__", None) for base in bases]
    if not bases or not all(isinstance(file, str) and source.is_users(file) for file in files):
        return False
    own = ("__slots__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    return not any(name in vars(base) for base in bases for name in own)


def _nested(code: types.CodeType, route: Route | None = None) -> Iterator[tuple[Route, types.CodeType]]:
    names: list[str] = []
    for child in filter(inspect.iscode, code.co_consts):
        yield (inner := [*(route or ()), (child.co_name, names.count(child.co_name))]), child
        yield from _nested(child, inner)
        names.append(child.co_name)


def _body(code: types.CodeType) -> object:
    constants = [_body(const) if inspect.iscode(const) else const for const in code.co_consts]
    return code.co_code, code.co_names, code.co_freevars, constants


def _literal_defaults(text: Source, code: types.CodeType) -> dict[str, Any]:
    for node in ast.walk(text.tree):
        if not isinstance(node, ast.FunctionDef):
            continue
        if code.co_firstlineno == (node.decorator_list[0].lineno if node.decorator_list else node.lineno):
            given = node.args
            positional = zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False)
            pairs = [*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True)]
            return {argument.arg: ast.literal_eval(value) for argument, value in pairs if value and is_literal(value)}
    return {}
