"""Finds the indices that a quarantine file means in a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import digests, limits
from firstfault._diagnosis.quarantine.identity import FILES, ROWS, Identity, identify, identify_files
from firstfault._diagnosis.quarantine.listing import Listing
from firstfault._diagnosis.quarantine.workers import Task, supervise

_PROBE_SECONDS = 60.0
_MOST_COMPARED = 64  # a longer list is a sweep's, which has every copy already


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
    if wanted.source == ROWS and wanted.length == count:  # any of the arrays that go together
        return _numbers(listing)
    if wanted.probes and not wanted.difference(found):
        found = identify(dataset, _PROBE_SECONDS, listing.entries)
    if difference := wanted.difference(found, listing.entries):
        if not listing.is_strict and found.probes and (moved := _look_for(listing, dataset)):
            return moved
        raise Mismatch(difference + (". If you know better, delete its probe lines" if found.probes else ""))
    if wanted.probes and not wanted.comparable(found, listing.entries):
        say(f"no sample of {found} could be compared with the sweep's, so only its class and length were checked")
    return _numbers(listing)


def rows(listing: Listing, arrays: Any) -> set[int]:
    """Return the rows to leave out of `Rows` that may or may not be the list's."""
    if len(arrays) != listing.identity.length:
        return set()
    search, listed = _Search(listing, arrays), _numbers(listing)
    if all(search.load(index) for index in listed if listing.entries[index].digest):
        return listed.union(*map(arrays.copies_of, listed if len(listed) <= _MOST_COMPARED else ()))
    return {index for index in range(len(arrays)) if search.load(index)}


def _numbers(listing: Listing) -> set[int]:
    return {key for key in listing.left_out if isinstance(key, int)}


def _look_for(listing: Listing, dataset: Any) -> set[int]:
    """Find the listed samples in a dataset that has changed, as one does that is shuffled or split without a seed."""
    say(f"this {listing.identity} differs from the list's, so the listed samples are being looked for in it")
    workers = len(os.sched_getaffinity(0))
    steps = supervise(_Search(listing, dataset), [(0, len(dataset))], workers, retries=0, timeout=_PROBE_SECONDS)
    expects_failures = any(not listing.entries[key].digest for key in listing.left_out)
    failed = [(index, tries[0][2]) for _, news in steps for index, _, tries in news]
    return {index for index, text in failed if text == _Search.FOUND or expects_failures}


class _Search(Task):
    """Picks out the samples that have a listed digest, and those at a listed index that are still plainly bad."""

    FOUND = b"found"

    def __init__(self, listing: Listing, dataset: Any) -> None:
        self._dataset, self._listed, self._limits = dataset, listing.left_out, listing.limits
        self._wanted = digests.Wanted([listing.entries[key].digest for key in self._listed], dataset)

    def load(self, index: int) -> bytes | None:
        try:
            sample = self._dataset[index]
        except Exception:
            return b""
        is_found = sample in self._wanted or (
            index in self._listed and limits.is_bad(sample, self._limits, self._dataset)
        )
        return self.FOUND if is_found else None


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
