"""The state of an adapter that hooks environments: its session, and a way to fail without hurting the program."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault._base.errors import Fault
from firstfault._diagnosis.environments.monitor import EnvMonitor

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

Result = TypeVar("Result")


class EnvHooks:
    def __init__(self, library: str) -> None:
        self.session: Session | None = None
        self._library = library
        self._lookouts: weakref.WeakKeyDictionary[Any, EnvMonitor] = weakref.WeakKeyDictionary()

    def start(self, session: Session | None) -> None:
        self.session = session
        self._lookouts.clear()

    def lookout(self, vector: Any) -> EnvMonitor:
        if (known := self._lookouts.get(vector)) is None:
            envs = vars(vector).get("envs")
            known = self._lookouts[vector] = EnvMonitor(type(vector).__name__, envs if type(envs) is list else ())
        return known

    def safely(self, check: Callable[..., Result], *arguments: Any) -> Result | None:
        if (session := self.session) is None:
            return None
        try:
            return check(*arguments)
        except Fault:
            raise
        except Exception as error:
            self.session = None
            session.failed(f"{self._library}'s environments", error)
            return None
