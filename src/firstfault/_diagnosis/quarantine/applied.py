"""Keeps a copy of each list of `run --quarantine` in the attempt's folder, and tracks whether it was used."""

from __future__ import annotations

import contextlib
import os

from firstfault._base.terminal import counted, say
from firstfault._diagnosis.quarantine import listing
from firstfault._diagnosis.quarantine.identity import STREAM


def copy_in(folder: str, position: int) -> str:
    """Return the path of a list's copy."""
    return os.path.join(folder, f"quarantine-{position + 1}.txt")


def keep_copies(lists: list[listing.Listing], folder: str) -> None:
    """Write the copies, so that every process sees the same list whatever becomes of the file."""
    for position, listed in enumerate(lists):
        listing.write(copy_in(folder, position), listed)


def announce(copy: str, name: str, count: int) -> None:
    """Note that a list has been used, and say so in the one process that is first to use it."""
    with contextlib.suppress(OSError), open(f"{copy}.applied", "x"):
        say(f"leaving out {counted(count, 'sample')} that {name} lists")


def count_record(copy: str, name: str) -> None:
    """Note that a stream's record was left out."""
    with contextlib.suppress(OSError), open(f"{copy}.applied", "ab", buffering=0) as tally:
        tally.write(b".")
        if tally.tell() == 1:
            say(f"leaving out the records that {name} lists")


def tell_of_use(names: list[str], folder: str) -> None:
    """Print how many records each list took out of a stream, and a warning for each list that no process used."""
    for position, name in enumerate(names):
        if os.path.exists(tally := f"{(copy := copy_in(folder, position))}.applied"):
            if count := os.path.getsize(tally):
                say(f"{name} left a record out of a stream {counted(count, 'time')}", safe=True)
        elif os.path.exists(copy) and (source := listing.read(copy).identity.source):
            why = "no DataLoader met its records" if source == STREAM else "Keras's fit was not given its rows"
            say(f"warning: nothing in {name} was left out, because {why}", safe=True)
        else:
            say(
                f"warning: nothing in {name} was left out, because no DataLoader read its dataset directly or through "
                "Subset or ConcatDataset; wrap the dataset in firstfault.quarantined",
                safe=True,
            )
