"""Watches Flower: the rounds on the server, each message on a client, and the SuperLink that `flwr run` starts."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault._runtime.guard import guard
from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._diagnosis.federation.validator import RoundValidator
    from firstfault._runtime.session import Session

FRAMEWORK = "flwr"
Result = TypeVar("Result")


class FlowerIntegration(Integration):
    """Holds what Flower's hooks share."""

    minimum_version, tested_version = "1.23", "1.42"

    def __init__(self) -> None:
        super().__init__()
        self.is_watching = False
        self.local = threading.local()  # the hooked calls that this thread is inside
        self.loops = {"start": 0, "fit": 0}  # how many calls of Strategy.start and of Server.fit are running
        self.dead_actors: dict[str, Any] = {}  # by id, the round and the turn that each died in
        self._guard = guard(FRAMEWORK, disable=self.stop, blind=True, framework=FRAMEWORK)
        self._validator: RoundValidator | None = None
        self._lock = threading.Lock()

    def install(self, session: Session) -> None:
        from firstfault._integrations.flower.hooks import clients, command, servers, simulation, strategies

        for hooks in (clients, command, servers, simulation, strategies):
            hooks.install()

    def start(self, session: Session) -> None:
        self.is_watching, self._validator = True, None

    def stop(self) -> None:
        self.is_watching, self._validator = False, None

    def check(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result | None:
        """Call one of our checks inside the guard. Return None if it fails, or if Flower is no longer watched."""
        return self._guard.call(function, *args, **kwargs) if self.is_watching else None

    @property
    def validator(self) -> RoundValidator:
        """Return the session's validator. It is made on demand, as most of Flower's processes never need one."""
        with self._lock:
            if self._validator is None:
                from firstfault._diagnosis.federation.validator import RoundValidator

                assert self.session is not None
                self._validator = RoundValidator(self.session, FRAMEWORK)
            return self._validator


integration = FlowerIntegration()
