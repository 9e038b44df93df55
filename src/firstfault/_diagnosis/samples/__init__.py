"""Copies the sample that a finding blames, and stores it for `firstfault show`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, Literal

from firstfault._base.debug import tolerate
from firstfault._base.findings import Blamed, Finding

_UNLOADABLE = "FF1302"  # its `sample` is only what the dataset was making it from


def attach(
    finding: Finding,
    sample: object,
    *,
    source: str,
    keys: Iterable[Any],
    origin: Literal["dataset", "stream", "rows"],
    dataset: object = None,
    worker: int | None = None,
    identity: object = None,
    line: int | None = None,
) -> Finding:
    """Return a copy of the finding with `blamed` set. It can be pickled, so this may run in an isolated child.

    `sample` is the first blamed sample as the program's data holds it, or None if it cannot be loaded. `source` names
    its container, `keys` has the index or position of every blamed sample, and `identity` is the first one's id in the
    user's own table. `line` is its line in the finding's `data_file`, from 1.
    """
    from firstfault._diagnosis.quarantine.blamed import describe
    from firstfault._diagnosis.samples import excerpts, tables
    from firstfault._diagnosis.samples.copying import copy_fields

    keys = list(keys)
    blamed = Blamed(source, [_plain_key(key) for key in keys], origin, worker)
    blamed.dataset_id = None if dataset is None else id(dataset)
    if finding.data_file:  # read now, as the program may delete it on its way out
        blamed.file = excerpts.file_of(finding.data_file, with_start=sample is None, line=line)
    with tolerate():  # the sample's own code may run
        blamed.identity = None if identity is None else str(identity)
        blamed.content = None if sample is None else copy_fields(sample, dataset)
        rows, own_id = tables.rows_of(dataset, keys[0]) if origin == "dataset" and keys else ({}, None)
        blamed.identity = blamed.identity or own_id or tables.identity_in(sample)
        for name, row in rows.items():
            if sample is None or tables.adds_to(row, sample):
                blamed.row += copy_fields(row, dataset, name)
    with tolerate():
        blamed.description = describe(blamed, None if finding.code == _UNLOADABLE else sample, dataset)
    return dataclasses.replace(finding, blamed=blamed, sample_count=len(keys) or None)


def _plain_key(key: Any) -> int | str:
    if isinstance(key, str):
        return str(key)
    with tolerate():
        return operator.index(key)
    return repr(key)
