"""One package per framework, loaded when the program has imported that framework.

An adapter offers `start(session)`; `examine(error)`, for an exception that nothing caught; and `stop()`, after which
it may be started again with another session.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from types import ModuleType

    from firstfault._base.findings import Finding
    from firstfault._runtime.session import Session

ADAPTERS = {
    "flwr": "firstfault._integrations.flower",
    "jax": "firstfault._integrations.jax",
    "keras": "firstfault._integrations.keras",
    "numpy": "firstfault._integrations.numpy",
    "ray.rllib": "firstfault._integrations.rl.rllib",
    "stable_baselines3": "firstfault._integrations.rl.stable_baselines",
    "tensorflow": "firstfault._integrations.tensorflow",
    "torch": "firstfault._integrations.torch",
}


class Integrations:
    """The adapters of one session. One that fails is listed as unwatched, and the program goes on."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._frameworks: list[str] = []
        self._running: dict[str, ModuleType] = {}
        self.is_paused = False

    def attach(self, framework: str) -> None:
        if framework not in self._frameworks:
            self._frameworks.append(framework)
            if not self.is_paused:
                self._start(framework)

    def examine(self, error: BaseException) -> None:
        for framework, adapter in list(self._running.items()):
            try:
                adapter.examine(error)
            except Exception as failure:
                self._session.failed(f"the cause of an exception in {framework}", failure)

    def origin_of(self, arrays: Any) -> Finding | None:
        """Where the bad values in these arrays, which are leaving the process, were made."""
        adapters = [each for each in self._running.values() if hasattr(each, "origin_of")]
        return next(filter(None, (each.origin_of(arrays) for each in adapters)), None)

    def refine(self, finding: Finding) -> None:
        """A framework that is built on another may know better names."""
        for adapter in list(self._running.values()):
            with contextlib.suppress(Exception):  # the finding must be told in any case
                getattr(adapter, "refine", bool)(finding)

    def trace_back(self, finding: Finding) -> Finding:
        """A library that is built on the framework may know where a bad input came from."""
        for adapter in [each for each in self._running.values() if hasattr(each, "trace_back")]:
            finding = adapter.trace_back(finding)
        return finding

    def stop(self) -> None:
        self.is_paused = True
        while self._running:
            framework, adapter = self._running.popitem()
            try:
                adapter.stop()
            except Exception as failure:
                self._session.failed(f"the last step of {framework}", failure)

    def resume(self) -> None:
        self.is_paused = False
        for framework in self._frameworks:
            self._start(framework)

    def _start(self, framework: str) -> None:
        try:
            adapter = importlib.import_module(ADAPTERS[framework])
            adapter.start(self._session)
        except Exception as failure:
            self._session.failed(framework, failure)
        else:
            self._running[framework] = adapter
