"""Flower: the rounds on the server, each message on a client, and the SuperLink that `flwr run` starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._integrations.flower import state

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_installed = False


def start(session: Session) -> None:
    global _installed
    state.start(session)
    if not _installed:
        _installed = True
        from firstfault._integrations.flower import clients, command, servers, simulation, strategies

        for part in (clients, command, servers, simulation, strategies):
            part.install()


def examine(error: BaseException) -> None:
    """The hooks see each exception where Flower is about to catch it."""


def stop() -> None:
    state.start(None)
