"""PyTorch's tensors and modules, made again from a capsule."""

from __future__ import annotations

import io
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from firstfault._diagnosis.capsule import unpacking
from firstfault._diagnosis.capsule.unpacking import Absent
from firstfault._integrations.torch.capsule.arrays import Arrays, available
from firstfault._integrations.torch.diagnose.plan import Hole


class Unpacker(unpacking.Unpacker):
    def __init__(self, shared: list[dict[str, Any]], arrays: Arrays, find: Callable[[str, str], Any]) -> None:
        super().__init__(shared, find)
        self._arrays = arrays

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("hole",):
                return Hole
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
