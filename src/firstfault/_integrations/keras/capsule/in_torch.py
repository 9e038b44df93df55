"""Packs Keras's layers for the capsule of a hand-written PyTorch loop, where they are modules like any other."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.torch.capsule.objects import Packer as TorchPacker


class Packer(TorchPacker):
    """Adds Keras's objects to a PyTorch capsule."""

    plain = staticmethod(objects.plain)

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, objects.SHARED) and not issubclass(kind, Module):
            return self._share(value, self._object)
        return objects.untracked(value, kind) or super()._reference(value, kind)

    def attributes(self, owner: Any) -> dict[str, Any]:
        if self.selection and isinstance(owner, objects.SHARED):
            return objects.selected(self.selection, owner, "build")
        return super().attributes(owner)
