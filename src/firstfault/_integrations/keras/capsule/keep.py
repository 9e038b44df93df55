"""A capsule is written apart from the program, because its step is run once more."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule.keep import Refused, keep
from firstfault._integrations.keras.step_window import BadStep

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training


def keep_capsule(training: Training, culprit: BadStep, told: Finding) -> None:
    """It leaves the state as it was."""
    backend = training.backend

    def write_apart(folder: Path) -> None:
        def work() -> Iterator[bool]:
            from firstfault._integrations.keras.capsule.save import write

            write(folder, training, culprit, told)
            yield True

        now = backend.snapshot()
        try:
            outcome = isolation.run(work, fork=backend.can_fork())
        finally:
            backend.restore(now)
        if not outcome.result:
            raise Refused((outcome.failure or "").removeprefix("Refused: "))

    if culprit.finding is not None and culprit.finding.confidence == "reproduced":
        keep(training.session, write_apart)
