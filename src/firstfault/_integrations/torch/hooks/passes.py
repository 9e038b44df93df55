"""Notes how a DataLoader's pass over an IterableDataset began, and counts the batches of each worker."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.utils.data import IterableDataset

from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.streams.state import Attributes

_MOST_PARTS = 32


class Pass:
    """Holds what it takes to read one pass again. It does not refer to the dataset."""

    def __init__(self, iterator: Any, earlier: Pass | None = None) -> None:
        """Begin a pass. `earlier` is the one before it, if the same workers go on with their copies of the dataset."""
        self.workers: int = iterator._num_workers
        self.seed: int = iterator._base_seed
        self.shared_seed: int | None = getattr(iterator, "_shared_seed", None)  # of a DataPipe
        self.number: int = 0 if earlier is None else earlier.number + 1
        self.asked = collections.Counter[int | None]()  # batches, by worker
        self.attributes: list[Attributes] = (
            list(map(Attributes, parts_of(iterator._dataset))) if earlier is None else earlier.attributes
        )
        self.random = None if self.workers else (HostState.now(), torch.default_generator.get_state())

    def next_positions(self, worker: int | None, size: int) -> range:
        """Count a batch that this worker is asked for, and return the positions of its records."""
        self.asked[worker] = count = self.asked[worker] + 1
        return range((count - 1) * size, count * size)


def parts_of(dataset: Any) -> list[Any]:
    """Return a stream and the streams that it wraps, outermost first."""
    found = [dataset]
    for part in found:
        for value in list(getattr(part, "__dict__", {}).values()):
            for inner in value if type(value) in (list, tuple) and len(value) <= _MOST_PARTS else [value]:
                is_stream = IterableDataset in type(inner).__mro__
                if is_stream and len(found) < _MOST_PARTS and not any(inner is known for known in found):
                    found.append(inner)
    return found
