"""Flower: the rounds on the server, each message on a client, and the SuperLink that `flwr run` starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._integrations.flower import state
from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_installed = False


class FlowerIntegration(Integration):
    minimum_version, tested_version = "1.23", "1.42"

    def start(self, session: Session) -> None:
        global _installed
        state.start(session)
        if not _installed:
            _installed = True
            from firstfault._integrations.flower import clients, command, servers, simulation, strategies

            for part in (clients, command, servers, simulation, strategies):
                part.install()

    def stop(self) -> None:
        state.start(None)


integration = FlowerIntegration()
