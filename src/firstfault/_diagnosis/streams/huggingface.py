"""Finds the row of the user's own table behind a sample of Hugging Face's `datasets`, which it never imports."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from firstfault._base.debug import tolerate
from firstfault._diagnosis.streams import lineage
from firstfault._diagnosis.streams.identity import id_in
from firstfault._diagnosis.streams.tracking import Narrowing, Source, Tracker, records_for

_MOST_ROWS = 200_000
_FEWEST_SERVED = 2048  # so that a shuffle buffer or a batched map fills up
_READERS = ("generate_tables_fn", "generate_examples_fn")


def is_dataset(value: object, name: str = "Dataset") -> bool:
    """Return whether this is an instance of that class of `datasets`."""
    kind = getattr(sys.modules.get("datasets"), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def identity_of(dataset: Any, index: Any) -> str | None:
    """Return the id of a Dataset's sample, and its row in the table before `filter`, `shuffle`, `select` and `map`."""
    with tolerate():  # another version, or a key that is no index
        if is_dataset(dataset):
            index, table = operator.index(index) % len(dataset), dataset.data.table
            row = index if dataset._indices is None else dataset._indices.column(0)[index].as_py()
            first, named = lineage.of(table).trace(row)
            own = lineage.Lineage.of_new(table).trace(row)[1]
            if own is not None and named is not None and own != named and own[0] == named[0]:
                return id_in(dict([own]))  # a batched map has moved the rows
            named = named or own
            place = None if first is None else f"row {first} of the original table"
            return ", ".join(filter(None, (named and id_in(dict([named])), place))) or None
    return None


class _Row(NamedTuple):
    """One row that a streaming dataset has taken from its source."""

    key: Any
    item: Any  # a table, or one example
    at: int | None  # in that table
    shard: Any  # the Dataset that it is from, if any
    number: int  # in that Dataset

    def alone(self) -> Any:
        return self.item if self.at is None else self.item.slice(self.at, 1)


def source_in_tables(tracker: Tracker, position: int) -> Source:
    """Return the identity of the row from which a streaming dataset made the record at this position."""
    streams = [part for part in tracker.stream.parts if is_dataset(part, "IterableDataset")]
    readers = [reader for stream in streams for reader in _readers(stream._ex_iterable)]
    rows = collections.deque[_Row](maxlen=_MOST_ROWS)

    def read() -> None:
        with _replaced(readers, functools.partial(_noting, rows)), tracker.stream.opened() as found:
            collections.deque(itertools.islice(found, position + 1), 0)

    def only(given: Sequence[_Row]) -> Narrowing:
        return functools.partial(_replaced, readers, functools.partial(_serving, given))

    if not readers:
        return Source()
    tracker.run(read)
    if (row := tracker.needed(list(rows), only, records_for, alone=True)) is None:
        return Source()
    fields = row.item if row.at is None else row.alone().to_pylist()[0]
    return Source(identity=identity_of(row.shard, row.number) or id_in(fields), narrowing=only([row]))


def _readers(iterable: Any) -> Iterator[tuple[Any, str]]:
    """Yield the innermost iterables of a streaming dataset, with the name of the function that reads their source."""
    yield from ((iterable, name) for name in _READERS if name in vars(iterable))
    for inner in (getattr(iterable, "ex_iterable", None), *getattr(iterable, "ex_iterables", ())):
        yield from () if inner is None else _readers(inner)


@contextlib.contextmanager
def _replaced(readers: list[tuple[Any, str]], reader: Callable[..., Iterator[Any]]) -> Iterator[None]:
    originals = [getattr(owner, name) for owner, name in readers]
    for (owner, name), original in zip(readers, originals, strict=True):
        setattr(owner, name, functools.partial(reader, original))
    try:
        yield
    finally:
        for (owner, name), original in zip(readers, originals, strict=True):
            setattr(owner, name, original)


def _noting(rows: collections.deque[_Row], original: Callable[..., Any], /, **kwargs: Any) -> Iterator[Any]:
    shards, count = kwargs.get("shards"), 0
    shard = shards[0] if isinstance(shards, list) and len(shards) == 1 and is_dataset(shards[0]) else None
    for key, item in original(**kwargs):
        for at in range(item.num_rows) if hasattr(item, "num_rows") else [None]:
            rows.append(_Row(key, dict(item) if at is None else item, at, shard, count))
            count += 1
        yield key, item


def _serving(rows: Sequence[_Row], original: object, /, **kwargs: Any) -> Iterator[Any]:
    for row in itertools.islice(itertools.cycle(rows), max(len(rows), _FEWEST_SERVED)):
        yield row.key, dict(row.item) if row.at is None else row.alone()
