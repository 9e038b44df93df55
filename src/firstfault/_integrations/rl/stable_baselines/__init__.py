"""Stable-Baselines3. PyTorch's adapter watches its training, and this one traces bad inputs to environments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._diagnosis.environments import bad_values
from firstfault._integrations.rl.stable_baselines import hooks
from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session


class StableBaselinesIntegration(Integration):
    minimum_version, tested_version = "2.0", "2.9"

    def start(self, session: Session) -> None:
        hooks.post.start(session)
        hooks.install()

    def trace_back(self, finding: Finding) -> Finding:
        session = hooks.post.session
        return finding if session is None else bad_values.explain(finding, session.folder, "stable_baselines3")

    def stop(self) -> None:
        hooks.post.start(None)


integration = StableBaselinesIntegration()
