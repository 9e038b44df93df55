"""Watches JAX: `hooks` patch it, `watcher` and `checks` find a bad step, and `diagnose` finds the origin."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from firstfault._runtime.traced import TracedIntegration

if TYPE_CHECKING:
    from firstfault._integrations.jax.watcher import Watcher
    from firstfault._runtime.session import Session


class JaxIntegration(TracedIntegration):
    """Watches the calls of jitted functions."""

    minimum_version, tested_version = "0.8.2", "0.12"
    watcher: Watcher | None

    def __init__(self) -> None:
        super().__init__()
        # A framework that passes its variables as plain lists adds a function that names them by their shapes.
        self.namers: list[Callable[[list[tuple[int, ...]]], list[str] | None]] = []
        self._undo: list[Callable[[], None]] = []

    def install(self, session: Session) -> None:
        from firstfault._integrations.jax import hooks

        super().install(session)
        hooks.install()

    def start(self, session: Session) -> None:
        from firstfault._integrations.jax import compat, hooks
        from firstfault._integrations.jax.watcher import Watcher

        compat.require_internals()
        self._undo += hooks.watch_jit()
        self.watcher = Watcher(session)

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()
        super().stop()


integration = JaxIntegration()
