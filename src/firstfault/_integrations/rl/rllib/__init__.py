"""RLlib. PyTorch's adapter watches its learners, and this one adds what RLlib hides from that."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from firstfault._diagnosis.environments import bad_values
from firstfault._integrations.rl.rllib import hooks, learners
from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session

_SAFE_CLIP = (
    "Pass learner_class=firstfault.guards.rllib.with_safe_clip(YourLearner) to config.learners(), "
    "then find out why these gradients are so large."
)


class RLlibIntegration(Integration):
    minimum_version, tested_version = "2.9", "2.55"

    def start(self, session: Session) -> None:
        hooks.post.start(session)
        hooks.install()
        learners.install()

    def trace_back(self, finding: Finding) -> Finding:
        if finding.code == "FF0601" and any(f"{os.sep}rllib{os.sep}" in frame.file for frame in finding.stack[:1]):
            clip = finding.stack[0]
            notes = (
                [] if clip == finding.location else [f"the clip is RLlib's {clip.function}, at {clip.file}:{clip.line}"]
            )
            return dataclasses.replace(finding, fix=_SAFE_CLIP, notes=[*finding.notes, *notes])
        session = hooks.post.session
        return finding if session is None else bad_values.explain(finding, session.folder, "rllib")

    def stop(self) -> None:
        hooks.post.start(None)


integration = RLlibIntegration()
