"""PyTorch. `hooks` reach into the framework, `watch` decides what is a fault, and `diagnose` finds its origin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter
    from firstfault._runtime.session import Session

_adapter: Adapter | None = None


def credit(updates: int) -> None:
    """Another adapter has counted these."""
    if _adapter is not None:
        _adapter.context.steps += updates


def has_optimizers() -> bool:
    return _adapter is not None and not all(hasattr(each, "stands_in") for each in _adapter.judge.optimizers)


class TorchIntegration(Integration):
    minimum_version, tested_version = "2.4", "2.16"

    def start(self, session: Session) -> None:
        global _adapter
        if _adapter is None:
            from firstfault._integrations.torch.adapter import Adapter

            _adapter = Adapter()
        _adapter.start(session)

    def steps(self) -> int | None:
        """The updates so far, if PyTorch is being watched."""
        return _adapter.context.steps if _adapter is not None and _adapter.context.enabled else None

    def examine(self, error: BaseException) -> None:
        if _adapter is not None:
            _adapter.examine(error)

    def stop(self) -> None:
        if _adapter is not None:
            _adapter.stop()


integration = TorchIntegration()
