"""Saves a Keras fault's capsule in isolation from the program, because its step is run once more."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule.keep import Work, keep
from firstfault._integrations.keras.step_window import BadStep

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training


def keep_capsule(training: Training, bad_step: BadStep, reported: Finding) -> None:
    """Save the capsule of a step that was reproduced, and leave the model as it was."""

    def write(folder: Path) -> None:
        from firstfault._integrations.keras.capsule import save

        save.write(folder, training, bad_step, reported)

    def isolate(work: Work) -> isolation.Outcome[str]:
        now = training.backend.snapshot()
        try:
            return isolation.run(work, fork=training.backend.can_fork())
        finally:
            training.backend.restore(now)

    if bad_step.finding is not None and bad_step.finding.confidence == "reproduced":
        keep(training.session, write, isolate)
