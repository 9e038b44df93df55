"""Adapts Keras's capsule to the PyTorch backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import closures
from firstfault._integrations.torch.capsule.arrays import available


class Packer(closures.Packer):
    """Adds PyTorch's tensors to a capsule."""

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, torch.Tensor) and value.layout == torch.strided:
            return self._share(value, self._tensor)
        if issubclass(kind, torch.utils.data.Dataset | torch.utils.data.DataLoader):
            return ("absent", f"a {kind.__name__}")
        return super()._reference(value, kind)

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        values = self._earlier.get(id(tensor))
        return {
            "sort": "tensor",
            "part": self._part(keras.ops.convert_to_numpy(tensor) if values is None else values),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": str(tensor.device),
            "trains": tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None,
        }


class Unpacker(closures.Unpacker):
    """Makes PyTorch's tensors again."""

    def _tensor(self, number: int, entry: dict[str, Any]) -> None:
        values = self._arrays.get(entry["part"])
        wide = values.astype(np.float32) if values.dtype.type.__module__ == "ml_dtypes" else values
        tensor = torch.from_numpy(wide).to(available(entry["device"]), getattr(torch, entry["dtype"]))
        self.made[number] = tensor if entry["trains"] is None else torch.nn.Parameter(tensor, entry["trains"])


def debug(step: Callable[[], object], evidence: Any, finding: Finding) -> None:
    """Stop in pdb at the faulty operation."""
    from firstfault._integrations.torch.capsule import debugger

    debugger.at_operation(evidence, finding)
