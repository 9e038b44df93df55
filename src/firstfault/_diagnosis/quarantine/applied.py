"""Keeps a copy of each list of `run --quarantine` in the attempt's folder, and tracks whether it was used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import listing


def copy_in(folder: str, position: int) -> str:
    """Return the path of a list's copy."""
    return os.path.join(folder, f"quarantine-{position + 1}.txt")


def keep_copies(lists: list[listing.Listing], folder: str) -> None:
    """Write the copies, so that every process sees the same list whatever becomes of the file."""
    for position, listed in enumerate(lists):
        listing.write(copy_in(folder, position), listed)


def mark(copy: str, first: Callable[[], None]) -> None:
    """Note that a list has been used, and call `first` in the one process that is first to do so."""
    with contextlib.suppress(OSError), open(f"{copy}.applied", "x"):
        first()


def warn_of_unused(names: list[str], folder: str) -> None:
    """Print a warning for each list that no process used."""
    for position, name in enumerate(names):
        if not os.path.exists(f"{copy_in(folder, position)}.applied"):
            say(
                f"warning: nothing in {name} was left out, because no DataLoader read its dataset directly or through "
                "Subset or ConcatDataset; wrap the dataset in firstfault.quarantined",
                safe=True,
            )
