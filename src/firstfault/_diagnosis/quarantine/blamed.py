"""Describes a blamed sample and its dataset, so that a later run can recognise both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from firstfault._base import debug, isolation
from firstfault._base.findings import Blamed
from firstfault._diagnosis.quarantine import digests, streams, values
from firstfault._diagnosis.quarantine.identity import ROWS, Identity, identify
from firstfault._diagnosis.quarantine.rows import Rows

_PROBE_SECONDS = 5.0


@dataclass
class Description:
    """Holds what the quarantine file needs to know of a fault's data."""

    identity: Identity
    exact: str = ""  # the first sample's digests
    outline: str = ""
    is_finite: bool = True
    is_steady: bool = True  # loading it again gives the very same values
    is_filtered: bool = True  # `run --quarantine` can leave it out


def describe(blamed: Blamed, sample: object, dataset: Any) -> Description | None:
    """Return the description, or None if the samples have no numbers. The dataset's code runs in an isolated child."""
    if not blamed.keys or not all(type(key) is int and key >= 0 for key in blamed.keys):
        return None
    if blamed.origin == "rows":
        is_fit = isinstance(dataset, tuple) and (rows := Rows.of(dataset)) is not None
        identity = Identity(blamed.source, len(rows if is_fit and rows else dataset), source=ROWS)
        sample, dataset = rows[blamed.keys[0]] if is_fit and rows else sample, None
        found = Description(identity, is_filtered=is_fit)
    elif blamed.origin == "stream":
        is_loaders = values.is_a(dataset, "torch.utils.data", "IterableDataset")
        found = Description(Identity.of_stream(streams.name_of(dataset) if is_loaders else blamed.source))
        found.is_filtered = is_loaders and sample is not None
    else:
        found = Description(Identity(type(dataset).__name__, -1))
    shared = values.shared_by(dataset)
    if sample is not None:
        found.exact, found.outline = (digests.of(sample, shared, sort) for sort in (digests.EXACT, digests.OUTLINE))
        with debug.tolerate():
            found.is_finite = values.first_bad(sample, (), shared) is None
    if blamed.origin == "dataset":
        found.identity = isolation.in_child(lambda: identify(dataset, _PROBE_SECONDS, blamed.keys))
        found.is_steady = False  # its digest is used only once the dataset has changed
    elif blamed.origin == "stream" and found.is_filtered:
        found.is_steady = streams.is_steady(dataset)
    return found
