"""Describes a blamed sample and its dataset, so that a later run can recognise both."""

from __future__ import annotations

import sys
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
    is_array: bool = False  # it is a row of an array, a table or a list
    is_generator: bool = False  # it comes from a stream that the program's own loop reads
    column: str | None = None  # if it is a row of a stream's item: the path of an array that has the rows


def describe(blamed: Blamed, sample: object, dataset: Any) -> Description | None:
    """Return the description, or None if the samples have no numbers. The dataset's code runs in an isolated child."""
    is_unplaced = blamed.origin == "stream" and sample is not None  # its digest finds it, wherever it comes
    if not (blamed.keys or is_unplaced) or not all(type(key) is int and key >= 0 for key in blamed.keys):
        return None
    if blamed.origin == "rows":
        is_pair = type(dataset) is tuple and len(dataset) == 2 and "keras" in sys.modules
        given = Rows.of_fit(*dataset) if is_pair else None
        is_array = isinstance(dataset, list) or bool(getattr(dataset, "shape", ()))
        length = len(given or dataset) if given or is_array else max(blamed.keys) + 1  # else it is not known
        found = Description(Identity(blamed.source, length, source=ROWS), is_filtered=given is not None)
        found.is_array = is_array
        sample, dataset = given[blamed.keys[0]] if given else sample, None
    elif blamed.origin == "stream":
        is_loaders = values.is_a(dataset, "torch.utils.data", "IterableDataset")
        found = Description(Identity.of_stream(streams.name_of(dataset) if is_loaders else blamed.source))
        found.is_filtered = is_loaders and sample is not None
        found.is_generator = dataset is None and sample is not None and blamed.source.isidentifier()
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
