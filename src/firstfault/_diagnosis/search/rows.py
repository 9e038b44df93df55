"""Finds the rows of a batch that cause a fault, and then the same rows in the program's own arrays."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.samples import attach
from firstfault._diagnosis.streams import huggingface
from firstfault._diagnosis.streams.identity import id_in_frame
from firstfault._diagnosis.tables.choosing import RowTest, best
from firstfault._diagnosis.tables.choosing import Trial as Trial
from firstfault._diagnosis.tables.locating import Batch as Batch
from firstfault._diagnosis.tables.locating import Locator, Match
from firstfault._diagnosis.tables.readers import is_pandas
from firstfault._diagnosis.tables.windows import rows_in_series

_FEWEST_INTEGERS = 4  # fewer, as in a label, identify no sample
_MOST_REBUILDS = 4
_CHUNK = 1 << 22  # values compared at once


def batch_in(arguments: Mapping[Any, Any]) -> Batch:
    """Return the arguments that have the commonest number of rows. Unsigned pairs are random keys."""
    tables = {at: np.asarray(array) for at, array in arguments.items() if _has_rows(array)}
    lengths = collections.Counter(map(len, tables.values())).most_common(1)
    return {at: table for at, table in tables.items() if len(table) == lengths[0][0]}


def _has_rows(array: Any) -> bool:
    is_random_key = str(array.dtype).startswith("key<") or (array.shape, array.dtype) == ((2,), np.uint32)
    return bool(array.ndim) and len(array) > 1 and not is_random_key


def bad_rows(batch: Batch, faulty: Trial, *, fails_alone: bool = False) -> list[int]:
    """Return the rows without which the batch is healthy. Those that hold NaN or Inf are tried first.

    A sample that was drawn twice counts as one in the search, and both of its rows are returned. More of them may be
    blamed if each `fails_alone`, as for an exception.
    """

    def in_order(order: list[int]) -> bool | None:
        return faulty({at: table[order] for at, table in batch.items()})

    return bad_rows_by_order(batch, in_order, fails_alone=fails_alone)


def bad_rows_by_order(batch: Batch, faulty: Callable[[list[int]], bool | None], *, fails_alone: bool) -> list[int]:
    """Do as `bad_rows` does, with a trial that is told which row of the batch to put in each place."""
    if not batch:
        return []
    count, numbers = len(next(iter(batch.values()))), dict[tuple[bytes, ...], int]()
    contents = (tuple(np.asarray(table[row]).tobytes() for table in batch.values()) for row in range(count))
    kinds = [numbers.setdefault(content, len(numbers)) for content in contents]
    firsts = np.unique(kinds, return_index=True)[1].tolist()
    floats = [table.reshape(count, -1) for table in batch.values() if _is_float(table.dtype)]
    hints = sorted({kinds[row] for table in floats for row in np.flatnonzero(~np.isfinite(table).all(axis=1))})

    def trial(taken: list[int]) -> bool | None:
        return faulty([firsts[taken[kind]] for kind in kinds])

    found = _native.find_bad_samples(len(firsts), 0, hints, trial, fails_alone)
    return [row for row in range(count) if kinds[row] in found]


def name_samples(
    finding: Finding, batch: Batch, rows: list[int], faulty: Trial, hints: Iterable[np.ndarray] = ()
) -> None:
    """Look for the bad rows in the program's own data, and name the samples that bring the fault back.

    `hints` may be the indices with which the batch was cut. For a batch of one, other rows of the data are tried.
    """
    locator = Locator(batch, rows, hints)
    found = locator.search()
    with np.errstate(all="ignore"):
        tests = {row: RowTest(batch, rows, row, locator, faulty) for row in rows}
        causes = {row: best(tests[row].causes(found[row])) for row in rows}
        if not all(_agree(matches) and _are_whole(matches, locator) for matches in causes.values()):
            series, blamed = rows_in_series(batch, rows, locator, faulty)
            causes = {row: [match for match in causes[row] if match.data not in series] for row in rows}
            if blamed and not all(map(_agree, causes.values())):
                causes = dict.fromkeys(rows, best(blamed))
    many, is_alone = len(rows) > 1, len(rows) == len(next(iter(batch.values())))
    where = f"row{'s' * many} {', '.join(map(str, rows))} of the batch"
    if is_alone and not causes[rows[0]]:
        return
    if any(found[row] and not causes[row] for row in rows):
        why = "a random transform, or a sample that was mixed in, is likely"
        finding.notes.append(f"the fault is in {where}, but the stored sample does not bring it back: {why}")
        return
    places = [(match.binding.name, match.index) for match in causes[rows[0]]]
    if all(map(_agree, causes.values())):
        where = _name(finding, causes, locator, is_alone)
    elif len({index for _, index in places}) > 1 and not many:
        where += f" ({', '.join(f'{index} of {name}' for name, index in places[:4])})"
    test = "the step is healthy with other rows in its place" if is_alone else None
    finding.sample_test = f"{where}; {test or f'the same batch without {_it(many)} is healthy'}"


def _agree(matches: list[Match]) -> bool:
    return len({match.index for match in matches}) == 1


def _are_whole(matches: list[Match], locator: Locator) -> bool:
    """Return whether the stored rows are as wide as the batch's. A narrower one may be one step of a window."""
    held = ((locator.parts[at], data) for match in matches for at, data in match.holders.items())
    return all(max(reader.width for reader in data.readers) >= part.shape[1] for part, data in held)


