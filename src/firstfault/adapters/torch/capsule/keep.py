"""Saving a capsule, as the watched process sees it: whatever goes wrong, the fault must still be reported."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from firstfault.adapters.torch.capsule import store

if TYPE_CHECKING:
    from firstfault.adapters.torch.watch.judge import Judge, Verdict


def keep_capsule(judge: Judge, verdict: Verdict, diverged: bool) -> None:
    session = judge.session
    if not session.capsule_limit or (verdict.plan is None and verdict.update is None):
        return
    folder = store.folder_for(session.folder, os.getpid())
    draft = folder.with_suffix(".part")

    def work() -> Iterator[bool]:
        from firstfault.adapters.torch.capsule.save import write

        yield from write(draft, session, verdict, diverged)

    try:
        outcome = judge.apart(work)
        failure = None if outcome.result else (outcome.failure or "").removeprefix("Refused: ")
        if failure is None:
            draft.rename(folder)
    except Exception as error:
        failure = str(error)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if failure is None:
        session.saved("capsule", folder, [])
    else:
        session.warn("FF0003", f"{store.REFUSAL}{failure}.")
