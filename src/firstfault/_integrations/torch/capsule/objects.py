"""PyTorch's tensors, modules and functions in a capsule's pickles."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler, dataloader

from firstfault._diagnosis.capsule import packing
from firstfault._integrations.torch import traits
from firstfault._integrations.torch.diagnose.plan import Hole
from firstfault._integrations.torch.names import unwrap

_NEVER_STORED = (Dataset, DataLoader, Sampler, dataloader._BaseDataLoaderIter, Optimizer)
_NAMESPACES = ("torch:", "torch:Tensor", "torch.nn.functional:", "torch:linalg", "torch:special", "torch:fft")
_COMPRESSED = {torch.sparse_csr: "row", torch.sparse_bsr: "row", torch.sparse_csc: "col", torch.sparse_bsc: "col"}


class Packer(packing.Packer):
    """By the ids of tensors: `earlier` gives the values to store for one, and `gradients` whose gradient to store."""

    def __init__(self, earlier: Mapping[int, Tensor], gradients: set[int]) -> None:
        super().__init__()
        self._earlier, self._gradients = earlier, gradients

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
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
        return super()._reference(value, kind)

    def _callable(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return ("name", "torch", f"ops.{value}")
        if (known := _torch_functions().get(id(value))) is not None:
            return ("name", *known[0].split(":"))
        if isinstance(value, types.MethodWrapperType) and (attribute := traits.property_of(value)):
            return ("name", "torch", f"Tensor.{attribute}.{value.__name__}")
        return super()._callable(value)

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
        return {
            **entry,
            "class": self.pack(type(tensor)),
            "extras": self.pack(extras),
            **self._state(self.selected(tensor, vars(tensor))),
        }

    def _module(self, module: Module) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            torch.jit.save(module, stream := packing.Stream(self))
            return {"sort": "script", "archive": stream.getvalue()}
        return {
            "sort": "module",
            "class": self.pack(type(module)),
            **self._state(self.selected(module, self._attributes(module))),
        }

    def _attributes(self, value: Any) -> dict[str, Any]:
        return {name: each for name, each in vars(value).items() if name != "_compiled_call_impl"}


def _is_ordinary(tensor: Tensor) -> bool:
    """The others pickle themselves."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    dispatches = type(tensor).__torch_dispatch__ is not Parameter.__torch_dispatch__
    return not (special or dispatches or torch.nn.parameter.is_lazy(tensor))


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
