"""Finds the sample that is to blame, by replaying the step with others in its place."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, default_collate

from firstfault import _native
from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.samples import attach
from firstfault._diagnosis.streams.huggingface import identity_of
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose import arrays, reloading
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.refetch import OriginGuess, trace_sample, with_note
from firstfault._integrations.torch.diagnose.reloading import Reloader, Trial
from firstfault._integrations.torch.diagnose.replay import gradient_norms
from firstfault._integrations.torch.hooks.loaders import Batch, StreamBatch
from firstfault._integrations.torch.loader_spec import through_subsets
from firstfault._integrations.torch.names import Names

_SPARES = _MOST_BATCHES = 4
_SECONDS_TO_EXPERIMENT = 180


def check_time(began: float) -> None:
    """Raise TimeoutError if the experiments that began then have taken too long."""
    if time.monotonic() - began > _SECONDS_TO_EXPERIMENT:
        raise TimeoutError("the step is too slow to replay once for each test of its samples")


def with_sample(
    finding: Finding, plan: Plan, trial: Trial, bad_input: tuple[Batch, int] | None = None
) -> Iterator[Finding]:
    """Yield the finding with its sample, and then with the line of the dataset that made the bad value.

    `bad_input` is the batch that came with the bad value, and the position of that tensor, if one did.
    """
    if not plan.batches:
        from firstfault._integrations.torch.diagnose.generators import with_generators_record

        if (named := arrays.with_row(finding, plan, trial)) is not None:
            yield named
        yield from with_generators_record(finding, plan, trial, named)
    position = None if bad_input is None else bad_input[1]
    for batch in plan.batches[-_MOST_BATCHES:] if bad_input is None else bad_input[:1]:
        if not batch.indices() or batch.dataset() is None:
            continue
        if isinstance(batch, StreamBatch):
            from firstfault._integrations.torch.diagnose.streams import with_record

            for finding in with_record(finding, plan, batch, trial, position):  # noqa: B020
                yield finding
            if finding.blamed is not None:
                return
            continue

        def is_stored(index: Any, batch: Batch = batch, seen: Finding = finding) -> bool:
            return position is not None and trace_sample(seen, batch, [index], position, Names()).is_stored

        search = SampleSearch(plan, batch, trial, position)
        rows = search.suspects()
        try:
            blamed = search.confirmed(rows, is_stored)
        except isolation.ChildFailed as failure:
            yield with_note(finding, f"no sample is blamed, as the samples could not be loaded again: {failure}")
            return
        if blamed:
            yield (finding := with_blamed_samples(finding, batch, blamed))
        elif rows:
            listed = f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}"
            why = "a random transform, a sample that was mixed in, or a file that has changed is likely"
            note = f"the fault is in {listed} of the batch, but loading that sample again does not bring it back: {why}"
            yield (finding := with_note(finding, OriginGuess(note)))
        if position is not None:
            traced = trace_sample(finding, batch, blamed[:1] or batch.indices(), position, Names()).finding
            yield dataclasses.replace(traced, notes=list(dict.fromkeys([*finding.notes, *traced.notes])))
        if rows:
            return


def with_overflowing_sample(finding: Finding, plan: Plan, parameters: list[Tensor], norm: float) -> Iterator[Finding]:
    """Yield the finding with the sample that makes these parameters' gradients, of true `norm`, too large to square."""
    plan = dataclasses.replace(plan, suspects=parameters, parameters=[*plan.parameters, *parameters])
    limit = min(math.sqrt(torch.finfo(parameter.dtype).max) for parameter in parameters)
    began = time.monotonic()

    def replayed_norm(substitutes: Mapping[int, Tensor]) -> float:
        check_time(began)
        return math.hypot(*next(gradient_norms(plan, substitutes), [math.nan]))

    # A replay leaves out what the program did to the gradients afterwards, such as dividing them by a loss scale.
    if not 0 < (whole := replayed_norm({})) < math.inf:
        return

    def overflows(substitutes: Mapping[int, Tensor]) -> bool | None:
        found = replayed_norm(substitutes) / whole * norm
        return None if math.isnan(found) else found > limit

    yield from with_sample(finding, plan, overflows)


