"""The launcher's part in `run --quarantine`: each attempt keeps a copy of its lists, and learns if they were used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import listing


def copy_in(folder: str, position: int) -> str:
    return os.path.join(folder, f"quarantine-{position + 1}.txt")


def read_lists(names: list[str]) -> list[listing.Listing]:
    return [listing.read_whole(name) for name in names]


def keep_copies(lists: list[listing.Listing], folder: str) -> None:
    """So that every process sees the same list, whatever becomes of the file."""
    for position, each in enumerate(lists):
        listing.write(copy_in(folder, position), each)


def mark(copy: str, first: Callable[[], None]) -> None:
    with contextlib.suppress(OSError), open(f"{copy}.applied", "x"):
        first()


def warn_of_unused(names: list[str], folder: str) -> None:
    for position, name in enumerate(names):
        if not os.path.exists(f"{copy_in(folder, position)}.applied"):
            say(
                f"warning: nothing in {name} was left out, because no DataLoader read its dataset directly or through "
                "Subset or ConcatDataset; wrap the dataset in firstfault.quarantined",
                safe=True,
            )