def _it(many: bool) -> str:
    return "them" if many else "it"


def _name(finding: Finding, causes: dict[int, list[Match]], locator: Locator, is_alone: bool) -> str:
    """Set the finding's sample, and keep a copy of it. Return the words that say which it is."""
    chosen = {row: max(matches, key=_prominence) for row, matches in causes.items()}
    keys = {row: match.binding.first_index(match.index) for row, match in chosen.items()}
    rows = sorted(chosen, key=lambda row: keys[row] or 0)
    first, where = chosen[rows[0]], f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))} of the batch"
    name, numbers = first.binding.name, [key for row in rows if (key := keys[row]) is not None]
    is_lost = len(numbers) < len(rows) or any(match.data.length != first.data.length for match in chosen.values())
    held = dict.fromkeys([first.data, *first.holders.values(), *(match.data for match in causes[rows[0]])])
    parts = {locator.binding_of(data).name: data.readers[0].sample(first.index) for data in held}
    identity = next(filter(None, (identity_of(data.value, first.index) for data in held)), None)
    numbers = [] if is_lost else list(dict.fromkeys(numbers))
    sample = parts if len(parts) > 1 else parts[name]
    options = {"source": name, "keys": numbers, "dataset": first.data.value, "identity": identity}
    finding.blamed = attach(finding, sample, origin="rows", **options).blamed
    if is_lost:
        return (
            f"{where} (now {first.index} of {name}, which the program has shuffled)"
            if first.binding.shuffles
            else where
        )
    finding.sample = numbers[0]
    named = f"{', '.join(map(str, numbers))} of {name}{' before it was shuffled' * bool(first.binding.shuffles)}"
    return named if is_alone else f"{named}, which is {where}"


def _prominence(match: Match) -> tuple[bool, int]:
    """Rank the data that has a sample at the same index: what the loop reads, and then the widest."""
    return match.binding.is_in_use, sum(reader.width for reader in match.data.readers)


def identity_of(table: Any, index: int) -> str | None:
    """Return what a pandas table calls a row: the value in its column of ids, and its label."""
    if not is_pandas(table):
        return huggingface.identity_of(table, index)
    label = table.index[[index]].tolist()[0]
    return ", ".join(filter(None, (id_in_frame(table, index), f"{table.index.name or 'index'} {label!r}")))


def describe_rows(finding: Finding, rows: list[int], homes: list[dict[str, int]], is_confirmed: bool = True) -> None:
    """Set the finding's `sample` and `sample_test`. `homes` give each row's index in the arrays that hold it."""
    many = len(rows) > 1
    where = f"row{'s' * many} {', '.join(map(str, rows))} of the batch"
    if _are_unique(homes) and is_confirmed:
        indices, name = [next(iter(home.values())) for home in homes], next(iter(homes[0]))
        finding.sample, where = indices[0], f"{', '.join(map(str, indices))} of {name}, which is {where}"
    elif not many and len(set(homes[0].values())) > 1:
        where += f" ({', '.join(f'{index} of {name}' for name, index in list(homes[0].items())[:4])})"
    finding.sample_test = f"{where}; the same batch without {'them' if many else 'it'} is healthy"