def try_other_samples(plan: Plan, trial: Trial) -> None:
    """Run the trial on a mix of samples from outside the batch, which may lack something, such as a second class."""
    if (batch := plan.batches[-1]).indices() and batch.dataset() is not None:
        SampleSearch(plan, batch, trial, None).try_spares()


class SampleSearch:
    """Searches one batch for the samples that cause the fault."""

    def __init__(self, plan: Plan, batch: Batch, trial: Trial, position: int | None) -> None:
        self._batch, self._trial, self._position = batch, trial, position
        self._indices, self._fails_alone = batch.indices(), bool(plan.error)
        self._held: dict[int, Any] = {i.batch[1]: i.value for i in plan.held() if i.batch and i.batch[0] is batch}
        self._spares = spares_for(batch)
        count = len(self._indices)
        self._has_rows = all(t.layout == torch.strided and t.shape[:1] == (count,) for t in self._held.values())
        # Any other collate function may sort the samples, mix them, or lay them along another axis.
        self._by_rows = self._has_rows and batch.collate is default_collate
        self._loads_the_same = False

    def suspects(self) -> list[int]:
        """Return the rows of the batch without which the step is healthy."""
        if (found := self._search()) or self._by_rows or not self._has_rows:
            return found
        # Collating without the longest sample changes the padded length, which the recorded step may have built in.
        if self._keeps_rows_in_order():
            self._by_rows = self._loads_the_same = True
            return self._search()
        # A random transform may have hidden the bad value from the search. Loading these again will tell.
        bad = [] if self._position is None else self._bad_rows()
        return bad if len(bad) == 1 < len(self._indices) else []

    def try_spares(self) -> None:
        """Run the trial on a batch of the same size that holds only samples from outside this one."""
        if self._spares:
            count = len(self._indices)
            self._faulty([count + row % len(self._spares) for row in range(count)])

    def confirmed(self, rows: list[int], is_stored: Callable[[Any], bool]) -> list[Any]:
        """Return the loader's indices of those samples in these rows that bring the fault back when loaded again."""
        suspects = {repr(self._indices[row]): row for row in reversed(rows)}
        others = [index for index in self._indices if repr(index) not in suspects] or self._spares
        if not self._loads_the_same:
            reloader = Reloader(self._batch, self._held, self._trial, rows, others, self._by_rows, self._position)
            suspects = {
                key: row
                for key, row in suspects.items()
                if others and reloader.brings_back(row, functools.partial(is_stored, self._indices[row]))
            }
        return [self._indices[row] for row in sorted(suspects.values())]

    def _keeps_rows_in_order(self) -> bool:
        """Tries two orders, as a batch that is mixed with its own rotation or reversal passes for one of them."""
        rows = list(range(len(self._indices)))
        try:
            return len(rows) > 1 and all(map(self._collates_as_held, (rows[::-1], [*rows[1:], 0])))
        except (isolation.ChildFailed, IndexError):
            return False

    def _collates_as_held(self, rows: list[int]) -> bool:
        fetched = reloading.load(self._batch, [self._indices[row] for row in rows])
        return all(reloading.same(tensor.detach()[rows], fetched[at]) for at, tensor in self._held.items())

    def _search(self) -> list[int]:
        count = len(self._indices)
        if self._faulty(list(range(count))) is not True:
            return []
        if self._fails_alone and fails_with_any(count, len(self._spares), self._faulty):
            return []
        hints = self._bad_rows() if self._by_rows else []
        return _native.find_bad_samples(count, len(self._spares), hints, self._faulty, self._fails_alone)

    def _bad_rows(self) -> list[int]:
        return [row for row in range(len(self._indices)) if tensors.any_bad(t[row] for t in self._held.values())]

    def _faulty(self, rows: list[int]) -> bool | None:
        if self._by_rows and max(rows) < len(self._indices):
            return self._trial({id(tensor): tensor.detach()[rows] for tensor in self._held.values()})
        indices = [*self._indices, *self._spares]
        try:
            fetched = reloading.load(self._batch, [indices[row] for row in rows])
            given = {id(tensor): fetched[at].to(tensor.device) for at, tensor in self._held.items()}
        except (isolation.ChildFailed, IndexError):
            return None
        return self._trial(given)


