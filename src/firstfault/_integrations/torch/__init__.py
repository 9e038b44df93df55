"""PyTorch. `hooks` reach into the framework, `watch` decides what is a fault, and `diagnose` finds its origin."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter
    from firstfault._runtime.session import Session

_adapter: Adapter | None = None


def start(session: Session) -> None:
    global _adapter
    if _adapter is None:
        from firstfault._integrations.torch.adapter import Adapter

        _adapter = Adapter()
    _adapter.start(session)


def steps() -> int | None:
    """The updates so far, if PyTorch is being watched."""
    return _adapter.context.steps if _adapter is not None and _adapter.context.enabled else None


def credit(updates: int) -> None:
    """Another adapter has counted these."""
    if _adapter is not None:
        _adapter.context.steps += updates


def has_optimizers() -> bool:
    return _adapter is not None and not all(hasattr(each, "stands_in") for each in _adapter.judge.optimizers)


def examine(error: BaseException) -> None:
    if _adapter is not None:
        _adapter.examine(error)


def stop() -> None:
    if _adapter is not None:
        _adapter.stop()
