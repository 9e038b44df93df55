"""Keras 3. It knows where a step begins and what its state is; the backend's own adapter diagnoses that step.

`hooks` reach into the framework, `training` finds the first bad step, `inquest` explains it and `judge` applies the
policy. The backend's adapter watches a loop of the program's own, and `telling` puts its findings in Keras's terms.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._runtime.integration import Integration

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._integrations.keras.diagnoser import Diagnoser
    from firstfault._runtime.session import Session

judge: Diagnoser | None = None


class KerasIntegration(Integration):
    minimum_version, tested_version = "3.0", "3.16"

    def start(self, session: Session) -> None:
        global judge
        from firstfault._integrations.keras import hooks
        from firstfault._integrations.keras.diagnoser import Diagnoser

        hooks.install()
        judge = Diagnoser(session)

    def steps(self) -> int | None:
        """The updates so far, if Keras has trained a model."""
        return judge.steps if judge is not None and judge.has_trained else None

    def refine(self, finding: Finding) -> None:
        if judge is not None:
            from firstfault._integrations.keras.diagnose.naming import in_keras

            in_keras(finding)

    def stop(self) -> None:
        global judge
        judge = None


integration = KerasIntegration()
