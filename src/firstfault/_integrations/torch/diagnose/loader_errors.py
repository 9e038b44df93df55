"""Loads a batch that has raised again in an isolated child, and makes a finding of what the experiments show."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._base.isolation import forked
from firstfault._base.opened_files import files_opened_by
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import loading, sample_files
from firstfault._diagnosis.exceptions.loading import Cause, Search, Signature
from firstfault._diagnosis.exceptions.loading_findings import Describer, Named
from firstfault._diagnosis.exceptions.unloadable import same_place
from firstfault._diagnosis.streams.reading import Unreadable
from firstfault._integrations.torch.diagnose.samples import underlying
from firstfault._integrations.torch.diagnose.stream_errors import StreamDescriber, StreamSubject
from firstfault._integrations.torch.hooks.loaders import Batch, StreamBatch
from firstfault._integrations.torch.loader_spec import LoaderSpec

_FROM_WORKER = re.compile(r"Caught (\w+) in DataLoader worker process (\d+)\.")
_GOLDEN = 0.6180339887  # its multiples spread evenly, and fall into no period of the data


@dataclass
class FailedBatch:
    """Holds what it takes to load a batch again as it was loaded when it raised."""

    batch: Batch
    spec: LoaderSpec
    signature: Signature
    place: Place  # of the program's loop
    step: int
    private: bool
    worker: int | None
    base_seed: int

    @classmethod
    def of(cls, iterator: Any, batch: Batch, error: Exception, step: int, private: bool) -> FailedBatch:
        """Describe the batch for which the iterator is raising this exception."""
        workers, start = iterator._num_workers, getattr(iterator, "_worker_init_fn", None)
        spec = LoaderSpec(iterator._dataset, batch.collate, batch.batched, iterator._index_sampler, workers, start)
        signature, worker = Signature.of(error), 0 if workers else None
        with debug.tolerate():  # the program's own class of exception may fail to print
            text = "\n".join(map(str, (*error.args, getattr(error, "message", ""))))
            if workers and (sent := _FROM_WORKER.search(text)):
                signature, worker = Signature(sent[1], text), int(sent[2])
        return cls(batch, spec, signature, Place.here(), step, private, worker, iterator._base_seed)

    @property
    def is_stream(self) -> bool:
        """Return whether the dataset is an iterable one."""
        return self.spec.is_stream


@dataclass
class Answer:
    """Holds what the experiments came to."""

    finding: Finding | None = None
    droppable: list[tuple[Any, Finding]] = field(default_factory=list)  # each sample's key and finding, or none at all
    spares: list[Any] = field(default_factory=list)  # the keys of samples that pass
    ran_out_of_time: bool = False


def investigate(failed: FailedBatch, seconds: float, most_dropped: int = 0) -> Answer:
    """Return the fault, if the exception depends on the batch. Up to `most_dropped` samples get a finding each."""

    def work() -> Iterator[Answer]:
        if not forked.is_child:  # a dataset's reads cannot be undone on a thread
            return
        began = time.monotonic()
        try:
            yield from _answers(failed, seconds, most_dropped)
        except loading.OutOfTime:
            yield Answer(ran_out_of_time=True)
        except Unreadable:
            yield Answer(ran_out_of_time=time.monotonic() - began > seconds)

    outcome = isolation.run(work, fork=True)
    if outcome.failure:
        debug.log(f"the samples could not be loaded again: {outcome.failure}")
    return outcome.result or Answer()


def load_in_child(failed: FailedBatch) -> tuple[Any] | Signature:
    """Load the batch as a worker would, and return it or what it raises. Raises ChildFailed."""

    def load() -> tuple[Any] | Signature:
        try:
            _become_worker(failed)
            return (failed.batch.fetch(failed.batch.indices()),)
        except Exception as error:
            return Signature.of(error)

    return isolation.in_child(load)


def _become_worker(failed: FailedBatch) -> None:
    if not failed.is_stream:  # a stream's worker starts when it is read again
        failed.spec.prepare(failed.worker, failed.base_seed + (failed.worker or 0), failed.step)


class _MapSubject:
    """Loads the samples of a map-style dataset one at a time, in whichever way the loader asks for them."""

    def __init__(self, failed: FailedBatch) -> None:
        self._batch, self._spec, self._dataset = failed.batch, failed.spec, failed.spec.dataset
        self.keys = failed.batch.indices()
        self.usual_size: int | None = getattr(self._spec.sampler, "batch_size", None)
        self._is_listed = not self._batch.batched and isinstance(self._batch.index, list)
        self._joins_itself = self._is_listed  # the dataset gives whole batches

    def seed(self, number: int) -> None:
        self._spec.prepare(None, number, 0)

    def load(self, key: Any) -> Any:
        if not self._batch.batched:
            return self._dataset[[key] if self._is_listed else key]
        if not getattr(self._dataset, "__getitems__", None):
            return self._dataset[key]
        loaded = self._dataset.__getitems__([key])
        if isinstance(loaded, list) and len(loaded) == 1:
            return loaded[0]
        self._joins_itself = True
        return loaded

    def collate(self, keys: list[Any], samples: list[Any]) -> object:
        if self._joins_itself:
            return self._batch.fetch(keys)
        return self._batch.collate(samples if self._batch.batched else samples[0])

    def others(self, count: int) -> list[Any]:
        own, found = set(map(repr, self.keys)), list[Any]()
        with debug.tolerate():  # a dataset need not know its length
            if all(type(key) is int for key in self.keys):
                length = len(self._dataset)
                found = [int(length * (at * _GOLDEN % 1)) for at in range(4 * count)]
        with debug.tolerate():
            for index in () if found else itertools.islice(self._spec.sampler, count + 1):
                found += Batch(self._batch.dataset, index, self._batch.collate, self._batch.batched).indices()
        return [key for shown, key in {repr(key): key for key in found}.items() if shown not in own][:count]

    def name(self, key: Any) -> Named:
        dataset, index = self._dataset, key
        with debug.tolerate():  # the index may be past the end of a Subset
            dataset, index = underlying(dataset, key)
        return Named(dataset, index, type(dataset).__name__)

    def is_past_end(self, cause: Cause, row: int) -> bool:
        """Return whether the sample raises the IndexError that an index far past the end of the data does."""
        if cause.stage != "loading" or not isinstance(error := cause.blamed[row], IndexError):
            return False
        dataset, index, _ = self.name(self.keys[row])
        if type(index) is not int:
            return False
        ends = [index + 1, 2 * index + (1 << 20)]
        with contextlib.suppress(TypeError):
            ends.append(max(len(dataset) - 1, index))
        for end in ends:
            try:
                dataset[[end] if self._is_listed else end]
            except Exception as other:
                if same_place(error, other):
                    continue
            return False
        return True


def _answers(failed: FailedBatch, seconds: float, most_dropped: int) -> Iterator[Answer]:
    """Yield the answer, and then a better one if only the tracing of native code finds the sample's file."""
    _become_worker(failed)
    loading.note_connections()
    batch, signature = failed.batch, failed.signature
    subject = StreamSubject(batch, signature, seconds) if isinstance(batch, StreamBatch) else _MapSubject(failed)
    search = Search(subject, signature, seconds)
    cause = subject.raising_record() if isinstance(subject, StreamSubject) and subject.has_raised else search.run()
    if cause is None:
        return
    worker = None if failed.worker is None else {"id": failed.worker, "seed": failed.base_seed + failed.worker}
    kind = StreamDescriber if failed.is_stream else Describer
    describer = kind(subject, cause, search.samples, failed.place, failed.private, step=failed.step, worker=worker)
    rows = list(cause.blamed)

    def answer(opened: sample_files.Opened) -> Answer:
        whole = describer.finding(rows, opened)
        dropped = rows if whole.can_skip_sample and len(rows) <= most_dropped else []
        each = [describer.finding([row], opened) for row in dropped] if dropped[1:] else [whole]
        return Answer(whole, [(subject.keys[row], it) for row, it in zip(dropped, each, strict=False)], cause.controls)

    yield (first := answer(files_opened_by))
    lacks_file = rows and not failed.is_stream and first.finding and not first.finding.data_file
    if lacks_file and (opened := sample_files.trace_native_opens()):
        with contextlib.suppress(loading.Untestable):
            if (second := answer(opened)).finding and second.finding.data_file:
                yield second
