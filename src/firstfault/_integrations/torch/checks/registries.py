"""Weak collections that one thread can walk while another adds to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from firstfault._integrations.torch.checks.progress import Progress


class Models(weakref.WeakValueDictionary[int, "Module"]):
    """The modules that have been called, by their ids."""

    def values(self) -> Iterator[Module]:  # type: ignore[override]
        return iter([model for reference in self.valuerefs() if (model := reference()) is not None])


class Optimizers(weakref.WeakKeyDictionary["Optimizer", "Progress"]):
    """The progress of each optimizer."""

    def __iter__(self) -> Iterator[Optimizer]:
        return iter([optimizer for reference in self.keyrefs() if (optimizer := reference()) is not None])

    def values(self) -> Iterator[Progress]:  # type: ignore[override]
        return iter([progress for optimizer in self if (progress := self.get(optimizer)) is not None])
