"""Watches Keras 3, which knows where a step begins and what its state is. The backend's integration diagnoses it.

`hooks` patch Keras, `training` finds the first bad step with `checks`, `diagnose` explains it, and `diagnoser` applies
the policy. A loop of the program's own is watched by the backend's integration, and `refine` renames its findings.
"""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._integrations.keras.diagnoser import Diagnoser
    from firstfault._integrations.keras.training import Training
    from firstfault._runtime.session import Session


class _ThreadState(threading.local):
    """Holds the watched call of `fit` or `train_on_batch` that this thread is in."""

    training: Training | None = None


class KerasIntegration(Integration):
    """Watches `fit`, `train_on_batch`, and the weights that a program sets or loads."""

    minimum_version, tested_version = "3.7", "3.16"
    diagnoser: Diagnoser | None = None
    thread = _ThreadState()

    def install(self, session: Session) -> None:
        from firstfault._integrations.keras import hooks

        if session.quarantine:  # first, so that the hooks see the arrays whole, and number their rows as the user does
            from firstfault._integrations.keras import quarantine

            quarantine.install(session.quarantine, str(session.folder))
        hooks.install()

    def start(self, session: Session) -> None:
        from firstfault._integrations.keras.diagnoser import Diagnoser

        self.diagnoser = Diagnoser(session)
        if session.policy == "skip":
            from firstfault._integrations.keras import skipping

            skipping.install()

    def examine(self, error: BaseException) -> None:
        from firstfault._integrations.keras import hooks

        if self.diagnoser is not None and (training := hooks.training_behind(error)) is not None:
            self.diagnoser.explain_exception(training, error)

    def stop(self) -> None:
        self.diagnoser = None

    def steps(self) -> int | None:
        return self.diagnoser.steps if self.diagnoser is not None and self.diagnoser.has_trained else None

    def refine(self, finding: Finding) -> None:
        from firstfault._integrations.keras.diagnose.naming import use_keras_names

        use_keras_names(finding)

    def capsule_objects(self, framework: str) -> ModuleType | None:
        module = f"{__name__}.capsule.{'in_torch' if framework == 'torch' else 'objects'}"  # in_torch imports PyTorch
        return importlib.import_module(module) if sys.modules["keras"].backend.backend() == framework else None


integration = KerasIntegration()
