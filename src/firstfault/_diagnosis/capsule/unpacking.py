"""Makes a capsule's objects again, from the classes of a given version of the program."""

from __future__ import annotations

import contextvars
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from firstfault._base import source
from firstfault._diagnosis.capsule import own_names
from firstfault._diagnosis.capsule.arrays import Arrays
from firstfault._diagnosis.capsule.literals import checksum


class NotStored(AttributeError):
    """Raised when the step uses something that the capsule does not hold."""


class Absent:
    """Stands for an object that a capsule does not hold. Using it raises NotStored."""

    _what = ""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotStored(f"the step uses {self._what}, which the capsule does not hold")

    def __eq__(self, other: object) -> bool:
        """Equal any other absent object, as JAX compares and hashes whole configurations."""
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
        return iter(self._whole(super().keys(), _called_by_user()))  # type: ignore[no-any-return]

    def keys(self) -> Any:
        """Return the keys, which counts as reading the whole dictionary."""
        return self._whole(super().keys(), _called_by_user())

    def values(self) -> Any:
        """Return the values, which counts as reading the whole dictionary."""
        return self._whole(super().values(), _called_by_user())

    def items(self) -> Any:
        """Return the items, which counts as reading the whole dictionary."""
        return self._whole(super().items(), _called_by_user())

    def _whole(self, view: Any, refused: bool) -> Any:
        """Refuse the user's code, except a constructor: the old and new one get the same part of the entries."""
        if refused and not any(frame.f_code.co_name == "__init__" for frame in source.users_frames(sys._getframe())):
            raise NotStored("the step uses all of a dictionary, of which the capsule holds only a part")
        return view


def _called_by_user() -> bool:
    """Return whether the user's code called the caller. Frameworks copy and print what they do not use."""
    file = sys._getframe(2).f_code.co_filename
    return not file.startswith("<") and source.is_users(file)


def member(module: Any, name: str) -> Any:
    """Return the object that a module has under a qualified name, or the module for an empty name."""
    return functools.reduce(getattr, filter(None, name.split(".")), module)


class Unpacker:
    """Loads the pickles of one capsule.

    A framework adds a method for each sort of shared object, which puts it in `made` before whatever it refers to.
    """

    arrays: Any = Arrays  # reads what the packer's `layout` wrote

    def __init__(self, shared: list[dict[str, Any]], arrays: Any, program: Any) -> None:
        self.made: dict[int, Any] = {}
        self._shared, self._arrays, self._program, self._find = shared, arrays, program, program.find

    def unpack(self, packed: bytes) -> Any:
        """Load one pickle."""
        return _Unpickler(packed, self._resolve).load()

    def shared(self, number: int) -> Any:
        """Return a shared object, which is made only once."""
        if number not in self.made:
            entry = self._shared[number]
            try:
                getattr(self, f"_{entry['sort']}")(number, entry)
            except BaseException:
                self.made.pop(number, None)
                raise
        return self.made[number]

    def reconnect(self) -> None:
        """Repair what refers to objects by identity, once all have been made."""

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("shared", number):
                return self.shared(number)
            case ("name", module, name) if own_names.is_ours(module):
                # A private class that is gone makes objects that fail only if the step uses them.
                members = {"_what": f"firstfault's {name or module}", "__init__": lambda *_, **__: None}
                return own_names.locate(self._find, module, name) or type(name, (Absent,), members)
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
    """Resolves persistent ids with a given function."""

    def __init__(self, packed: bytes, resolve: Callable[[tuple[Any, ...]], Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)
