"""Objects as pickles. What must be shared, stored elsewhere or taken from the current code is a persistent id."""

from __future__ import annotations

import contextlib
import inspect
import io
import marshal
import os
import sys
import types
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from firstfault import source
from firstfault.capsule.unpacking import member

_PROTOCOL = 4


class TooLarge(Exception):
    pass


class Packer:
    """An adapter adds its framework's objects in `_reference`."""

    def __init__(self) -> None:
        self.dense: list[Any] = []  # the values for the safetensors file
        self.shared: list[dict[str, Any]] = []  # such as tensors and modules, each of which is made once
        self.originals: list[Any] = []  # of `shared`
        self.named: list[tuple[str, str]] = []  # the module and qualified name of each class and function
        self.by_value: list[str] = []
        self._numbers: dict[int, int] = {}
        self._room = float("inf")

    def pack(self, value: Any) -> bytes:
        stream = Stream(self)
        _Pickler(stream, self).dump(value)
        return stream.getvalue()

    def try_pack(self, value: Any, room: float = float("inf")) -> bytes | None:
        """None, with nothing kept, if it cannot be pickled or adds more than `room` bytes."""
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

    def number_of(self, identity: int) -> int | None:
        return self._numbers.get(identity)

    def spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLarge

    def reference(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind in (str, int, float, tuple, list, dict):
            return None
        return self._reference(value, kind)

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, io.IOBase):
            return ("absent", f"a {kind.__name__}")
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
        if is_called(value, module, name):
            self.named.append((module, name))
            return ("name", module, name)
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

    def _state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """An attribute that cannot be pickled, such as a lock or a log writer, is seldom one that the step needs."""
        if (whole := self.try_pack(attributes)) is not None:
            return {"state": [whole], "absent": []}
        packed = {name: self.try_pack({name: value}) for name, value in attributes.items()}
        return {"state": list(filter(None, packed.values())), "absent": [name for name in packed if not packed[name]]}


class Stream(io.BytesIO):
    def __init__(self, packer: Packer) -> None:
        super().__init__()
        self._packer = packer

    def write(self, data: Any, /) -> int:
        self._packer.spend(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: Stream, packer: Packer) -> None:
        self._packer = packer
        super().__init__(stream, _PROTOCOL)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return self._packer.reference(value)


def has_home(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that another process can load. A notebook has no file."""
    name, file = namespace.get("__name__", ""), namespace.get("__file__")
    if not file or name not in sys.modules:
        return False
    return name != "__main__" or (os.path.isfile(file) and source.is_users(file))


def is_called(value: Any, module: str, name: str) -> bool:
    """Whether another process finds it under this name, perhaps decorated."""
    if not has_home(getattr(home := sys.modules.get(module), "__dict__", {})):
        return False
    with contextlib.suppress(Exception):
        found = member(home, name)
        return inspect.unwrap(found, stop=lambda each: each is value) is value
    return False
