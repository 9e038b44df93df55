"""TensorFlow. `hooks` reach into the framework, `watcher` follows the steps, and `diagnose` finds a fault's origin."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstfault.session import Session


def start(session: Session) -> None:
    from firstfault.adapters.tensorflow import hooks

    hooks.install(session)


def examine(error: BaseException) -> None:
    from firstfault.adapters.tensorflow import hooks

    if hooks.watcher is not None:
        hooks.watcher.examine(error)


def stop() -> None:
    from firstfault.adapters.tensorflow import hooks

    hooks.remove()
