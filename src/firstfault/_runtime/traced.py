"""Defines what the integrations of JAX and TensorFlow, which both trace a step into a graph, have in common."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class _Local(threading.local):
    """Holds the function that is given the gradients of each eager backward pass on this thread."""

    listener: Callable[[list[Any]], None] | None = None


class TracedIntegration(Integration):
    """Holds the session's watcher, and lets Keras take over the steps that `fit` runs."""

    watcher: Any = None  # the hooks pass calls through while there is none
    local = _Local()

    def install(self, session: Session) -> None:
        # A child cannot read its parent's pending arrays: the threads that compute them are gone.
        os.register_at_fork(after_in_child=self._renew_watcher)

    def examine(self, error: BaseException) -> None:
        if self.watcher is not None:
            self.watcher.examine(error)

    def stop(self) -> None:
        watcher, self.watcher = self.watcher, None
        if watcher is not None:
            watcher.finish()

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which this thread's steps are left to another integration."""
        return contextlib.nullcontext() if self.watcher is None else self.watcher.paused()

    def add_steps(self, updates: int) -> None:
        """Advance the step number by updates that another integration has logged."""
        if self.watcher is not None:
            self.watcher.add_steps(updates)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[list[Any]], None]) -> Iterator[None]:
        """Pass the gradients of each eager backward pass on this thread to `listener`."""
        self.local.listener = listener
        try:
            yield
        finally:
            self.local.listener = None

    def _renew_watcher(self) -> None:
        if self.watcher is not None:
            self.watcher = type(self.watcher)(self.watcher.session)
