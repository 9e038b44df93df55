"""Keras 3. It knows where a step begins and what its state is; the backend's own adapter diagnoses that step.

`hooks` reach into the framework, `training` finds the first bad step, `inquest` explains it and `judge` applies the
policy. The backend's adapter watches a loop of the program's own, and `telling` puts its findings in Keras's terms.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._integrations.keras.judge import Diagnoser
    from firstfault._runtime.session import Session

judge: Diagnoser | None = None


def start(session: Session) -> None:
    global judge
    if not str(getattr(sys.modules["keras"], "__version__", "")).startswith("3."):
        session.unwatched("keras (its adapter is for version 3)")
        return
    from firstfault._integrations.keras import hooks
    from firstfault._integrations.keras.judge import Diagnoser

    hooks.install()
    judge = Diagnoser(session)


def steps() -> int | None:
    """The updates so far, if Keras has trained a model."""
    return judge.steps if judge is not None and judge.has_trained else None


def refine(finding: Finding) -> None:
    if judge is not None:
        from firstfault._integrations.keras.telling import in_keras

        in_keras(finding)


def examine(error: BaseException) -> None:
    """A step that raises has been looked into by then."""


def stop() -> None:
    global judge
    judge = None
