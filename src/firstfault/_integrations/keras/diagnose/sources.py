"""Finds the rows of a batch in data that `fit` loads as it goes: a PyDataset, a generator, a DataLoader or tf.data."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.search import records, rows
from firstfault._diagnosis.search.records import Located
from firstfault._diagnosis.search.rows import Batch, Trial
from firstfault._integrations.keras import compat
from firstfault._integrations.keras.diagnose.makers import BatchMaker, DatasetMaker, GeneratorMaker

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training

_AHEAD = 4  # batches that may have been loaded before their steps
_LONGEST_PASS = 100_000  # batches of a generator that may shuffle, and so meet a sample anywhere in a pass


class LoaderRecords(records.Records):
    """Loads the samples of a DataLoader's map-style dataset."""

    origin = "dataset"

    def __init__(self, loader: Any) -> None:
        self.loader, self.dataset, self._keys = loader, loader.dataset, list(range(len(loader.dataset)))
        while isinstance(self.dataset, sys.modules["torch"].utils.data.Subset):
            self.dataset, self._keys = self.dataset.dataset, [int(self.dataset.indices[key]) for key in self._keys]
        self.name = type(self.dataset).__name__

    def keys(self, like: Iterable[np.ndarray] = ()) -> Iterator[int]:
        return iter(self._keys)

    def load(self, key: int) -> Any:
        return self.dataset[key]

    def collate(self, samples: list[Any]) -> object:
        return self.loader.collate_fn(samples)

    def arrays_of(self, sample: Any) -> list[np.ndarray]:
        return [np.asarray(part) for part in keras.tree.flatten(sample) if part is not None]


def is_of(value: Any, module: str, name: str) -> bool:
    """Return whether a value is an instance of a class of a framework that may not be imported."""
    return (loaded := sys.modules.get(module)) is not None and isinstance(value, operator.attrgetter(name)(loaded))


def maker_of(data: Any, training: Training) -> BatchMaker | None:
    """Return what makes the batches of a PyDataset, or of the generator that `fit` began, again."""
    if isinstance(data, keras.utils.PyDataset):
        return DatasetMaker(data)
    is_known = training.generator is not None and data is training.data[0]
    return GeneratorMaker(data, *training.generator, _LONGEST_PASS) if is_known and training.generator else None


def records_of(data: Any, *, may_draw: bool = False) -> records.Records | None:
    """Return what loads the samples of a DataLoader or of a tf.data pipeline again."""
    if is_of(data, "torch", "utils.data.DataLoader") and not is_of(data.dataset, "torch", "utils.data.IterableDataset"):
        return LoaderRecords(data) if data.batch_sampler is not None else None
    if is_of(data, "tensorflow", "data.Dataset"):
        from firstfault._integrations.tensorflow.diagnose.pipelines import Pipeline

        return Pipeline(data, "the dataset given to fit", may_draw=may_draw)
    return None


def likely_batches(training: Training, dataset: Any) -> list[int]:
    """Return the numbers of a PyDataset's batches that `fit` was probably at."""
    positions = range(training.batches, training.batches + _AHEAD)
    orders = compat.batch_orders(getattr(dataset, "num_batches", None) or 0, training.epoch or 0)
    return [*positions, *(order[at] for order, at in itertools.product(orders, positions) if at < len(order))]


def name_rows(finding: Finding, training: Training, batch: Batch, bad: list[int], faulty: Trial) -> Finding:
    """Return the finding with the samples in these rows, if they are found. The program's code runs again for that."""
    data, fork = training.data[0], training.backend.can_fork()
    maker, held = maker_of(data, training), records_of(data)

    def search() -> Iterator[Finding]:
        found = None
        if maker is not None:
            maker.allow(seconds)
            trial = faulty if finding.kind == "exception" else None
            found = _in_batches(maker, likely_batches(training, data), batch, bad, trial)
        elif held is not None:
            found = records.find_rows(held, batch, bad, faulty, time.monotonic() + seconds)
        yield finding if found is None else found.blame_rows(finding, bad)

    with records.searching(finding) as seconds:
        if not seconds or (maker is None and not getattr(held, "calls_python", held is not None)):
            return next(search()) if seconds else finding
        return isolation.run(search, fork=fork and not is_of(data, "tensorflow", "data.Dataset")).result or finding


def described(maker: BatchMaker, number: int, keys: list[int], donor: int) -> Located:
    """Describe the samples that a maker's search has found."""
    stored = maker.stored(keys[0])
    found = Located(keys, maker.name, "rows", maker.dataset, stored)
    opened, shared = (
        files_opened_by(functools.partial(maker.make, number, maker.only(key))) for key in (keys[0], donor)
    )
    own = [os.path.abspath(path) for path in opened if path not in shared]
    cells = [cell for entry in stored.values() for cell in (entry.tolist() if hasattr(entry, "iloc") else [entry])]
    found.file = own[0] if len(own) == 1 else records.named_file(cells)
    found.identity = next(filter(None, (rows.identity_of(held, keys[0]) for held in maker.columns.values())), None)
    return found


def arrays_in(made: Any) -> list[np.ndarray]:
    """Return the arrays of a batch that the program has made."""
    return [np.asarray(leaf) for leaf in keras.tree.flatten(made) if leaf is not None]


def _in_batches(
    maker: BatchMaker, likely: list[int], batch: Batch, bad: list[int], faulty: Trial | None
) -> Located | None:
    """Find the batch with the bad rows, and then the samples. With `faulty`, a transform may have changed the rows."""

    def holds(row: int, made: Any) -> bool:
        if isinstance(made, Exception):
            return False
        parts = arrays_in(made)
        same = [
            {at for at, value in enumerate(part) if records.is_same(np.asarray(value), np.asarray(table[row]))}
            for part, table in zip(parts, batch.values(), strict=False)
        ]
        if same and set.intersection(*same):
            return True
        return (
            faulty is not None
            and any(same)
            and len(parts) == len(batch)
            and bool(faulty(dict(zip(batch, parts, strict=True))))
        )

    keys, first = list[int](), None
    for row in bad:
        shows = functools.partial(holds, row)
        number = next((number for number, made in maker.scan(likely) if shows(made)), None)
        if number is None or (found := maker.culprits(number, shows)) is None:
            return None
        likely = [number]
        keys += [key for key in found[0] if key not in keys]
        first = first or described(maker, number, *found)
    assert first is not None
    first.keys = keys
    first.sample = {**first.sample, "loaded": tuple(table[bad[0]] for table in batch.values())}
    return first
