"""Finds the sample behind an exception by running the loop's own statements again. It runs in an isolated child."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from firstfault import _native
from firstfault._base import debug
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions import unloadable
from firstfault._diagnosis.exceptions.loop_body import Body, Rerun
from firstfault._diagnosis.exceptions.structure import Usual, structure_of
from firstfault._diagnosis.samples import attach
from firstfault._diagnosis.search.rows import identity_of
from firstfault._diagnosis.tables import readers
from firstfault._diagnosis.tables.variables import Variables
from firstfault._integrations.torch.diagnose import reloading, samples
from firstfault._integrations.torch.diagnose.other_weights import depends_on_weights
from firstfault._integrations.torch.diagnose.rereading import WorkerStream, records_at
from firstfault._integrations.torch.diagnose.streams import Culprit
from firstfault._integrations.torch.hooks.loaders import Batch, StreamBatch

_LARGEST_BATCH = 4096
_OTHER_SEEDS = (1, 2, 3)
_MOST_UPDATES = 8  # from one batch, as of a GAN's critic


class _GiveUp(BaseException):
    """Ends the search for a batch. The program's own `except Exception` must not catch it."""


class LoopError:
    """Searches the batches that the loop may have been working on. `seen` is the finding that gets the sample."""

    def __init__(self, error: Exception, seen: Finding, has_reason: bool) -> None:
        self._origin, self._error, self._seen, self._has_reason = _origin_of(error), error, seen, has_reason

    def finding(self, bodies: Iterable[Body], batches: Sequence[Batch]) -> Finding | None:
        """Return the finding with its sample, or None if no batch was found without whose samples the loop passes."""
        for body in bodies:
            searches = [
                functools.partial(self._in_loader, it, batch) for it in body.from_iterator() for batch in batches
            ]
            for search in (*searches, *(functools.partial(self._in_sequence, it) for it in body.from_sequences())):
                try:
                    with debug.tolerate():  # the program's own code
                        if (found := search()) is not None:
                            return found
                except _GiveUp:
                    break
        return None

    def _in_loader(self, rerun: Rerun, batch: Batch) -> Finding | None:
        keys, dataset = batch.indices(), batch.dataset()
        if isinstance(batch, StreamBatch):
            batch.records = batch.records or records_at(batch, keys)
        known = [*keys, *samples.spares_for(batch)]
        with reloading.seeding(batch) as seed:
            rows = self._bad_rows(rerun, len(keys), len(known), lambda at: batch.fetch(_take(known, at)), seed)
        if not (blamed := _take(keys, rows)):
            return None
        if isinstance(batch, StreamBatch):
            finding = self._explained(rows, lambda row: batch.records[keys[row]], len(keys))
            culprit = Culprit(
                WorkerStream(batch), batch.records[blamed[0]], blamed, dataset, batch.worker, len(keys) == 1
            )
            return next(culprit.explained(finding, came_bad=False), culprit.named(finding))
        finding = self._explained(rows, lambda row: dataset[keys[row]], len(keys))
        return samples.with_blamed_samples(finding, batch, blamed)

    def _in_sequence(self, rerun: Rerun) -> Finding | None:
        batch = rerun.value_of(rerun.node)
        if not _is_sequence(batch) or not 1 < len(batch) <= _LARGEST_BATCH or (home := _home_of(rerun, batch)) is None:
            return None
        if not (
            rows := self._bad_rows(rerun, len(batch), len(batch), functools.partial(_take, batch), torch.manual_seed)
        ):
            return None
        name, whole, indices = home
        blamed = list(dict.fromkeys(_take(indices, rows)))
        finding = self._explained(rows, lambda row: _item(whole, indices[row]), len(batch))
        test = f"the same batch without {'them' if blamed[1:] else 'it'} is healthy"
        finding.sample, finding.sample_test = blamed[0], f"{', '.join(map(str, blamed))} of {name}; {test}"
        known = {"source": name, "keys": blamed, "dataset": whole, "identity": identity_of(whole, blamed[0])}
        return attach(finding, _item(whole, blamed[0]), origin="rows", **known)

    def _bad_rows(
        self, rerun: Rerun, count: int, known: int, make: Callable[[list[int]], Any], seed: Callable[[int], object]
    ) -> list[int]:
        """Return the rows that cause the exception, whatever the random numbers are."""

        def fails(rows: list[int], number: int = 0) -> bool | None:
            seed(number)
            try:
                with register_optimizer_step_pre_hook(functools.partial(_count_update, itertools.count())):
                    rerun.run(make(rows))
            except Exception as error:
                return _origin_of(error) == self._origin or None
            passing[:] = rows
            return False

        rows, passing = list(range(count)), list[int]()
        if not fails(rows) or samples.fails_with_any(count, known - count, fails):
            return []
        bad = _native.find_bad_samples(count, known - count, [], fails, fails_alone=True)
        if not bad or not all(fails(rows, number) for number in _OTHER_SEEDS):
            return []
        return [] if depends_on_weights(lambda: fails(rows), functools.partial(fails, passing[:])) else bad

    def _explained(self, rows: list[int], sample_in: Callable[[int], Any], count: int) -> Finding:
        """Return the finding with what sets the first bad sample apart, if nothing better is known."""
        finding = dataclasses.replace(self._seen)
        if self._has_reason or self._error.__context__ is not None:  # a handler's own mistake says nothing of it
            return finding
        with debug.tolerate():
            sample = sample_in(rows[0])
            usual = Usual(structure_of(sample_in(row)) for row in range(count) if row not in rows)
            if count > 2 * len(rows) and (odd := usual.differences(structure_of(sample))):
                finding.label, finding.bad_values = odd[0].label(), [odd[0].bad_value()]
                return finding.reword(Message("exceptions.sample", reason=odd[0].message()))
            if (reason := unloadable.reason_for(self._error, None, [sample])) is not None:
                return finding.reword(Message("exceptions.sample", reason=reason))
        return finding


