"""A capsule is written apart from the program, because its step is run once more."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._diagnosis.capsule.keep import Refused, keep

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.judge import Diagnoser, Verdict


def keep_capsule(judge: Diagnoser, verdict: Verdict, diverged: bool) -> None:
    def write_apart(folder: Path) -> None:
        def work() -> Iterator[bool]:
            from firstfault._integrations.torch.capsule.save import write

            write(folder, judge.session, verdict, diverged)
            yield True

        if not (outcome := judge.apart(work)).result:
            raise Refused((outcome.failure or "").removeprefix("Refused: "))

    if verdict.plan is not None or verdict.update is not None:
        keep(judge.session, write_apart)
