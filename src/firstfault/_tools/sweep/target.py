"""Describes the data that a sweep reads, and how the program would load it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firstfault._diagnosis.quarantine import values
from firstfault._diagnosis.quarantine.identity import Identity


@dataclass
class Target:
    """Holds a dataset or a stream, with what is known of its DataLoader."""

    dataset: Any
    identity: Identity | None = None  # if the dataset does not give it
    is_collated: bool = True  # its samples are put into batches as they are
    collate: Callable[[list[Any]], object] | None = None  # None if it is not known
    is_batch_of_one: bool = False
    is_filtered: bool = True  # `run --quarantine` can leave its samples out
    workers: int = 0
    become_worker: Callable[[int], object] = bool

    @classmethod
    def of_loader(cls, loader: Any, dataset: Any) -> Target:
        """Describe a DataLoader's dataset, or a part of it."""
        from firstfault._integrations.torch.loader_spec import LoaderSpec

        batches, workers = loader.batch_sampler, loader.num_workers
        spec = LoaderSpec(loader.dataset, loader.collate_fn, batches is not None, None, workers, loader.worker_init_fn)
        target = cls(dataset, None, spec.batched, spec.collate, getattr(batches, "batch_size", None) == 1)
        if workers:
            target.workers = workers
            target.become_worker = lambda number: spec.prepare(number, number + 1, 0)
        return target

    @property
    def is_stream(self) -> bool:
        """Return whether the samples can be read only in order."""
        is_numbered = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        return values.is_a(self.dataset, "torch.utils.data", "IterableDataset") or not is_numbered
