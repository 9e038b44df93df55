"""Saves a PyTorch fault's capsule in isolation from the program, because its step is run once more."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._diagnosis.capsule.keep import keep

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser, Diagnosis


def keep_capsule(diagnoser: Diagnoser, diagnosis: Diagnosis, diverged: bool) -> None:
    """Save the capsule, if the diagnosis has a step or an update to run again."""

    def write(folder: Path) -> None:
        from firstfault._integrations.torch.capsule import save

        save.write(folder, diagnoser.session, diagnosis, diverged)

    if diagnosis.plan is not None or diagnosis.update is not None:
        keep(diagnoser.session, write, diagnoser.isolated)
