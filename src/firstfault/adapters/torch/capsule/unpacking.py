"""The objects of a capsule, made again from the classes of a given program."""

from __future__ import annotations

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from firstfault.adapters.torch.capsule.arrays import Arrays, available
from firstfault.adapters.torch.diagnose.plan import Hole


class NotStored(AttributeError):
    pass


class Absent:
    """Stands for an object that a capsule does not hold."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotStored(f"the step uses {vars(self).get('_what')}, which a capsule does not hold")

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = _refuse


class Unpacker:
    """`find` gives the object that a module has under a qualified name."""

    def __init__(self, shared: list[dict[str, Any]], arrays: Arrays, find: Callable[[str, str], Any]) -> None:
        self.made: dict[int, Any] = {}
        self._shared, self._arrays, self._find = shared, arrays, find

    def unpack(self, packed: bytes) -> Any:
        return _Unpickler(packed, self._resolve).load()

    def shared(self, number: int) -> Any:
        if number not in self.made:
            entry = self._shared[number]
            try:
                {"tensor": self._tensor, "module": self._module, "script": self._script}[entry["sort"]](number, entry)
            except BaseException:
                self.made.pop(number, None)
                raise
        return self.made[number]

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("shared", number):
                return self.shared(number)
            case ("name", module, name):
                return self._find(module, name)
            case ("hole",):
                return Hole
            case ("device", name):
                return available(name)
            case ("weak", target):
                return weakref.ref(Absent("") if target is None else target)
            case ("absent", what):
                return Absent(what)
        raise pickle.UnpicklingError(f"unknown reference {reference[0]!r}")

    def _tensor(self, number: int, entry: dict[str, Any]) -> None:
        parts, layout = [self._arrays.get(part) for part in entry["parts"]], getattr(torch, entry["layout"])
        if layout == torch.strided:
            (values,) = parts
        elif layout == torch.sparse_coo:
            values = torch.sparse_coo_tensor(parts[0], parts[1], entry["shape"], check_invariants=False)
            values._coalesced_(entry["coalesced"])
        else:
            values = torch.sparse_compressed_tensor(
                parts[0], parts[1], parts[2], entry["shape"], layout=layout, check_invariants=False
            )
        tensor = Tensor._make_subclass(self.unpack(entry["class"]), values, entry["requires_grad"])
        self.made[number] = tensor = tensor if entry["leaf"] else tensor.clone()
        vars(tensor).update(self._state(entry))
        extras = self.unpack(entry["extras"])
        if extras["grad"] is not None:
            tensor.grad = extras["grad"]
        for hook in extras["hooks"] if tensor.requires_grad else ():
            tensor.register_hook(hook)

    def _module(self, number: int, entry: dict[str, Any]) -> None:
        # It exists before its class does, because a class made for one module may refer to that module.
        self.made[number] = module = object.__new__(Module)
        kind = self.unpack(entry["class"])
        try:
            object.__setattr__(module, "__class__", kind)
        except TypeError:  # it has slots, or a built-in base
            self.made[number] = module = kind.__new__(kind)
        Module.__setstate__(module, self._state(entry))

    def _script(self, number: int, entry: dict[str, Any]) -> None:
        self.made[number] = torch.jit.load(io.BytesIO(entry["archive"]), None if torch.cuda.is_available() else "cpu")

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
