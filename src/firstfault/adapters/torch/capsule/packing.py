"""Objects as pickles. What must be shared, stored elsewhere or taken from the current code is a persistent id."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler, dataloader

from firstfault import source
from firstfault.adapters.torch import traits
from firstfault.adapters.torch.diagnose.plan import Hole
from firstfault.adapters.torch.names import unwrap

_PROTOCOL = 4
_NEVER_STORED = (Dataset, DataLoader, Sampler, dataloader._BaseDataLoaderIter, Optimizer, io.IOBase)
_NAMESPACES = ("torch:", "torch:Tensor", "torch.nn.functional:", "torch:linalg", "torch:special", "torch:fft")
_COMPRESSED = {torch.sparse_csr: "row", torch.sparse_bsr: "row", torch.sparse_csc: "col", torch.sparse_bsc: "col"}


class TooLarge(Exception):
    pass


class Packer:
    """By the ids of tensors: `earlier` gives the values to store for one, and `gradients` whose gradient to store."""

    def __init__(self, earlier: Mapping[int, Tensor], gradients: set[int]) -> None:
        self.dense: list[Tensor] = []
        self.shared: list[dict[str, Any]] = []  # tensors and modules, each of which is made once
        self.originals: list[Any] = []  # of `shared`
        self.named: list[tuple[str, str]] = []  # the module and qualified name of each class and function
        self.by_value: list[str] = []
        self._earlier, self._gradients = earlier, gradients
        self._numbers: dict[int, int] = {}
        self._room = float("inf")

    def pack(self, value: Any) -> bytes:
        stream = _Stream(self)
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
        if issubclass(kind, Tensor):
            return self._share(value, self._tensor) if _is_ordinary(value) else None
        if issubclass(kind, Module):
            return self._share(unwrap(value), self._module)
        if value is Hole:
            return ("hole",)
        if kind is torch.device:
            return ("device", str(value))
        if kind is weakref.ref:
            return ("weak", value() if isinstance(value(), Tensor | Module) else None)
        if issubclass(kind, _NEVER_STORED):
            return ("absent", f"a {kind.__name__}")
        if issubclass(kind, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return ("name", name, "")
        return self._callable(value) if callable(value) else None

    def _callable(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return ("name", "torch", f"ops.{value}")
        if (known := _torch_functions().get(id(value))) is not None:
            return ("name", *known[0].split(":"))
        if isinstance(value, types.MethodWrapperType) and (attribute := traits.property_of(value)):
            return ("name", "torch", f"Tensor.{attribute}.{value.__name__}")
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            return None
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not isinstance(module, str) or not isinstance(name, str):
            return None
        if _is_called(value, module, name):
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

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        with torch._C.DisableTorchFunction():
            values = self._earlier.get(id(tensor), tensor).detach().resolve_conj().resolve_neg()
            parts = [values]
            if values.is_sparse:
                parts = [values._indices(), values._values()]
            elif _COMPRESSED.get(values.layout) == "row":
                parts = [values.crow_indices(), values.col_indices(), values.values()]
            elif values.layout in _COMPRESSED:
                parts = [values.ccol_indices(), values.row_indices(), values.values()]
            self.spend(sum(part.nbytes for part in parts))
            self.dense += parts
            entry = {
                "sort": "tensor",
                "parts": list(range(len(self.dense) - len(parts), len(self.dense))),
                "layout": str(values.layout).removeprefix("torch."),
                "shape": list(values.shape),
                "coalesced": values.is_sparse and values.is_coalesced(),
                "requires_grad": tensor.requires_grad,
                "leaf": tensor.is_leaf,
            }
            extras = {
                "grad": tensor.grad if id(tensor) in self._gradients and tensor.is_leaf else None,
                "hooks": list((tensor._backward_hooks or {}).values()) if tensor.is_leaf else [],
            }
        return {**entry, "class": self.pack(type(tensor)), "extras": self.pack(extras), **self._state(vars(tensor))}

    def _module(self, module: Module) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            torch.jit.save(module, stream := _Stream(self))
            return {"sort": "script", "archive": stream.getvalue()}
        state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
        return {"sort": "module", "class": self.pack(type(module)), **self._state(state)}

    def _state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """An attribute that cannot be pickled, such as a lock or a log writer, is seldom one that the step needs."""
        if (whole := self.try_pack(attributes)) is not None:
            return {"state": [whole], "absent": []}
        packed = {name: self.try_pack({name: value}) for name, value in attributes.items()}
        return {"state": list(filter(None, packed.values())), "absent": [name for name in packed if not packed[name]]}


class _Stream(io.BytesIO):
    def __init__(self, packer: Packer) -> None:
        super().__init__()
        self._packer = packer

    def write(self, data: Any, /) -> int:
        self._packer.spend(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: _Stream, packer: Packer) -> None:
        self._packer = packer
        super().__init__(stream, _PROTOCOL)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return self._packer.reference(value)


def _is_ordinary(tensor: Tensor) -> bool:
    """The others pickle themselves."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    dispatches = type(tensor).__torch_dispatch__ is not Parameter.__torch_dispatch__
    return not (special or dispatches or torch.nn.parameter.is_lazy(tensor))


def _is_called(value: Any, module: str, name: str) -> bool:
    """Whether another process finds it under this name, perhaps decorated. A notebook has no file to look in."""
    file = getattr(home := sys.modules.get(module), "__file__", None)
    if not file or (module == "__main__" and not (os.path.isfile(file) and source.is_users(file))):
        return False
    with contextlib.suppress(Exception):
        found = functools.reduce(getattr, name.split("."), home)
        return inspect.unwrap(found, stop=lambda each: each is value) is value  # type: ignore[arg-type]
    return False


@functools.cache
def _torch_functions() -> dict[int, tuple[str, Any]]:
    """Their own names are those of private classes, or of whatever they wrap."""

    def members(namespace: str) -> Iterator[tuple[str, Any]]:
        module, _, path = namespace.partition(":")
        owner = getattr(sys.modules[module], path) if path else sys.modules[module]
        for scope in reversed(owner.__mro__[:-1]) if isinstance(owner, type) else [owner]:
            for name, member in list(vars(scope).items()):
                if inspect.isroutine(member) and getattr(owner, name) is member:
                    yield f"{namespace}.{name}" if path else namespace + name, member

    found = [pair for namespace in reversed(_NAMESPACES) for pair in members(namespace)]
    found.sort(key=lambda pair: pair[0].endswith(getattr(pair[1], "__name__", "")))  # its own name over an alias
    return {id(member): (name, member) for name, member in found}
