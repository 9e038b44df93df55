"""Stable-Baselines3. PyTorch's adapter watches its training, and this one traces bad inputs to environments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._diagnosis.environments import bad_values
from firstfault._integrations.rl.stable_baselines import vectors

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session


def start(session: Session) -> None:
    vectors.post.start(session)
    vectors.install()


def examine(error: BaseException) -> None:
    """PyTorch's adapter does, and its finding comes to `trace_back`."""


def trace_back(finding: Finding) -> Finding:
    session = vectors.post.session
    return finding if session is None else bad_values.explain(finding, session.folder, "stable_baselines3")


def stop() -> None:
    vectors.post.start(None)
