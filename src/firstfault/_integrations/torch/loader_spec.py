"""Loads samples as a DataLoader does, for the experiment that tests one after a crash."""

from __future__ import annotations

import contextlib
import operator
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from firstfault._integrations.torch.compat import fetch, worker

if TYPE_CHECKING:
    from firstfault._diagnosis.quarantine.identity import Identity

_PROBE_SECONDS = 2.0


@dataclass
class LoaderSpec:
    """The parts of a DataLoader that load its samples."""

    dataset: Any
    collate: Callable[..., Any]
    batched: bool
    sampler: Any
    workers: int = 0
    start_worker: Callable[[int], object] | None = None

    def __post_init__(self) -> None:
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.name = type(innermost(self.dataset)).__name__

    @classmethod
    def of_loader(cls, loader: DataLoader[Any]) -> LoaderSpec:
        """Take them from a loader without workers."""
        return cls(loader.dataset, loader.collate_fn, loader._auto_collation, loader._index_sampler)

    @classmethod
    def of_iterator(cls, it: Any) -> LoaderSpec:
        """Take them from the iterator of a loader with workers."""
        return cls(
            it._dataset, it._collate_fn, it._auto_collation, it._index_sampler, it._num_workers, it._worker_init_fn
        )

    def prepare(self, number: int | None, seed: int | None, attempt: int) -> None:
        """Seed this process and set it up as the worker of this number, if any."""
        torch.set_num_threads(1)
        if seed is not None or attempt:
            _seed((seed or 0) + attempt, number or 0)
        if number is not None:
            info: Any = {"id": number, "num_workers": self.workers, "seed": seed, "dataset": self.dataset}
            worker._worker_info = worker.WorkerInfo(**info)
            if self.start_worker is not None:
                self.start_worker(number)

    def load(self, key: Any, listed: bool) -> object:
        """Load and collate one sample."""
        fetcher = fetch._MapDatasetFetcher(self.dataset, self.batched, self.collate, False)
        return fetcher.fetch([key] if self.batched or listed else key)

    def batches(self) -> Iterator[object]:
        """Yield the batches of an iterable dataset."""
        fetcher = fetch._IterableDatasetFetcher(self.dataset, self.batched, self.collate, False)
        with contextlib.suppress(StopIteration):
            for keys in self.sampler:
                yield fetcher.fetch(keys)

    def others(self, key: Any) -> list[Any]:
        """Return other keys to compare with, near and far, because bad samples come in runs."""
        if not isinstance(key, int):
            return []
        count = len(self.dataset) if hasattr(self.dataset, "__len__") else key + 1
        spread = dict.fromkeys((key + offset) % count for offset in (count // 2, -1, count // 3, 1))
        return [other for other in spread if other != key]

    def identity(self, key: Any, probed: bool) -> Identity:
        """Describe the dataset beneath any subsets, with digests of some other samples if it is to be `probed`."""
        from firstfault._diagnosis.quarantine.identity import Identity, identify

        dataset, index = through_subsets(self.dataset, key)
        return identify(dataset, _PROBE_SECONDS, [index]) if probed else Identity(self.name, len(dataset))

    def underlying(self, key: Any) -> Any:
        """Return a key's index in the dataset beneath any subsets."""
        return plain_key(through_subsets(self.dataset, key)[1])


def through_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the dataset and the index that an index of nested Subsets refers to."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, dataset.indices[index]
        index = index.item() if hasattr(index, "item") else index
    return dataset, index


def innermost(dataset: Any) -> Any:
    """Return the dataset beneath any subsets."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def plain_key(key: Any) -> Any:
    """Return a key as an int if it is any kind of integer."""
    try:
        return operator.index(key)
    except TypeError:
        return key


def _seed(seed: int, number: int) -> None:
    """Seed the generators as a worker does."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(worker._generate_state(seed - number, number))
