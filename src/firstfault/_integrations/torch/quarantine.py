"""Makes DataLoaders leave out the samples that `run --quarantine` lists. Every other index keeps its meaning."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from firstfault._base import debug, isolation
from firstfault._base.errors import USAGE_STATUS
from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import applied, listing, matching
from firstfault._diagnosis.quarantine.identity import FILES, STREAM
from firstfault._diagnosis.quarantine.streams import Filtered
from firstfault._diagnosis.quarantine.wrapper import Subset
from firstfault._integrations.torch.compat import fetch
from firstfault._integrations.torch.loader_spec import innermost, through_subsets
from firstfault._native import find_instances
from firstfault._runtime.patch import Function, patch


def install(names: list[str], folder: str) -> None:
    """Patch DataLoader's sampler. `folder` is the attempt's, where the launcher has put a copy of each file."""
    quarantines = [_Quarantine(name, applied.copy_in(folder, position)) for position, name in enumerate(names)]
    if streams := [file for file in quarantines if file.listing.identity.source == STREAM]:
        patch(fetch._IterableDatasetFetcher, "__init__", functools.partial(_filtering, streams))
    quarantines = [file for file in quarantines if not file.listing.identity.source]
    known: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()

    def index_sampler(original: Any, loader: Any) -> Any:
        if loader not in known:
            known[loader] = set().union(*(file.left_out_of(loader.dataset) for file in quarantines))
        return _without(known[loader], loader) if known[loader] else original.fget(loader)

    patch(data.DataLoader, "_index_sampler", lambda original: property(functools.partial(index_sampler, original)))


def _filtering(files: list[_Quarantine], create: Function) -> Function:
    def wrapper(fetcher: Any, *args: Any, **kwargs: Any) -> None:
        create(fetcher, *args, **kwargs)
        for file in files:
            count = functools.partial(applied.count_record, file.path, file.name)
            fetcher.dataset_iter = Filtered(fetcher.dataset_iter, fetcher.dataset, file.listing, _has_peers(), count)

    return wrapper


class _Quarantine:
    """Matches one quarantine file against the program's datasets."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path
        self.listing = listing.read_whole(path)
        self._answers: dict[int, tuple[weakref.ref[Any], set[int] | str]] = {}
        self._exists = False

    def left_out_of(self, dataset: Any) -> set[int]:
        """Return the indices to leave out. Exit if none of the program's datasets is the one that was swept."""
        reasons: list[str] = []
        found = self._through(dataset, reasons)
        is_missing = self.listing.is_strict and not self._exists
        if is_missing and not any(isinstance(self._match(other), set) for other in self._candidates()):
            say(f"error: {self.name} is for a different dataset: {reasons[-1]}")
            raise SystemExit(USAGE_STATUS)
        return found

    def _through(self, dataset: Any, reasons: list[str]) -> set[int]:
        if isinstance(answer := self._match(dataset), set):
            applied.announce(self.path, self.name, len(answer))
            return answer
        reasons.append(answer)
        if isinstance(dataset, data.Subset | Subset):
            inner = self._through(dataset.dataset, reasons)
            return {at for at, index in enumerate(dataset.indices) if _number(index) in inner} if inner else set()
        if isinstance(dataset, data.ConcatDataset):
            parts = zip([0, *dataset.cumulative_sizes], dataset.datasets, strict=False)
            return {start + index for start, part in parts for index in self._through(part, reasons)}
        for part in list(getattr(dataset, "__dict__", {}).values()):  # a wrapper that adds a transform to a split
            if isinstance(part, data.Subset) and self._is_beneath(part) and _passes_on(dataset, part, self.listing):
                return self._through(part, reasons)
        return set()

    def _is_beneath(self, subset: Any) -> bool:
        return isinstance(self._match(innermost(subset)), set)

    def _match(self, dataset: Any) -> set[int] | str:
        """Return the indices, or why the list is not for this dataset."""
        if id(dataset) in self._answers and self._answers[id(dataset)][0]() is dataset:
            return self._answers[id(dataset)][1]
        answer: set[int] | str
        if isinstance(dataset, data.IterableDataset):
            answer = "an IterableDataset has no indices; pass its paths through firstfault.quarantined instead"
        else:
            try:
                answer, self._exists = matching.indices(self.listing, dataset), True
            except matching.Mismatch as error:
                answer = str(error)
        with contextlib.suppress(TypeError):  # a list
            self._answers[id(dataset)] = (weakref.ref(dataset), answer)
        return answer

    def _candidates(self) -> list[Any]:
        """List the objects that may be that dataset. A generator would keep any tuple being built from growing."""
        if (name := self.listing.identity.name) == FILES:
            return find_instances(data.Dataset)
        return [item for item in gc.get_objects() if type(item).__name__ == name]


