"""Finds a row of a batch among samples that are loaded one by one, as a `tf.data` pipeline or a DataLoader does."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.samples import attach
from firstfault._diagnosis.search.rows import Batch, Trial
from firstfault._runtime import process

SECONDS_TO_SEARCH = 60.0
_SHARE_OF_TIME = 0.02
_spent: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()  # by session
_MOST_CANDIDATES, _FEWEST_INTEGERS, _LONGEST_PATH = 8, 4, 4096


@dataclass
class Located:
    """Says which samples of a dataset are meant. The rest describes the first of them."""

    keys: list[int]
    source: str
    origin: Literal["dataset", "stream", "rows"]
    dataset: object
    sample: Any = None
    file: str | None = None
    identity: object = None

    def blame(self, finding: Finding, test: str) -> Finding:
        """Return the finding with this sample. `test` follows its name, and says what the experiments showed."""
        where = f"{', '.join(map(str, self.keys))} of {self.source}"
        named = dataclasses.replace(finding, sample=self.keys[0], sample_test=where + test, data_file=self.file)
        facts: dict[str, Any] = {"origin": self.origin, "dataset": self.dataset, "identity": self.identity}
        return attach(named, self.sample, source=self.source, keys=self.keys, **facts)

    def blame_rows(self, finding: Finding, rows: list[int]) -> Finding:
        """Return the finding with these samples, which are those rows of the batch."""
        where = f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))} of the batch"
        outcome = "passes" if finding.kind == "exception" else "is healthy"
        return self.blame(
            finding, f", which is {where}; the same batch without {'them' if rows[1:] else 'it'} {outcome}"
        )


class Records(abc.ABC):
    """Loads the samples of one dataset as the program does."""

    name: str
    origin: Literal["dataset", "stream", "rows"]
    dataset: Any

    @abc.abstractmethod
    def keys(self, like: Iterable[np.ndarray] = ()) -> Iterator[int]:
        """Yield the key of every sample. Those that may hold these values come first."""

    @abc.abstractmethod
    def load(self, key: int) -> Any:
        """Return a sample as it goes into a batch."""

    @abc.abstractmethod
    def arrays_of(self, sample: Any) -> list[np.ndarray]:
        """Return the fields of a loaded sample."""

    @abc.abstractmethod
    def collate(self, samples: list[Any]) -> object:
        """Make a batch of these samples."""

    def load_in_python(self, key: int) -> Any:
        """Do the same as `load`, so that an exception has the user's lines in its traceback."""
        return self.load(key)

    def stored(self, key: int) -> Any:
        """Return what a sample is loaded from, if that is at hand."""
        return None

    def file_of(self, key: int) -> str | None:
        """Return the one file that this sample names, or that it opens and another sample does not."""
        if (named := named_file(self.stored(key))) is not None:
            return named
        opened = files_opened_by(lambda: self.load(key))
        shared = files_opened_by(lambda: self.load(key - 1 if key else 1)) if len(opened) > 1 else []
        own = [path for path in opened if path not in shared]
        return os.path.abspath(own[0]) if len(own) == 1 else None

    def shown(self, key: int) -> Any:
        """Return a sample for `firstfault show`."""
        return self.load(key)

    def located(self, keys: list[int]) -> Located:
        """Describe these samples."""
        found = Located(keys, self.name, self.origin, self.dataset)
        with debug.tolerate():
            found.file = self.file_of(keys[0])
        with debug.tolerate():
            found.sample = self.shown(keys[0])
        return found


@contextlib.contextmanager
def searching(finding: Finding) -> Iterator[float]:
    """Yield the seconds that a search of a dataset may take. A run that goes on past many faults gets few of them."""
    session, began = process.current(), time.monotonic()
    if session is None or finding.kind == "exception":
        yield SECONDS_TO_SEARCH
        return
    left = SECONDS_TO_SEARCH + _SHARE_OF_TIME * (time.time() - session.started) - _spent.get(session, 0.0)
    try:
        yield min(left, SECONDS_TO_SEARCH) if left > 1 else 0.0
    finally:
        _spent[session] = _spent.get(session, 0.0) + time.monotonic() - began


def find_rows(records: Records, batch: Batch, bad: list[int], faulty: Trial | None, deadline: float) -> Located | None:
    """Return the samples in these rows, if each is found. With no `faulty`, only one that is the same throughout is."""
    keys = []
    for row in bad:
        if (key := _find_row(records, batch, bad, row, faulty, deadline)) is None:
            return None
        keys.append(key)
    return records.located(keys)


