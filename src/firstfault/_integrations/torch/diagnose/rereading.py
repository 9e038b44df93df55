"""Reads an IterableDataset again as one worker of a DataLoader read it. Only for an isolated child."""

from __future__ import annotations

import collections
import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, graph_settings

from firstfault._base import isolation
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.streams import reading
from firstfault._diagnosis.streams.records import copied
from firstfault._diagnosis.streams.tracking import Narrowing
from firstfault._integrations.torch.compat import fetch, worker
from firstfault._integrations.torch.hooks.loaders import StreamBatch
from firstfault._integrations.torch.hooks.passes import parts_of
from firstfault._integrations.torch.loader_spec import LoaderSpec


class WorkerStream:
    """Starts the pass of a batch's worker again, as often as it is asked."""

    def __init__(self, batch: StreamBatch) -> None:
        self.dataset, self._batch = batch.dataset(), batch
        self.parts, loader = parts_of(self.dataset), batch.loader()
        self.name = next((type(part) for part in self.parts if not _is_wrapper(part)), type(self.dataset)).__name__
        self._start_worker = None if loader is None else loader.worker_init_fn
        self.is_exact = False  # also go through the earlier passes of a persistent worker, which may change its state

    @contextlib.contextmanager
    def opened(
        self, narrowing: Narrowing | None = None, *, alone: bool = False, other_seed: int = 0
    ) -> Iterator[Iterator[Any]]:
        """Give an iterator from the first record. With `alone`, the worker is the only one and so reads every shard."""
        began, number = self._batch.began, self._batch.worker
        before = [(vars(part), dict(vars(part))) for part in self.parts if hasattr(part, "__dict__")]
        info, threads = worker._worker_info, torch.get_num_threads()
        try:
            for part, attributes in zip(self.parts, began.attributes, strict=False):
                attributes.restore(part)
            if began.random is not None:
                began.random[0].restore()
                torch.default_generator.set_state(began.random[1])
            number, workers = (0, 1) if alone and number is not None else (number, began.workers)
            spec = LoaderSpec(self.dataset, _as_is, False, None, workers, self._start_worker)
            if began.shared_seed is not None and isinstance(self.dataset, IterDataPipe):
                graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(began.shared_seed))
            spec.prepare(number, None if number is None else began.seed + number, other_seed)
            for _ in range(began.number if self.is_exact else 0):
                collections.deque(self._records(), 0)
            with (narrowing or contextlib.nullcontext)():
                yield self._records()
        finally:
            worker._worker_info = info
            torch.set_num_threads(threads)
            for attributes_now, saved in before:  # a worker_init_fn may have cut the dataset down to its shard
                attributes_now.update(saved)

    @staticmethod
    def random_state() -> bytes:
        """Return the states of the generators that a worker seeds, to tell whether the stream draws from them."""
        return pickle.dumps((HostState.now(), torch.default_generator.get_state().tolist()))

    def _records(self) -> Iterator[Any]:
        # Through the fetcher, which leaves out what is quarantined.
        records = fetch._IterableDatasetFetcher(self.dataset, False, _as_is, False).dataset_iter
        return reading.counted(map(next, itertools.repeat(records)))  # an iterator need not have `__iter__`


def records_at(batch: StreamBatch, positions: list[int]) -> dict[int, Any]:
    """Return the records at these positions, as far as the stream has them. Raises what the stream raises."""

    def read() -> dict[int, Any]:
        with WorkerStream(batch).opened() as records:
            numbered = enumerate(itertools.islice(records, max(positions) + 1))
            return {position: copied(record) for position, record in numbered if position in wanted}

    def in_child() -> dict[int, Any] | Exception:
        try:
            return reading.within(reading.SECONDS_TO_READ, read)
        except Exception as error:
            return error

    wanted = set(positions)
    if isinstance(found := isolation.in_child(in_child), Exception):
        raise found
    return found


def _is_wrapper(part: object) -> bool:
    return type(part).__module__.startswith("accelerate.")


def _as_is(record: Any) -> Any:
    return record
