"""A DataLoader's way of loading, for the experiment that tests a record after a crash."""

from __future__ import annotations

import contextlib
import operator
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch.utils.data._utils import fetch, worker


@dataclass
class Loading:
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
    def of_loader(cls, loader: DataLoader[Any]) -> Loading:
        return cls(loader.dataset, loader.collate_fn, loader._auto_collation, loader._index_sampler)

    @classmethod
    def of_iterator(cls, it: Any) -> Loading:
        return cls(
            it._dataset, it._collate_fn, it._auto_collation, it._index_sampler, it._num_workers, it._worker_init_fn
        )

    def prepare(self, number: int | None, seed: int | None, attempt: int) -> None:
        torch.set_num_threads(1)
        if seed is not None or attempt:
            _seed((seed or 0) + attempt, number or 0)
        if number is not None:
            info: Any = {"id": number, "num_workers": self.workers, "seed": seed, "dataset": self.dataset}
            worker._worker_info = worker.WorkerInfo(**info)
            if self.start_worker is not None:
                self.start_worker(number)

    def load(self, key: Any, listed: bool) -> object:
        fetcher = fetch._MapDatasetFetcher(self.dataset, self.batched, self.collate, False)
        return fetcher.fetch([key] if self.batched or listed else key)

    def batches(self) -> Iterator[object]:
        fetcher = fetch._IterableDatasetFetcher(self.dataset, self.batched, self.collate, False)
        with contextlib.suppress(StopIteration):
            for keys in self.sampler:
                yield fetcher.fetch(keys)

    def others(self, key: Any) -> list[Any]:
        """Near and far, because bad records come in runs."""
        if not isinstance(key, int):
            return []
        count = len(self.dataset) if hasattr(self.dataset, "__len__") else key + 1
        spread = dict.fromkeys((key + offset) % count for offset in (count // 2, -1, count // 3, 1))
        return [other for other in spread if other != key]

    def underlying(self, key: Any) -> Any:
        dataset = self.dataset
        while isinstance(dataset, Subset):
            key = dataset.indices[key]
            dataset = dataset.dataset
        return plain_key(key)


def innermost(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def plain_key(key: Any) -> Any:
    try:
        return operator.index(key)
    except TypeError:
        return key


def _seed(seed: int, number: int) -> None:
    """As a worker seeds itself."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(worker._generate_state(seed - number, number))
