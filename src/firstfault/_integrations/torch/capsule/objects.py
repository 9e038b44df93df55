"""Packs and unpacks PyTorch's tensors, modules and functions."""

from __future__ import annotations

import functools
import inspect
import io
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

from firstfault._diagnosis.capsule import packing, unpacking
from firstfault._diagnosis.capsule.unpacking import Absent
from firstfault._integrations.torch import compat, traits
from firstfault._integrations.torch.capsule.arrays import Arrays, Layout, available
from firstfault._integrations.torch.diagnose.plan import Hole
from firstfault._integrations.torch.distributed.shards import cast_floats
from firstfault._integrations.torch.wrappers import Conversion, Converted, conversion_of, move_tensors, unwrap

_NEVER_STORED = (Dataset, DataLoader, Sampler, dataloader._BaseDataLoaderIter, Optimizer)
_REFUSES_PICKLING = ("accelerate.utils.operations", "ConvertOutputsToFp32")  # it is around `forward`
_NAMESPACES = ("torch:", "torch:Tensor", "torch.nn.functional:", "torch:linalg", "torch:special", "torch:fft")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class Packer(packing.Packer):
    """Adds PyTorch's objects. By tensor id, `earlier` has values to store instead, and `gradients` those to store."""

    layout, left_out = Layout, ("_compiled_call_impl",)

    def __init__(self, earlier: Mapping[int, Tensor], gradients: set[int]) -> None:
        super().__init__()
        self._earlier, self._gradients = earlier, gradients

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, Tensor):
            return self._share(value, self._tensor) if _is_ordinary(value) else None
        if issubclass(kind, Module):
            if any(conversion := conversion_of(value)):
                return ("wrapper", unwrap(value), *conversion)
            return self._share(unwrap(value), self._module)
        if (kind.__module__, kind.__name__) == _REFUSES_PICKLING:
            return self._share(value, self._object)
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
        if isinstance(value, compat.OpOverload | compat.OpOverloadPacket):
            return ("name", "torch", f"ops.{value}")
        if (known := _torch_functions().get(id(value))) is not None:
            return ("name", *known[0].split(":"))
        if isinstance(value, types.MethodWrapperType) and (attribute := traits.property_of(value)):
            return ("name", "torch", f"Tensor.{attribute}.{value.__name__}")
        if value is cast_floats:
            return ("cast",)
        if value is move_tensors:
            return ("move",)
        match found := super()._callable(value):
            case ("plain", wrapped):  # Dynamo's own wrapper cannot be pickled, and a replay runs uncompiled
                return ("plain", getattr(wrapped, "_torchdynamo_orig_callable", wrapped))
        return found

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        with compat.DisableTorchFunction():
            values = self._earlier.get(id(tensor), tensor).detach().resolve_conj().resolve_neg()
            parts = [getattr(values, name)() for name in _SPARSE_PARTS.get(values.layout, ())] or [values]
            entry = {
                "sort": "tensor",
                "parts": list(map(self._part, parts)),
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
        return {**self._object(tensor), **entry, "extras": self.pack(extras)}

    def _module(self, module: Module) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            torch.jit.save(module, stream := packing.Stream(self))
            return {"sort": "script", "archive": stream.getvalue()}
        return {**self._object(module), "sort": "module"}


def _is_ordinary(tensor: Tensor) -> bool:
    """Return whether we store this tensor. The others pickle themselves."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    dispatches = type(tensor).__torch_dispatch__ is not Parameter.__torch_dispatch__
    return not (special or dispatches or torch.nn.parameter.is_lazy(tensor))


@functools.cache
def _torch_functions() -> dict[int, tuple[str, Any]]:
    """Return the public names of PyTorch's functions, by id. Their own names are often private."""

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


class Unpacker(unpacking.Unpacker):
    """Makes PyTorch's objects again."""

    arrays = Arrays

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("hole",):
                return Hole
            case ("cast",) | ("name", "firstfault.adapters.torch.distributed.shards", "_cast"):  # as first released
                return cast_floats
            case ("move",):
                return move_tensors
            case ("wrapper", module, *conversion):
                return Converted(module, Conversion(*conversion))
            case ("device", name):
                return available(name)
            case ("weak", target):
                return weakref.ref(Absent("") if target is None else target)
        return super()._resolve(reference)

    def _tensor(self, number: int, entry: dict[str, Any]) -> None:
        parts, layout = [self._arrays.get(part) for part in entry["parts"]], getattr(torch, entry["layout"])
        if layout == torch.strided:
            (values,) = parts
        elif layout == torch.sparse_coo:
            values = torch.sparse_coo_tensor(parts[0], parts[1], entry["shape"], check_invariants=False)
            values._coalesced_(entry["coalesced"])
        else:
            (compressed, plain, data), options = parts, {"layout": layout, "check_invariants": False}
            values = torch.sparse_compressed_tensor(compressed, plain, data, entry["shape"], **options)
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