def _count_update(updates: Iterator[int], *_: object) -> None:
    """Give up on statements that train on more than one batch, such as an epoch's."""
    if next(updates) >= _MOST_UPDATES:
        raise _GiveUp


def _home_of(rerun: Rerun, batch: Any) -> tuple[str, Any, list[int]] | None:
    """Return the name and the value of the data that a batch was taken from, and the index there of each sample."""
    with debug.tolerate():  # unless it holds indices
        indices = list(map(operator.index, batch))
        tables = [
            (node, rerun.value_of(node)) for node in rerun.subscripted() if ast.dump(node) != ast.dump(rerun.node)
        ]
        own = rerun.sliced()
        tables = [(node, it) for node, it in tables if _is_sequence(it) and len(it) > max(len(batch), *indices)]
        tables = [(node, it) for node, it in tables if own is None or ast.dump(node) != ast.dump(own[0])]
        if len({len(table) for _, table in tables}) == 1:
            return ast.unparse(tables[0][0]), tables[0][1], indices
    if (cut := rerun.sliced()) is not None:
        whole = rerun.value_of(cut[0])
        return (ast.unparse(cut[0]), whole, list(range(len(whole))[cut[1]])) if len(whole) > len(batch) else None
    longer = [data for data in Variables.of_program().data if data.length > len(batch)]
    homes = [(data.ways[0][1], data.value, found) for data in longer if (found := _positions(batch, data.value))]
    return homes[0] if len({tuple(indices) for _, _, indices in homes}) == 1 else None


def _positions(batch: Any, whole: Any) -> list[int] | None:
    """Return where a list holds the batch's very objects, or a table its labels, if each is there just once."""
    if readers.is_pandas(batch) and readers.is_pandas(whole) and whole.index.is_unique:
        found = whole.index.get_indexer(batch.index).tolist()
        return found if min(found) >= 0 and whole.iloc[found].equals(batch) else None
    if not readers.is_list(batch) or not readers.is_list(whole):
        return None
    wanted = set(map(id, batch))
    held = [(id(item), at) for at, item in enumerate(whole) if id(item) in wanted]
    positions = dict(held)
    return [positions[id(item)] for item in batch] if len(held) == len(positions) == len(wanted) else None


def _is_sequence(value: object) -> bool:
    return readers.is_list(value) or readers.is_pandas(value) or (readers.is_array(value) and bool(value.shape))  # type: ignore[attr-defined]


def _take(batch: Any, rows: list[int]) -> Any:
    return [batch[row] for row in rows] if readers.is_list(batch) else getattr(batch, "iloc", batch)[rows]


def _item(whole: Any, index: int) -> Any:
    return getattr(whole, "iloc", whole)[index]


def _origin_of(error: BaseException) -> tuple[object, ...]:
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return type(error), frame.f_code.co_filename, line