def fails_with_any(count: int, spares: int, fails: Callable[[list[int]], bool | None]) -> bool:
    """Return whether the exception comes whichever of a few samples fills the batch. This saves a whole search."""
    rows = dict.fromkeys([*range(count, count + spares), 0, count - 1, count // 2, count // 4])
    return len(rows) >= _SPARES and all(fails([row] * count) for row in list(rows)[:_SPARES])


def spares_for(batch: Batch) -> list[int]:
    """Return the indices of a few samples from outside the batch."""
    if isinstance(batch, StreamBatch):
        return sorted(set(batch.records).difference(batch.indices()))
    dataset = batch.dataset()
    if not hasattr(dataset, "__len__") or not all(type(i) is int for i in batch.indices()):
        return []
    try:
        length = isolation.in_child(lambda: len(dataset))
    except isolation.ChildFailed:
        return []
    return sorted({(2 * part + 1) * length // (2 * _SPARES) for part in range(_SPARES)}.difference(batch.indices()))


def with_blamed_samples(finding: Finding, batch: Batch, blamed: list[Any]) -> Finding:
    """Return the finding with the samples that have these indices in the batch's loader."""

    def in_child() -> tuple[Finding, str]:
        with reloading.seeding(batch):
            found = [underlying(batch.dataset(), index) for index in blamed]
            dataset, index = found[0]
            if all(owner is dataset for owner, _ in found):
                listed = f"{', '.join(repr(key) for _, key in found)} of {type(dataset).__name__}"
            else:
                listed = ", ".join(f"{key!r} of {type(owner).__name__}" for owner, key in found)
            sample = None
            with debug.tolerate():
                sample = batch.dataset()[blamed[0]]
            number, file = index if isinstance(index, int) else None, _file_of(dataset, index)
            keys = [key for owner, key in found if owner is dataset]
            named = dataclasses.replace(finding, sample=number, data_file=file)
            source = type(dataset).__name__
            where = {"dataset": dataset, "identity": identity_of(dataset, index)}
            return attach(named, sample, source=source, keys=keys, origin="dataset", **where), listed

    named, listed = isolation.in_child(in_child)
    them = "it" if len(blamed) == 1 else "them"
    is_alone = len(batch.indices()) == 1
    test = "the step is healthy when it is replaced" if is_alone else f"the same batch without {them} is healthy"
    return dataclasses.replace(named, sample_test=f"{listed}; {test}")


def underlying(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the dataset beneath any subsets, also those that a wrapper holds, and the sample's index there."""
    dataset, index = through_subsets(dataset, index)
    inner = _subset_behind(dataset, index)
    again = inner and _subset_behind(dataset, index)  # a wrapper may draw its sample at random
    if inner and again and inner[0] is again[0] and inner[1] == again[1]:
        return through_subsets(*inner)
    return dataset, index


def _subset_behind(dataset: Any, index: Any) -> tuple[Any, int] | None:
    """Return the innermost Subset that loading this sample asks, and its index, while each asks just one."""
    asked: dict[FrameType | None, list[tuple[FrameType, Any, Any]]] = {None: []}

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount >= 2:
            owner, key = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2])
            if isinstance(owner, Dataset):
                asker = frame.f_back
                while asker is not None and asker not in asked:
                    asker = asker.f_back
                asked[asker].append((frame, owner, key))
                asked[frame] = []

    found, previous = None, sys.gettrace()
    with debug.tolerate():  # the sample may be one that raises
        sys.settrace(note)
        try:
            dataset[index]
        finally:
            sys.settrace(previous)
    with debug.tolerate():  # a key may be no single index
        calls = asked[None]
        while len(calls) == 1:
            frame, owner, key = calls[0]
            if isinstance(owner, Subset):
                found = owner, operator.index(key)
            calls = asked[frame]
    return found


def _file_of(dataset: Any, index: Any) -> str | None:
    """Return the file that loading this sample opens, if it is the only one and its neighbour does not open it."""
    if not isinstance(index, int) or not hasattr(dataset, "__len__") or len(dataset) < 2:
        return None
    others = files_opened_by(lambda: dataset[(index + 1) % len(dataset)])
    own = [path for path in files_opened_by(lambda: dataset[index]) if path not in others]
    return os.path.abspath(own[0]) if len(own) == 1 else None
