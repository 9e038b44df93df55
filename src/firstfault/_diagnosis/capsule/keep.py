"""Saving a capsule, as the watched process sees it: whatever goes wrong, the fault must still be reported."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault._base import isolation
from firstfault._diagnosis.capsule import store

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

HOLDS_DATA = "# The capsule holds data: the batch, the weights, your source and the values that the step read."


class Refused(Exception):
    """Its message says why there is no capsule."""


def keep(session: Session, write: Callable[[Path], None]) -> None:
    """Every capsule is saved through this. `write` makes the folder that it is given, or raises."""
    if not session.capsule_limit or (folder := store.folder_for(session.folder, os.getpid())).exists():
        return
    draft = folder.with_suffix(".part")
    try:
        with isolation.may_write(draft):
            write(draft)
        draft.rename(folder)
    except Exception as error:
        session.warn("FF0003", f"{store.REFUSAL}{error}.")
    else:
        session.saved("capsule", folder, [HOLDS_DATA])
    finally:
        shutil.rmtree(draft, ignore_errors=True)
