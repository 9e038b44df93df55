"""TensorFlow. `hooks` reach into the framework, `watcher` follows the steps, and `diagnose` finds a fault's origin."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class TensorFlowIntegration(Integration):
    minimum_version, tested_version = "2.16", "2.22"

    def start(self, session: Session) -> None:
        from firstfault._integrations.tensorflow import hooks

        hooks.install(session)

    def steps(self) -> int | None:
        """The updates so far, if TensorFlow has trained a model."""
        watcher = getattr(sys.modules.get(f"{__name__}.hooks"), "watcher", None)
        return None if watcher is None else watcher.steps or None

    def examine(self, error: BaseException) -> None:
        from firstfault._integrations.tensorflow import hooks

        if hooks.watcher is not None:
            hooks.watcher.examine(error)

    def stop(self) -> None:
        from firstfault._integrations.tensorflow import hooks

        hooks.remove()


integration = TensorFlowIntegration()
