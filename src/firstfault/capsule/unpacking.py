"""The objects of a capsule, made again from the classes of a given program."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
from collections.abc import Callable
from typing import Any, NoReturn


class NotStored(AttributeError):
    pass


class Absent:
    """Stands for an object that a capsule does not hold."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotStored(f"the step uses {vars(self).get('_what')}, which a capsule does not hold")

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = _refuse


def member(module: Any, name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), module)


class Unpacker:
    """`find` gives the object that a module has under a qualified name.

    An adapter adds a method for each sort of shared object, which puts it in `made` before whatever it refers to.
    """

    def __init__(self, shared: list[dict[str, Any]], find: Callable[[str, str], Any]) -> None:
        self.made: dict[int, Any] = {}
        self._shared, self._find = shared, find

    def unpack(self, packed: bytes) -> Any:
        return _Unpickler(packed, self._resolve).load()

    def shared(self, number: int) -> Any:
        if number not in self.made:
            entry = self._shared[number]
            try:
                getattr(self, f"_{entry['sort']}")(number, entry)
            except BaseException:
                self.made.pop(number, None)
                raise
        return self.made[number]

    def reconnect(self) -> None:
        """Called once everything has been made."""

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("shared", number):
                return self.shared(number)
            case ("name", module, name):
                return self._find(module, name)
            case ("code", compiled):
                return marshal.loads(compiled)
            case ("plain", container):
                return container
            case ("absent", what):
                return Absent(what)
        raise pickle.UnpicklingError(f"unknown reference {reference[0]!r}")

    def _object(self, number: int, entry: dict[str, Any]) -> None:
        made = self.made.setdefault(number, object.__new__(self.unpack(entry["class"])))
        vars(made).update(self._state(entry))

    def _state(self, entry: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = {name: Absent(f"the attribute {name}") for name in entry["absent"]}
        for packed in entry["state"]:
            state |= self.unpack(packed)
        return state


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: bytes, resolve: Callable[[tuple[Any, ...]], Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)