def _passes_on(wrapper: Any, subset: Any, listed: listing.Listing) -> bool:
    """Return whether a dataset answers each index by loading the same index of a Subset that it holds."""

    def asks_the_same() -> bool:
        asked: list[Any] = []
        indices = subset.indices
        usable = (at for at in reversed(range(len(subset))) if through_subsets(subset, at)[1] not in listed.entries)
        tried = list(itertools.islice(usable, 3))
        subset.indices = _Noting(indices, asked)
        try:
            for at in tried:
                wrapper[at]
        finally:
            subset.indices = indices
        return len(wrapper) == len(subset) and asked == tried

    with debug.tolerate():
        return isolation.in_child(asks_the_same)
    return False


class _Noting:
    """Stands in for a Subset's indices, and notes which are asked for."""

    def __init__(self, indices: Any, asked: list[Any]) -> None:
        self._indices, self._asked = indices, asked

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        self._asked.append(at)
        return self._indices[at]


def _without(left_out: set[int], loader: Any) -> Any:
    batches = loader.batch_sampler
    in_step = isinstance(loader.sampler, data.DistributedSampler) or _has_peers()
    if batches is None:
        return _Sampler(loader.sampler, left_out, len(loader.dataset), in_step)
    if type(batches) is data.BatchSampler:
        kept = _Sampler(batches.sampler, left_out, len(loader.dataset), in_step)
        return (data.BatchSampler if in_step else _Batches)(kept, batches.batch_size, batches.drop_last)
    return _Sampler(batches, left_out, len(loader.dataset), in_step)


class _Batches(data.BatchSampler):
    """Moves a sample into a last batch of one, which leaving samples out may have made and BatchNorm refuses."""

    def __iter__(self) -> Iterator[list[int]]:
        batches = super().__iter__()
        sampler: Any = self.sampler
        if self.batch_size > 2 and not self.drop_last and sampler.leaves_one_over(self.batch_size):
            yield from itertools.islice(batches, len(self) - 2)
            if last := [index for batch in batches for index in batch]:
                yield from filter(None, (last[:-2], last[-2:]))
        yield from batches


def _has_peers() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


class _Sampler:
    """Filters a sampler of indices or of batches.

    A rank with fewer batches than the others would leave them waiting for ever. So when ranks are to stay `in_step`,
    each bad sample is replaced by the last good one, and none is dropped.
    """

    def __init__(self, sampler: Iterable[Any], left_out: set[int], count: int, in_step: bool) -> None:
        self._sampler: Any = sampler
        self._left_out, self._count, self._in_step = left_out, count, in_step

    def __iter__(self) -> Iterator[Any]:
        return self._replacing(iter(self._sampler)) if self._in_step else self._dropping(iter(self._sampler))

    def __len__(self) -> int:
        """Return the length: exact for samplers that go through their samples once, and for others an upper bound."""
        sampler, length = self._sampler, len(self._sampler)
        if self._in_step:
            return length
        if type(sampler) is data.SubsetRandomSampler:
            return length - sum(_number(index) in self._left_out for index in sampler.indices)
        once = isinstance(sampler, data.SequentialSampler | data.RandomSampler) and length == self._count
        return length - len(self._left_out) if once and not getattr(sampler, "replacement", False) else length

    def leaves_one_over(self, size: int) -> bool:
        """Return whether the last of several batches has one sample only because others are left out."""
        with contextlib.suppress(TypeError):  # a sampler need not have a length
            return len(self) > size and len(self) % size == 1 != len(self._sampler) % size
        return False

    def _dropping(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if not _is_batch(item):
                if _number(item) not in self._left_out:
                    yield item
            elif len(kept := [index for index in item if _number(index) not in self._left_out]) == len(item):
                yield item
            elif kept:
                yield kept

    def _replacing(self, items: Iterator[Any]) -> Iterator[Any]:
        good, waiting = None, []
        for item in items:
            waiting.append(item)
            indices = item if _is_batch(item) else [item]
            good = next((index for index in reversed(list(indices)) if _number(index) not in self._left_out), good)
            while waiting and good is not None:
                yield self._replaced(waiting.pop(0), good)
        for item in waiting:  # the sampler gave nothing but bad samples
            yield self._replaced(item, next(index for index in range(self._count) if index not in self._left_out))

    def _replaced(self, item: Any, good: Any) -> Any:
        if not _is_batch(item):
            return good if _number(item) in self._left_out else item
        bad = [_number(index) in self._left_out for index in item]
        return [good if is_bad else index for index, is_bad in zip(item, bad, strict=True)] if any(bad) else item


def _is_batch(item: Any) -> bool:
    return isinstance(item, list | range | tuple) or getattr(item, "ndim", 0) == 1


def _number(index: Any) -> int | None:
    try:
        return operator.index(index)
    except TypeError:
        return None
