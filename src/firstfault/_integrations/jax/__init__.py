"""JAX. `hooks` reach into the framework, `watcher` decides what is a fault, and `diagnose` finds its origin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class JaxIntegration(Integration):
    minimum_version, tested_version = "0.10", "0.10"

    def start(self, session: Session) -> None:
        from firstfault._integrations.jax import hooks, unseen

        hooks.install(session)
        unseen.install()

    def examine(self, error: BaseException) -> None:
        from firstfault._integrations.jax import jitted

        if jitted.watcher is not None:
            jitted.watcher.finish(fatal=True)

    def stop(self) -> None:
        from firstfault._integrations.jax import hooks

        hooks.remove()


integration = JaxIntegration()
