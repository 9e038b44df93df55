"""Tests whether a sample, loaded again, brings a fault back.

A row of a batch may hold more than its own sample: a random transform, or a partner that was mixed in. So the suspect
is loaded many times, and other samples are loaded with the same seeds. It is blamed only if it fails and they do not.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base import isolation
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.compat import worker
from firstfault._integrations.torch.hooks.loaders import Batch, StreamBatch
from firstfault._integrations.torch.loader_spec import LoaderSpec

# Replays with these tensors in place of those with the given ids. True if the fault comes, None if something else does.
Trial = Callable[[Mapping[int, Tensor]], bool | None]
Loaded = dict[int, Tensor]  # by position among the tensors of a batch

_CONTROLS = 7
_FEWEST_FAILURES, _DRAWS, _DRAWS_FOR_STORED = 8, 24, 96
_LARGEST_CHANCE = 1e-3
_DRAWS_AT_ONCE, _BYTES_AT_ONCE = 12, 64 << 20


@contextlib.contextmanager
def seeding(batch: Batch) -> Iterator[Callable[[int], None]]:
    """Prepare a child process to load as the batch's loader does, and give a function that seeds its generators."""
    loader, threads, info = batch.loader(), torch.get_num_threads(), worker._worker_info
    workers, start = (0, None) if loader is None else (loader.num_workers, loader.worker_init_fn)
    start = None if isinstance(batch, StreamBatch) else start  # it runs when the stream is read again
    loading = LoaderSpec(batch.dataset(), batch.collate, batch.batched, None, workers, start)
    try:
        loading.prepare(0 if workers else None, 0, 0)
        yield lambda seed: loading.prepare(None, seed, 0)
    finally:
        worker._worker_info = info
        torch.set_num_threads(threads)


def load(batch: Batch, indices: list[Any]) -> list[Tensor]:
    """Load a batch of these samples in an isolated child, always with the same seed, and return its tensors."""

    def in_child() -> list[Tensor]:
        with seeding(batch):
            return [tensor.detach().clone() for tensor in _native.tensors_in(batch.fetch(indices))]

    return isolation.in_child(in_child)


def same(one: Tensor, other: Tensor) -> bool:
    """Return whether two dense tensors are equal, with NaN equal to NaN."""
    if (one.shape, one.dtype, one.layout) != (other.shape, other.dtype, torch.strided):
        return False
    other = other.to(one.device)
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


@dataclass
class Reloader:
    """Loads a suspect and control samples many times, and replays the step with each load."""

    batch: Batch
    held: Loaded  # what the step was given
    trial: Trial
    blamed: list[int]  # the rows without which the step is healthy
    others: list[Any]  # the indices of samples that are not suspected
    by_rows: bool  # one sample can be loaded alone, and put into its row
    position: int | None  # of the tensor that arrived with the bad value, if one did

    def __post_init__(self) -> None:
        self._indices = self.batch.indices()
        self._healthy_rows = [row for row in range(len(self._indices)) if row not in self.blamed]
        self._controls = min(_CONTROLS, len(self._healthy_rows) or 1) if self.by_rows else 1
        self._tried: list[tuple[Loaded, bool | None]] = []

    def brings_back(self, row: int, is_stored: Callable[[], bool]) -> bool:
        """Return whether the sample in this row fails in most loads, and clearly more often than others do.

        A NaN that is stored in the sample counts however rarely it shows, as it does under a random crop.
        """
        failures = alone = others_alone = 0
        stored = None
        for draws, (own, controls) in enumerate(self._draws(row), 1):
            fails, controls_fail = self._fails(own, [row]), self._fails(controls, self._control_rows(row))
            failures += fails is True
            alone += fails is True and controls_fail is False
            others_alone += fails is False and controls_fail is True
            is_usual = 2 * failures >= max(draws, 2 * _FEWEST_FAILURES)
            if not is_usual and draws >= 2 * _FEWEST_FAILURES and stored is None:
                stored = self.position is not None and is_stored()
            if (is_usual or stored) and _chance(alone, others_alone, self._controls) < _LARGEST_CHANCE:
                return True
            if stored is False or (draws >= _DRAWS and not stored):
                break
        return False

    def _control_rows(self, row: int) -> list[int]:
        return [row, *self._healthy_rows[1 : self._controls]]

    def _draws(self, row: int) -> Iterator[tuple[Loaded, Loaded]]:
        done = 0
        while done < _DRAWS_FOR_STORED:
            drawn = isolation.in_child(lambda first=done: self._load_draws(row, first))  # type: ignore[misc]
            done += len(drawn)
            yield from drawn

    def _load_draws(self, row: int, first: int) -> list[tuple[Loaded, Loaded]]:
        drawn: list[tuple[Loaded, Loaded]] = []
        suspect, size = self._indices[row], 0
        with seeding(self.batch) as seed:
            # Each child starts from the same state of a dataset's own generator.
            for _ in range(first * (1 + self._controls) if first else 0):
                self.batch.fetch([suspect])
            while len(drawn) < _DRAWS_AT_ONCE and size < _BYTES_AT_ONCE:
                number = first + len(drawn)
                shift = number if len(self._indices) == 1 else 0  # a sample from outside the batch may be bad too
                controls = [self.others[(shift + at) % len(self.others)] for at in range(self._controls)]
                parts = []
                for index in (suspect, *controls):
                    seed(number)
                    fetched = _native.tensors_in(self.batch.fetch(self._batch_with(index, row)))
                    parts.append({position: fetched[position].detach().clone() for position in self.held})
                    size += sum(tensor.element_size() * tensor.numel() for tensor in parts[-1].values())
                joined = {at: torch.cat([part[at] for part in parts[1:]]) for at in self.held} if parts[2:] else None
                drawn.append((parts[0], joined or parts[1]))
        return drawn

    def _batch_with(self, index: Any, row: int) -> list[Any]:
        if self.by_rows:
            return [index]
        rest = [self.others[-1] if at in self.blamed else own for at, own in enumerate(self._indices)]
        return [*rest[:row], index, *rest[row + 1 :]]

    def _fails(self, loaded: Loaded, rows: list[int]) -> bool | None:
        if self.position in loaded and not tensors.any_bad([loaded[self.position]]):
            return False
        for earlier, outcome in self._tried:
            if all(same(earlier[position], tensor) for position, tensor in loaded.items()):
                return outcome
        given = {id(held): self._placed(held, loaded[position], rows) for position, held in self.held.items()}
        self._tried = [*self._tried[-4:], (loaded, outcome := self.trial(given))]
        return outcome

    def _placed(self, held: Tensor, loaded: Tensor, rows: list[int]) -> Tensor:
        loaded = loaded.to(held.device)
        if not self.by_rows or not self._healthy_rows:
            return loaded
        whole = held.detach()[[self._healthy_rows[-1] if at in self.blamed else at for at in range(len(held))]]
        whole = whole.to(torch.promote_types(whole.dtype, loaded.dtype))  # as collating them would
        whole[rows] = loaded.to(whole.dtype)
        return whole


def _chance(alone: int, others_alone: int, controls: int) -> float:
    """Return the chance that the suspect fails alone this often, if it is no different from each of the controls."""
    count, share = alone + others_alone, 1 / (controls + 1)
    return sum(math.comb(count, k) * share**k * (1 - share) ** (count - k) for k in range(alone, count + 1))
