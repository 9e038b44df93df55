"""Starts and stops the integrations of one session."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING

from firstfault._base import debug
from firstfault._base.import_hook import FRAMEWORKS
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._runtime.integration import Integration
    from firstfault._runtime.session import Session


class IntegrationRegistry:
    """Holds the integrations of one session. One that fails is listed as unwatched, and the program goes on."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._frameworks: list[str] = []
        self._running: dict[str, Integration] = {}
        self.is_paused = False

    def attach(self, framework: str) -> None:
        """Watch a framework that the program has just imported."""
        if framework not in self._frameworks:
            self._frameworks.append(framework)
            if not self.is_paused:
                self._start(framework)

    def examine(self, error: BaseException) -> None:
        """Have each integration look for a fault behind an uncaught exception."""
        for framework, integration in list(self._running.items()):
            self._guard(f"the cause of an exception in {framework}", framework).call(integration.examine, error)

    def origin_of_sent(self, arrays: object) -> Finding | None:
        """Return where the bad values were made in arrays that are leaving the process."""
        return next(filter(None, (running.origin_of_sent(arrays) for running in list(self._running.values()))), None)

    def refine(self, finding: Finding) -> None:
        """Let each integration put the finding into its own names."""
        for integration in list(self._running.values()):
            guard(session=self._session).call(integration.refine, finding)

    def trace_back(self, finding: Finding) -> Finding:
        """Return the finding with what any integration knows of the source of its input."""
        for integration in list(self._running.values()):
            finding = integration.trace_back(finding)
        return finding

    def stop(self) -> None:
        """Stop every integration, until `resume`."""
        self.is_paused = True
        while self._running:
            framework, integration = self._running.popitem()
            try:
                self._guard(f"the last step of {framework}", framework).call(integration.stop)
            finally:
                integration.session = None

    def resume(self) -> None:
        """Start again every integration that has been attached."""
        self.is_paused = False
        for framework in self._frameworks:
            self._start(framework)

    def _start(self, framework: str) -> None:
        session, version = self._session, getattr(sys.modules.get(framework.partition(".")[0]), "__version__", "")
        what = framework
        with guard(lambda: what, framework=framework, session=session):
            package = importlib.import_module(f"firstfault._integrations.{FRAMEWORKS[framework][0]}")
            integration: Integration = package.integration
            debug.log(f"watching {framework} {version}, tested up to {integration.tested_version}")
            if [] < _numbers(version, integration.minimum_version) < _numbers(integration.minimum_version):
                what = f"{framework} {version} (firstfault needs {integration.minimum_version} or later)"
                return session.unwatched(what, "old-version", framework=framework)
            is_newer = _numbers(version, integration.tested_version) > _numbers(integration.tested_version)
            what = f"{framework} {version}, which is newer than any that was tested" if is_newer else framework
            integration.session = session
            if not integration.is_installed:
                integration.is_installed = integration.is_half_installed = True
                integration.install(session)
                integration.is_half_installed = False
            elif integration.is_half_installed:
                raise RuntimeError("its hooks could not be installed earlier in this process")
            integration.start(session)
            self._running[framework] = integration

    def _guard(self, what: str, framework: str) -> guard:
        return guard(what, framework=framework, session=self._session)


def _numbers(version: object, like: str = "0.0.0") -> list[int]:
    """Return as many of a version's numbers as `like` has, so that a pre-release counts as its release."""
    return [int(number) for number in re.findall(r"\d+", str(version))[: like.count(".") + 1]]
