"""Which record is to blame: the step is replayed with others in its place."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, default_collate

from firstfault import _native
from firstfault.adapters.torch import tensors
from firstfault.adapters.torch.diagnose.plan import Plan
from firstfault.adapters.torch.hooks.loaders import Batch
from firstfault.findings import Finding
from firstfault.opened import files_opened_by

_SPARES = 4
# Replays with these tensors in place of those with the given ids. True if the fault comes, None if something else does.
Trial = Callable[[Mapping[int, Tensor]], bool | None]


def batches_in(plan: Plan) -> list[Batch]:
    return list({id(each.batch[0]): each.batch[0] for each in plan.held() if each.batch}.values())


class RecordSearch:
    def __init__(self, plan: Plan, batch: Batch, trial: Trial) -> None:
        self._batch, self._trial = batch, trial
        self._indices = batch.indices()
        self._held = {
            each.batch[1]: each.value
            for each in plan.held()
            if each.batch and each.batch[0] is batch and each.value is not None
        }
        self._spares = self._choose_spares()
        count = len(self._indices)
        self._has_rows = all(t.layout == torch.strided and t.shape[:1] == (count,) for t in self._held.values())
        # Any other collate function may sort the records, mix them, or lay them along another axis.
        self._by_rows = self._has_rows and batch.collate is default_collate

    def guilty(self) -> list[Any]:
        """The loader's indices of the records without which the step is healthy."""
        found = self._search()
        # Collating without the longest record changes the padded length, which the recorded step may have built in.
        if not found and self._has_rows and not self._by_rows and self._keeps_rows_in_order():
            self._by_rows = True
            return self._search()
        return found

    def _keeps_rows_in_order(self) -> bool:
        """Tries two orders, as a batch that is mixed with its own rotation or reversal passes for one of them."""
        rows = list(range(len(self._indices)))
        try:
            return len(rows) > 1 and all(map(self._collates_as_held, (rows[::-1], [*rows[1:], 0])))
        except Exception:  # the dataset's own code
            return False

    def _collates_as_held(self, rows: list[int]) -> bool:
        fetched = _native.tensors_in(self._batch.fetch([self._indices[row] for row in rows]))
        return all(_same(fetched[position], tensor.detach()[rows]) for position, tensor in self._held.items())

    def _search(self) -> list[Any]:
        count = len(self._indices)
        if not count or self._faulty(list(range(count))) is not True:
            return []
        hints = [row for row in range(count) if self._by_rows and tensors.any_bad(t[row] for t in self._held.values())]
        rows = _native.find_guilty_records(count, len(self._spares), hints, self._faulty)
        return list({repr(self._indices[row]): self._indices[row] for row in rows}.values())

    def _choose_spares(self) -> list[int]:
        dataset = self._batch.dataset()
        if dataset is None or not hasattr(dataset, "__len__") or not all(type(i) is int for i in self._indices):
            return []
        spread = {(2 * part + 1) * len(dataset) // (2 * _SPARES) for part in range(_SPARES)}
        return sorted(spread.difference(self._indices))

    def _faulty(self, rows: list[int]) -> bool | None:
        if self._by_rows and max(rows) < len(self._indices):
            return self._trial({id(tensor): tensor.detach()[rows] for tensor in self._held.values()})
        indices = [*self._indices, *self._spares]
        try:
            fetched = _native.tensors_in(self._batch.fetch([indices[row] for row in rows]))
            return self._trial({id(tensor): fetched[position] for position, tensor in self._held.items()})
        except Exception:  # the dataset's own code
            return None


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def accuse(finding: Finding, batch: Batch, guilty: list[Any]) -> None:
    found = [_underlying(batch.dataset(), index) for index in guilty]
    dataset, index = found[0]
    if dataset is None:
        return
    finding.sample = index if isinstance(index, int) else None
    finding.data_file = _file_of(dataset, index)
    if all(owner is dataset for owner, _ in found):
        listed = f"{', '.join(repr(each) for _, each in found)} of {type(dataset).__name__}"
    else:
        listed = ", ".join(f"{each!r} of {type(owner).__name__}" for owner, each in found)
    them = "it" if len(found) == 1 else "them"
    test = (
        f"the same batch without {them} is healthy" if len(batch.indices()) > 1 else "another in its place is healthy"
    )
    finding.sample_test = f"{listed}; {test}"


def _underlying(dataset: Any, index: Any) -> tuple[Any, Any]:
    dataset, index = through_subsets(dataset, index)
    inner = _subset_behind(dataset, index)
    again = inner and _subset_behind(dataset, index)  # a wrapper may draw its record at random
    if inner and again and inner[0] is again[0] and inner[1] == again[1]:
        return through_subsets(*inner)
    return dataset, index


def _subset_behind(dataset: Any, index: Any) -> tuple[Any, int] | None:
    """The innermost Subset that loading this record asks, and for which index, as far as each dataset asks just one."""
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
    with contextlib.suppress(Exception):  # the dataset's own code, or a key that is no single index
        sys.settrace(note)
        try:
            dataset[index]
        finally:
            sys.settrace(previous)
        calls = asked[None]
        while len(calls) == 1:
            frame, owner, key = calls[0]
            if isinstance(owner, Subset):
                found = owner, operator.index(key)
            calls = asked[frame]
    return found


def through_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, dataset.indices[index]
        index = index.item() if hasattr(index, "item") else index
    return dataset, index


def _file_of(dataset: Any, index: Any) -> str | None:
    """The file that loading this record opens, if it is the only one, and loading its neighbour does not."""
    if not isinstance(index, int) or not hasattr(dataset, "__len__") or len(dataset) < 2:
        return None
    others = files_opened_by(lambda: dataset[(index + 1) % len(dataset)])
    own = [path for path in files_opened_by(lambda: dataset[index]) if path not in others]
    return os.path.abspath(own[0]) if len(own) == 1 else None
