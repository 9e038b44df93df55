"""Pickles objects. What must be shared, stored elsewhere or taken from the current code becomes a persistent id."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import io
import marshal
import os
import sys
import types
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from firstfault._base import debug, source
from firstfault._diagnosis.capsule import own_names
from firstfault._diagnosis.capsule.arrays import Layout
from firstfault._diagnosis.capsule.selection import Pruned, Selection, Withheld
from firstfault._diagnosis.capsule.unpacking import member

_PROTOCOL = 4


class TooLarge(Exception):
    """Raised when a value takes more room than `try_pack` has given it."""


class Packer:
    """Makes the pickles of one capsule. A framework adds its own objects in `_reference`."""

    layout: Any = Layout  # writes `dense`
    left_out: tuple[str, ...] = ()  # attributes that are never stored

    def __init__(self) -> None:
        self.dense: list[Any] = []  # the values for the safetensors file
        self.shared: list[dict[str, Any]] = []  # such as tensors and modules, each of which is made once
        self.originals: list[Any] = []  # of `shared`
        self.named: list[tuple[str, str]] = []  # the module and qualified name of each class and function
        self.by_value: list[str] = []
        self.selection: Selection | None = None  # without one, objects are stored whole
        self._numbers: dict[int, int] = {}
        self._room = float("inf")

    def pack(self, value: Any) -> bytes:
        """Return the value's pickle."""
        stream = Stream(self)
        _Pickler(stream, self).dump(value)
        return stream.getvalue()

    def try_pack(self, value: Any, room: float = float("inf")) -> bytes | None:
        """Return the pickle, or None, with nothing kept, if there is none or it adds more than `room` bytes."""
        tables: list[list[Any]] = [self.dense, self.shared, self.originals, self.named, self.by_value]
        lengths, before = [len(table) for table in tables], self._room
        self._room = min(room, before)
        try:
            return self.pack(value)
        except Exception as error:
            for original in self.originals[lengths[2] :]:
                del self._numbers[id(original)]
            for table, length in zip(tables, lengths, strict=True):
                del table[length:]
            if isinstance(error, TooLarge) and before <= room:
                raise
            return None
        finally:
            self._room = before if room < before else self._room

    def spend(self, size: int) -> None:
        """Count these bytes against the room that `try_pack` has given."""
        self._room -= size
        if self._room < 0:
            raise TooLarge

    def reference(self, value: Any) -> tuple[Any, ...] | None:
        """Return the value's persistent id, or None if it is pickled in the usual way."""
        kind = type(value)
        if kind is str and self.selection:
            self.selection.texts.add(value)
        if kind in (str, int, float, tuple, list, dict):
            return None
        if kind is Withheld:
            return ("absent", value.what)
        if kind is Pruned:
            return ("pruned", value.entries, value.removed)
        if self.selection:
            self.selection.notice(value)
        return self._reference(value, kind)

    def plain(self, value: Any) -> Any:
        """Return Python's own container for one of the framework's, and any other value as it is."""
        return value

    def attributes(self, owner: Any) -> dict[str, Any]:
        """Return what to store of an object's attributes."""
        state = {name: part for name, part in vars(owner).items() if name not in self.left_out}
        return self.selection.attributes(owner, state) if self.selection else state

    def variables(self, function: types.FunctionType, values: dict[str, Any]) -> dict[str, Any]:
        """Return what to store of the globals or the closure of a function."""
        if not self.selection or not source.is_users(function.__code__.co_filename):
            return values
        self.selection.notice_code(function.__code__)
        return {name: self.selection.variable(name, value) for name, value in values.items()}

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, io.IOBase):
            return ("absent", f"a {kind.__name__}")
        if kind is contextvars.ContextVar:  # a library's local class may name one, and it cannot be pickled
            with contextlib.suppress(LookupError):
                return ("context", value.name, {"default": contextvars.Context().run(value.get)})
            return ("context", value.name, {})
        if kind is types.CodeType:  # cloudpickle would drop the name of its file
            return ("code", marshal.dumps(value))
        if issubclass(kind, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return ("name", name, "")
        return self._callable(value) if callable(value) else None

    def _callable(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            return None
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not isinstance(module, str) or not isinstance(name, str):
            return None
        if is_importable(value, module, name):
            self.named.append((module, name))
            return ("name", own_names.public_module(value, module, name), name)
        if own_names.is_wrapper(value):
            return ("plain", value.__wrapped__)
        if isinstance(value, type | types.FunctionType) and module != "builtins":
            self.by_value.append(name)
        return None

    def _share(self, value: Any, describe: Any) -> tuple[str, int]:
        if id(value) not in self._numbers:
            number = self._numbers[id(value)] = len(self.shared)
            self.originals.append(value)
            self.shared.append({})
            self.shared[number] = describe(value)
        return ("shared", self._numbers[id(value)])

    def _part(self, values: Any) -> int:
        self.spend(values.nbytes)
        self.dense.append(values)
        return len(self.dense) - 1

    def _object(self, value: Any) -> dict[str, Any]:
        return {"sort": "object", "class": self.pack(type(value)), **self._state(self.attributes(value))}

    def _state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Pack attributes, without those that cannot be pickled. A step seldom needs a lock or a log writer."""
        if (whole := self.try_pack(attributes)) is not None:
            return {"state": [whole], "absent": []}
        packed = {name: self.try_pack({name: value}) for name, value in attributes.items()}
        return {"state": list(filter(None, packed.values())), "absent": [name for name in packed if not packed[name]]}


class Stream(io.BytesIO):
    """A buffer whose bytes count against a packer's room."""

    def __init__(self, packer: Packer) -> None:
        super().__init__()
        self._packer = packer

    def write(self, data: Any, /) -> int:
        self._packer.spend(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Asks a packer for persistent ids, and prunes objects by its selection."""

    def __init__(self, stream: Stream, packer: Packer) -> None:
        self._packer = packer
        super().__init__(stream, _PROTOCOL)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return self._packer.reference(value)

    def reducer_override(self, value: Any) -> Any:
        parts, selection = super().reducer_override(value), self._packer.selection
        if selection is None:
            return parts
        if parts is not NotImplemented:
            return self._pruned_function(value, parts) if isinstance(value, types.FunctionType) else parts
        if type(value) in self.dispatch_table or not selection.applies_to(value):
            return parts
        parts = value.__reduce_ex__(_PROTOCOL)
        return parts if isinstance(parts, str) else selection.reduced(value, parts)

    def _pruned_function(self, function: types.FunctionType, parts: Any) -> Any:
        """Prune the globals and cells that cloudpickle stores with a function that has no name."""
        slots = parts[2][1]
        slots["__globals__"] = self._packer.variables(function, slots["__globals__"])
        if cells := cells_of(function):
            chosen = self._packer.variables(function, cells)
            slots["__closure__"] = tuple(
                cell if chosen.get(name) is cells.get(name) else types.CellType(chosen[name])
                for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
        return parts


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the variables of a closure that have a value."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells


def has_home(namespace: dict[str, Any]) -> bool:
    """Return whether these are the globals of a module that another process can load. A notebook has no file."""
    name, file = namespace.get("__name__", ""), namespace.get("__file__")
    if not file or name not in sys.modules:
        return False
    return name != "__main__" or (os.path.isfile(file) and source.is_users(file))


def is_importable(value: Any, module: str, name: str) -> bool:
    """Return whether another process finds the value under this name, perhaps decorated."""
    if not has_home(getattr(home := sys.modules.get(module), "__dict__", {})):
        return False
    with debug.tolerate():
        found = member(home, name)
        return inspect.unwrap(found, stop=lambda layer: layer is value) is value
    return False