def _find_row(
    records: Records, batch: Batch, bad: list[int], row: int, faulty: Trial | None, deadline: float
) -> int | None:
    wanted = {at: np.asarray(table[row]) for at, table in batch.items()}
    alike: dict[Any, list[int]] = {at: [] for at in [*wanted, None]}  # by the array that matches. None: NaN or Inf
    has_bad_value = not all(map(_is_finite, wanted.values()))
    for key in records.keys(wanted.values()):
        if time.monotonic() > deadline:
            break
        with debug.tolerate():
            parts = records.arrays_of(records.load(key))
            same = [at for at, value in wanted.items() if any(is_same(part, value) for part in parts)]
            if len(same) >= min(len(wanted), len(parts)) and any(_identifies(wanted[at]) for at in same):
                return key
            for at in [*same, *[None] * (has_bad_value and bool(same) and not all(map(_is_finite, parts)))]:
                alike[at].append(key)
    # A random transform has changed the row. A rare value, such as a label out of range, still tells the sample.
    candidates = dict.fromkeys(key for keys in alike.values() if len(keys) <= _MOST_CANDIDATES for key in keys)
    for key in candidates if faulty is not None else ():
        rebuilt = _with_sample(batch, bad, row, records.arrays_of(records.load(key)))
        if rebuilt is not None and faulty is not None and faulty(rebuilt):
            return key
    return None


def _with_sample(batch: Batch, bad: list[int], row: int, parts: list[np.ndarray]) -> Batch | None:
    """Return the batch with a sample in this row, and with nothing left of the bad rows."""
    count = len(next(iter(batch.values())))
    donor = next((at for at in range(count) if at not in bad), None)
    if donor is None:
        return None
    rebuilt = {at: table[[donor if at in bad else at for at in range(count)]] for at, table in batch.items()}
    for at, table in rebuilt.items():
        value = np.asarray(batch[at][row])
        fitting = [part for part in parts if part.size == value.size and part.dtype.kind in "biuf"]
        if any(is_same(part, value) for part in parts):
            table[row] = value
        elif len(fitting) == 1:
            table[row] = fitting[0].reshape(value.shape)
    return rebuilt


def is_same(part: np.ndarray, value: np.ndarray) -> bool:
    """Return whether a field of a sample is this row of a batch, which may have another type or be padded with 0."""
    if (part.dtype.kind in "OSU") != (value.dtype.kind in "OSU"):
        return False
    if part.size != value.size:
        if not value.ndim or part.ndim != value.ndim or part.shape[1:] != value.shape[1:] or len(part) > len(value):
            return False
        return bool(len(part)) and not value[len(part) :].any() and is_same(part, value[: len(part)])
    if value.dtype.kind in "OSU":
        return [_as_bytes(text) for text in part.flat] == [_as_bytes(text) for text in value.flat]
    with np.errstate(all="ignore"):
        one, other = part.astype(value.dtype, copy=False).reshape(-1), value.reshape(-1)
    is_rounded = value.dtype.kind in "biu" and part.dtype.kind == "f" and not np.array_equal(one, part.reshape(-1))
    return not is_rounded and bool(((one == other) | ((one != one) & (other != other))).all())


def named_file(stored: Any) -> str | None:
    """Return the one file that a stored sample names. One that is missing is known by its folder and its suffix."""
    values = stored.values() if isinstance(stored, dict) else stored if isinstance(stored, tuple | list) else [stored]
    paths = {os.fsdecode(value) for value in values if isinstance(value, str | bytes | os.PathLike)}
    files = [path for path in paths if len(path) < _LONGEST_PATH and os.path.isfile(path)]
    files = files or [path for path in paths if os.path.isdir(os.path.dirname(path)) and os.path.splitext(path)[1]]
    return os.path.abspath(files[0]) if len(files) == 1 else None


def _identifies(value: np.ndarray) -> bool:
    """Return whether few samples are likely to hold this value. Many hold the same label."""
    return value.size >= _FEWEST_INTEGERS or value.dtype.kind not in "biu"


def _is_finite(value: np.ndarray) -> bool:
    return value.dtype.kind != "f" or bool(np.isfinite(value).all())


def _as_bytes(text: Any) -> Any:
    return text.encode() if isinstance(text, str) else text
