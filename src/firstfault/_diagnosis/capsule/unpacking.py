"""The objects of a capsule, made again from the classes of a given program."""

from __future__ import annotations

import contextvars
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from firstfault._base import source
from firstfault._diagnosis.capsule.literals import checksum


class NotStored(AttributeError):
    pass


class Absent:
    """Stands for an object that a capsule does not hold. Using it raises NotStored."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotStored(f"the step uses {vars(self).get('_what')}, which the capsule does not hold")

    def __eq__(self, other: object) -> bool:
        """JAX compares and hashes whole configurations."""
        return isinstance(other, Absent) or self._refuse()

    def __hash__(self) -> int:
        return self._refuse() if _called_by_user() else 0

    def __str__(self) -> str:
        return self._refuse() if _called_by_user() else repr(self)

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __contains__ = _refuse
    __float__ = __int__ = __index__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _refuse


class PrunedDict(dict[Any, Any]):
    """A dictionary of which a capsule holds only some keys. Asking for another raises NotStored."""

    removed: frozenset[str] = frozenset()  # the checksums of the others

    def __contains__(self, key: object) -> bool:
        if not (found := super().__contains__(key)) and checksum(repr(key)) in self.removed:
            raise NotStored(f"the step uses the entry {key!r}, which the capsule does not hold")
        return found

    def __missing__(self, key: object) -> NoReturn:
        self.__contains__(key)
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        keys: Iterable[Any] = self._whole(super().keys(), _called_by_user())
        return iter(keys)

    def keys(self) -> Any:
        return self._whole(super().keys(), _called_by_user())

    def values(self) -> Any:
        return self._whole(super().values(), _called_by_user())

    def items(self) -> Any:
        return self._whole(super().items(), _called_by_user())

    def _whole(self, view: Any, refused: bool) -> Any:
        """A constructor may copy it: the old and the new one get the same part, and only their difference counts."""
        if refused and not any(frame.f_code.co_name == "__init__" for frame in source.users_frames(sys._getframe())):
            raise NotStored("the step uses all of a dictionary, of which the capsule holds only a part")
        return view


def _called_by_user() -> bool:
    """Whether the user's code called the caller. Frameworks copy, hash and print objects that they do not use."""
    file = sys._getframe(2).f_code.co_filename
    return not file.startswith("<") and source.is_users(file)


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
            case ("context", name, options):
                return contextvars.ContextVar(name, **options)
            case ("plain", container):
                return container
            case ("absent", what):
                return Absent(what)
            case ("pruned", entries, removed):
                pruned = PrunedDict(entries)
                pruned.removed = removed
                return pruned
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
