"""Defines what the integrations of reinforcement learning libraries have in common."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault._diagnosis.environments import bad_values
from firstfault._diagnosis.environments.monitor import EnvMonitor
from firstfault._runtime.guard import guard
from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session

Result = TypeVar("Result")


class EnvIntegration(Integration):
    """Monitors a library's vectors of environments, and traces a bad input back to one. PyTorch's watches training."""

    def __init__(self, library: str, package: str) -> None:
        super().__init__()
        self._package = package
        self._guard = guard(f"{library}'s environments", disable=lambda: setattr(self, "session", None))
        self._monitors: weakref.WeakKeyDictionary[Any, EnvMonitor] = weakref.WeakKeyDictionary()

    def start(self, session: Session) -> None:
        self._monitors.clear()

    def trace_back(self, finding: Finding) -> Finding:
        return finding if self.session is None else bad_values.explain(finding, self.session.folder, self._package)

    def monitor(self, vector: Any) -> EnvMonitor:
        """Return the monitor of a vector of environments."""
        if (known := self._monitors.get(vector)) is None:
            envs = vars(vector).get("envs")
            known = self._monitors[vector] = EnvMonitor(type(vector).__name__, envs if type(envs) is list else ())
        return known

    def guarded(self, check: Callable[..., Result], *arguments: Any) -> Result | None:
        """Call a check inside the guard, unless nothing is being watched."""
        return None if self.session is None else self._guard.call(check, *arguments)
