"""The changes made to PyTorch. They are made once, and pass every call through while nothing is watching."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._base import crash_log

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter


def install(adapter: Adapter) -> None:
    from firstfault._integrations.torch import distributed
    from firstfault._integrations.torch.capsule import constructors
    from firstfault._integrations.torch.hooks import (
        attention,
        loaders,
        modules,
        optimizers,
        settling,
        tracers,
        transforms,
    )

    if crash_log.folder:  # first, so that the others see a batch as it is after records were dropped
        from firstfault._integrations.torch.hooks import fetches, restarts, workers

        fetches.install()
        workers.install()
        if adapter.judge.session.policy == "skip":
            restarts.install()
    for part in (modules, attention, transforms, optimizers, loaders, tracers, constructors, distributed, settling):
        part.install(adapter)
    session = adapter.judge.session
    if session.quarantine:
        from firstfault._integrations.torch import quarantine

        quarantine.install(session.quarantine, str(session.folder))
    if session.trap:
        from firstfault._integrations.torch.trap import live

        live.install(session)
