"""Watches PyTorch: `hooks` patch it, `checks` find a bad value, `diagnose` finds its origin and `capsule` saves it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstfault._base import crash_log
from firstfault._runtime.integration import Integration
from firstfault._runtime.patch import when_imported

if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import ModuleType

    from firstfault._integrations.torch.tapes import TapeManager
    from firstfault._runtime.session import Session


class TorchIntegration(Integration):
    """Installs the hooks and starts the tapes. It imports them late, as a replay loads this package without them."""

    minimum_version, tested_version = "2.4", "2.16"
    tapes: TapeManager

    def install(self, session: Session) -> None:
        from firstfault._integrations.torch import distributed
        from firstfault._integrations.torch.capsule import constructors
        from firstfault._integrations.torch.hooks import (
            compiled,
            deletions,
            functions,
            graphs,
            loaders,
            modules,
            optimizers,
            transforms,
        )
        from firstfault._integrations.torch.tapes import TapeManager

        self.tapes = TapeManager(session)
        if crash_log.folder:  # first, so that the other hooks see a batch as it is after samples were dropped
            from firstfault._integrations.torch.hooks import fetches, workers

            fetches.install()
            workers.WorkerMonitor().install(restarts=session.policy == "skip")
        transforms.install()
        functions.install(session)
        for hooks in (modules, optimizers, loaders, compiled, graphs, constructors, distributed, deletions):
            hooks.install(self.tapes)
        modules.install_flushes(self.tapes)  # last, so that they run before the wrappers that pause the tape
        when_imported("datasets", _follow_tables)
        if session.quarantine:
            from firstfault._integrations.torch import quarantine

            quarantine.install(session.quarantine, str(session.folder))
        if session.trap:
            from firstfault._integrations.torch.trap import live

            live.install(session)

    def start(self, session: Session) -> None:
        self.tapes.start(session)

    def steps(self) -> int | None:
        return self.tapes.context.steps if hasattr(self, "tapes") and self.tapes.context.enabled else None

    def examine(self, error: BaseException) -> None:
        self.tapes.examine(error)

    def stop(self) -> None:
        self.tapes.stop()


integration = TorchIntegration()


def _follow_tables(datasets: ModuleType) -> None:
    if hasattr(getattr(datasets, "Dataset", None), "with_format"):  # many programs have a datasets.py of their own
        from firstfault._diagnosis.streams import lineage

        lineage.install(datasets)


def credit(updates: int) -> None:
    """Add updates that Keras has counted to PyTorch's count of steps."""
    if hasattr(integration, "tapes"):
        integration.tapes.context.steps += updates


def dropping_bad_samples(iterator: Any) -> Iterator[Any]:
    """Return the batches of a DataLoader's iterator under `skip`, for Keras's `fit`, during which no tape is on."""
    from firstfault._integrations.torch.hooks import loaders

    return loaders.dropping(integration.tapes, iterator) if hasattr(integration, "tapes") else iterator


def has_optimizers() -> bool:
    """Return whether the program has a PyTorch optimizer that does not stand in for one of Keras's."""
    optimizers = integration.tapes.diagnoser.optimizers if hasattr(integration, "tapes") else ()
    return not all(hasattr(optimizer, "stands_in") for optimizer in optimizers)
