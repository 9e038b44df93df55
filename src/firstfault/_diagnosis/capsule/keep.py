"""Saves a capsule for the watched process. Whatever goes wrong, the fault must still be reported."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from firstfault._base import isolation
from firstfault._base.catalogue import Message
from firstfault._diagnosis.capsule import store
from firstfault._runtime.session import Session
from firstfault._store.runs import PRIVATE

HOLDS_DATA = "# The capsule holds data: the batch, the weights, your source and the values that the step read."
Work = Callable[[], Iterator[str]]  # yields why there is no capsule, or "" if there is one


class Refused(Exception):
    """Raised when no capsule is to be saved. Its message says why."""


def keep(
    session: Session,
    write: Callable[[Path], None],
    isolate: Callable[[Work], isolation.Outcome[str]] | None = None,
    weights: Path | None = None,
) -> None:
    """Have `write` fill the capsule's folder, or warn. If it runs the program's code, `isolate` must run it.

    The folder starts with a link to `weights`, which isolated code could not make. `write` removes it if it is unused.
    """
    if not session.capsule_limit or (folder := store.folder_for(session.folder)).exists():
        return
    draft = folder.with_suffix(".part")

    def work() -> Iterator[str]:
        try:
            write(draft)
            yield ""
        except Refused as refusal:
            yield str(refusal)

    try:
        draft.mkdir(PRIVATE)
        if weights is not None:
            with contextlib.suppress(OSError):  # a file system may have no links
                os.link(weights, draft / store.WEIGHTS)
        with isolation.may_write(draft):
            outcome = isolate(work) if isolate else isolation.Outcome(next(work()))
        if outcome.result != "":
            raise Refused(outcome.result or outcome.failure)
        draft.rename(folder)
    except Exception as error:
        message = Message("replay.not_saved", reason=str(error))
        session.warn(message.code, message.cause)
    else:
        session.saved("capsule", folder, [HOLDS_DATA])
    finally:
        shutil.rmtree(draft, ignore_errors=True)
