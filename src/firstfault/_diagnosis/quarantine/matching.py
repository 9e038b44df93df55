"""Finds the indices that a quarantine file means in a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine.identity import FILES, Identity, identify, identify_files
from firstfault._diagnosis.quarantine.listing import Listing

_PROBE_SECONDS = 60.0


class Mismatch(Exception):
    """Says why a quarantine file is not for this dataset."""


def indices(listing: Listing, dataset: Any) -> set[int]:
    """Return the indices to leave out, or raise Mismatch."""
    wanted = listing.identity
    try:
        count = len(dataset) if hasattr(dataset, "__getitem__") else None
    except (TypeError, NotImplementedError):
        count = None
    if count is None:
        raise Mismatch(f"it was made for {wanted}, and this {type(dataset).__name__} has no numbered samples")
    if wanted.name == FILES:
        return _of_files(listing, dataset, count)
    found = Identity(type(dataset).__name__, count)
    if wanted.probes and not wanted.difference(found):
        found = identify(dataset, _PROBE_SECONDS, listing.entries)
    if difference := wanted.difference(found, listing.entries):
        raise Mismatch(difference + (". If you know better, delete its probe lines" if found.probes else ""))
    if wanted.probes and not wanted.comparable(found, listing.entries):
        say(f"no sample of {found} could be compared with the sweep's, so only its class and length were checked")
    return {int(key) for key in listing.left_out}


def _of_files(listing: Listing, dataset: Any, count: int) -> set[int]:
    """Match by file name. The same files in another folder will do, and so will any selection from the same folder."""
    wanted, other = listing.identity, f"this {type(dataset).__name__} has no list of files, one for each sample"
    home = os.path.join(wanted.folder, "")
    for paths in _lists_of_paths(dataset, count):
        found, names = identify_files(paths)
        if wanted.difference(found):
            if not os.path.join(found.folder, "").startswith(home):
                other = f"these are {found}"
                continue
            names = [os.path.abspath(path).removeprefix(home) for path in paths]
        known = set(names)  # a person may have written any other as a relative or an absolute path
        keys = {key if key in known else os.path.abspath(str(key)).removeprefix(home) for key in listing.left_out}
        return {index for index, name in enumerate(names) if name in keys}
    raise Mismatch(f"it was made for {wanted}, and {other}")


def _lists_of_paths(dataset: Any, count: int) -> Iterator[list[str]]:
    for candidate in (dataset, *getattr(dataset, "__dict__", {}).values()):
        is_array = hasattr(candidate, "tolist") and getattr(getattr(candidate, "dtype", None), "kind", "") in ("O", "U")
        if count and (isinstance(candidate, list | tuple) or (is_array and candidate.ndim)) and len(candidate) == count:
            items = [item[0] if isinstance(item, list | tuple) and item else item for item in candidate]
            if all(isinstance(item, str | os.PathLike) for item in items):
                paths = [os.fsdecode(item) for item in items]
                if any(map(os.path.isfile, paths)):  # labels are text too
                    yield paths
