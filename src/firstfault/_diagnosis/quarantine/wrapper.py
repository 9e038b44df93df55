"""Implements `firstfault.quarantined`."""

from __future__ import annotations

import bisect
import os
import sys
from collections.abc import Sequence
from typing import Any

from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine import listing, matching, rows
from firstfault._diagnosis.quarantine.identity import ROWS, STREAM
from firstfault._diagnosis.quarantine.streams import Filtered


def quarantined(dataset: Any, file: str | os.PathLike[str]) -> Any:
    """Return the dataset without the samples in a quarantine file. A list gives a shorter list.

    So does an array or a table, for a file of rows. For a stream's file, it gives an iterator over one pass.
    Anything else gives a view, whose `indices` are those that are kept of its `dataset`.
    Raises ValueError if the file cannot be read, or was made for a different dataset.
    """
    try:
        if (listed := listing.read_whole(file)).identity.source == STREAM:
            return Filtered(iter(dataset), dataset, listed, in_step=False)
        left_out = matching.indices(listed, dataset)
    except matching.Mismatch as error:
        raise ValueError(f"{file} is for a different dataset: {error}") from None
    except UsageError as error:
        raise ValueError(str(error)) from None
    if isinstance(dataset, list | tuple) or (listed.identity.source == ROWS and hasattr(dataset, "shape")):
        return rows.without(dataset, left_out)
    # Faults are traced through PyTorch's own Subset to the index in the whole dataset.
    subset = getattr(sys.modules.get("torch.utils.data"), "Subset", Subset)
    return subset(dataset, Kept(len(dataset), left_out))


quarantined.__module__ = "firstfault"


class Kept(Sequence[int]):
    """Lists the indices that are not left out, in memory that does not grow with the dataset."""

    def __init__(self, count: int, left_out: set[int]) -> None:
        self._positions = range(count - len(left_out))
        self._kept_before = [index - earlier for earlier, index in enumerate(sorted(left_out))]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position := self._positions[position], range):
            return [self[at] for at in position]
        return position + bisect.bisect_right(self._kept_before, position)


class Subset:
    """Stands in for PyTorch's Subset in a program that has not imported it."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        return self.dataset[self.indices[position]]