def _are_unique(homes: list[dict[str, int]]) -> bool:
    """Return whether each row has one index. A shuffled copy gives a second, and nothing tells which is the dataset."""
    return all(len(set(home.values())) == 1 for home in homes)


def brings_back(
    batch: Batch, bad: list[int], row: int, index: int, stored: list[np.ndarray], faulty: Trial | None
) -> bool:
    """Return whether the sample at `index` of the stored arrays gives the fault that this row of the batch gave.

    The row may match the sample in its label alone, while a transform or a partner that was mixed in spoiled the rest.
    """
    choices, is_exact = {}, True
    for at, table in batch.items():
        samples = [whole[index] for whole in stored if whole[index].size == table[row].size]
        with np.errstate(all="ignore"):
            alike = [sample.astype(table.dtype).reshape(table.shape[1:]) for sample in samples]
        exact = [sample for sample in alike if _equal(sample, table[row]).all()]
        choices[at], is_exact = exact[:1] or alike or [None], is_exact and bool(exact)
    if is_exact or faulty is None:
        return is_exact
    count = len(next(iter(batch.values())))
    donor = next(at for at in range(count) if at not in bad)
    order = [donor if at in bad else at for at in range(count)]
    for parts in itertools.islice(itertools.product(*choices.values()), _MOST_REBUILDS):
        rebuilt = {at: table[order] for at, table in batch.items()}
        for table, part in zip(rebuilt.values(), parts, strict=True):
            table[row] = table[row] if part is None else part
        if faulty(rebuilt):
            return True
    return False


def homes_of(batch: Batch, row: int, arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """Return this row's index in each of the program's longer arrays that holds it exactly once."""
    found = {}
    for (name, whole), table in itertools.product(arrays.items(), batch.values()):
        fits = whole.shape[1:] == table.shape[1:] and len(whole) > len(table)
        is_float, sample = _is_float(table.dtype), table[row]
        if not fits or is_float != _is_float(whole.dtype) or (not is_float and sample.size < _FEWEST_INTEGERS):
            continue
        with np.errstate(all="ignore"):
            indices = matches(whole, sample)
            # One number proves little, unless the rest of the batch is in that array too.
            is_sure = sample.size > 1 or np.isin(table[table == table], whole.astype(table.dtype, copy=False)).all()
        if len(indices) == 1 and is_sure:
            found[name] = indices[0]
    return found


def matches(whole: Any, sample: np.ndarray) -> list[int]:
    """Return the indices of the rows that equal the sample, NaN included. It compares a chunk at a time."""
    wanted, found = sample.reshape(-1), []
    if not len(whole) or whole[0].size != wanted.size:
        return []
    for start in range(0, len(whole), length := max(1, _CHUNK // max(wanted.size, 1))):
        part = whole[start : start + length]
        same = _equal(part.astype(wanted.dtype, copy=False).reshape(len(part), -1), wanted)
        found += (start + np.flatnonzero(same.all(axis=1))).tolist()
    return found


def program_spaces() -> list[Mapping[str, Any]]:
    """Return the namespaces of the program's frames, innermost first, and then that of its main module."""
    spaces = [space for frame in source.program_frames() for space in (frame.f_locals, frame.f_globals)]
    return [*spaces, getattr(sys.modules.get("__main__"), "__dict__", {})]


def named_values(space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values of a namespace with their names, and the items of its dicts and tuples."""
    for name, value in list(space.items()):
        yield name, value
        parts = value.items() if type(value) is dict else enumerate(value) if type(value) is tuple else ()
        yield from ((f"{name}[{key!r}]", part) for key, part in parts)


def _equal(one: Any, other: Any) -> Any:
    return (one == other) | ((one != one) & (other != other))


def _is_float(dtype: Any) -> bool:
    return "float" in dtype.name or dtype.kind == "c"
