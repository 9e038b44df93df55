"""Watches TensorFlow: `hooks` patch it, `watcher` and `checks` find a bad step, and `diagnose` finds the origin."""

from __future__ import annotations

import atexit
from typing import TYPE_CHECKING

from firstfault._runtime.traced import TracedIntegration

if TYPE_CHECKING:
    from firstfault._integrations.tensorflow.watcher import Watcher
    from firstfault._runtime.session import Session


class TensorFlowIntegration(TracedIntegration):
    """Watches gradient tapes and the calls of traced functions."""

    minimum_version, tested_version = "2.16", "2.22"
    watcher: Watcher | None

    def install(self, session: Session) -> None:
        from firstfault._integrations.tensorflow import hooks

        super().install(session)
        hooks.install()
        atexit.register(self.stop)  # the session's own handler may come after TensorFlow has shut down

    def start(self, session: Session) -> None:
        from firstfault._integrations.tensorflow.watcher import Watcher

        self.watcher = Watcher(session)

    def steps(self) -> int | None:
        return None if self.watcher is None else self.watcher.steps or None


integration = TensorFlowIntegration()
