"""Packs Keras's layers for the capsule of a hand-written PyTorch loop, where they are modules like any other."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.torch.capsule.objects import Packer as TorchPacker


class Packer(TorchPacker):
    """Adds Keras's objects to a PyTorch capsule."""

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, objects.SHARED) and not issubclass(kind, Module):
            return self._share(value, self._object)
        return objects.untracked(value, kind) or super()._reference(value, kind)

    def plain(self, value: Any) -> Any:
        return objects.plain(value)

    def selected(self, owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        if self.selection and isinstance(owner, objects.SHARED):
            return objects.selected(self.selection, owner, attributes)
        return super().selected(owner, attributes)

    def _attributes(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, objects.SHARED):
            return super()._attributes(value)
        return {name: part for name, part in objects.attributes_of(value).items() if name != "build"}
