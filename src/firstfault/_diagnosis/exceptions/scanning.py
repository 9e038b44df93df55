"""Looks through a whole dataset for the sample that raised, where the framework does not tell which it was loading."""

from __future__ import annotations

import itertools
import os
import random
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.opened_files import files_opened_by
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining, sample_files
from firstfault._diagnosis.exceptions.loading import Cause, Search, Signature
from firstfault._diagnosis.exceptions.loading_findings import Describer, Named
from firstfault._diagnosis.exceptions.sample_files import Opened, SampleFile
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.records import SECONDS_TO_SEARCH, Records

Key = TypeVar("Key")
_CHUNK = 16  # samples that are collated together


@dataclass(frozen=True)
class Uncaught(Signature):
    """Recognises an exception that a framework may have passed on as text, inside one of its own."""

    @classmethod
    def of(cls, error: BaseException) -> Uncaught:
        """Return the signature of the exception that ended the program."""
        return cls(type(error).__name__, "".join(traceback.format_exception(error)))

    def matches(self, error: Exception) -> bool:
        name = type(error).__name__
        return (name == self.type or f"{name}:" in self.traceback) and Signature(name, self.traceback).matches(error)

    def likeliest(self, failures: Iterable[tuple[Key, Exception]]) -> tuple[Key, Exception] | None:
        """Return the first failure with the very same message, or else the first that matches."""
        first = None
        try:
            for key, error in (failure for failure in failures if self.matches(failure[1])):
                if explaining.text_of(error).removesuffix(".") in self.traceback:
                    return key, error
                first = first or (key, error)
        except TimeoutError:
            pass
        return first


@dataclass
class Setting:
    """Holds what a finding says besides the cause."""

    place: Place  # of the training
    private: bool
    step: int


@dataclass
class Naming:
    """Names samples by their keys in one dataset."""

    dataset: object
    source: str
    origin: Literal["dataset", "stream", "rows"]
    keys: list[Any]
    usual_size: int | None = None

    def name(self, key: Any) -> Named:
        """Return the dataset and the key."""
        return Named(self.dataset, key, self.source)

    def is_past_end(self, cause: Cause, row: int) -> bool:
        """Return False, as the keys are those of stored samples."""
        return False


class _Chunk(Naming):
    """Loads a few neighbouring samples as if they were a batch."""

    def __init__(self, records: Records, keys: list[int]) -> None:
        super().__init__(records.dataset, records.name, records.origin, keys)
        self._records = records

    def seed(self, number: int) -> None:
        random.seed(number)
        np.random.seed(number)

    def load(self, key: Any) -> Any:
        return self._records.load_in_python(key)

    def collate(self, keys: list[Any], samples: list[Any]) -> object:
        return self._records.collate(samples)

    def others(self, count: int) -> list[Any]:
        return list(itertools.islice((key for key in self._records.keys() if key not in self.keys), count))  # noqa: SIM118


def explain(records: Records, uncaught: Uncaught, setting: Setting, likely: Iterable[int] = ()) -> Finding | None:
    """Return the finding if a sample raises this exception again, and others do not. The `likely` keys come first."""
    if (found := uncaught.likeliest(_failures(records, likely))) is None:
        return None
    chunk, host = _Chunk(records, found[0]), HostState.now()
    search = Search(chunk, uncaught, SECONDS_TO_SEARCH)
    try:
        if (cause := search.run()) is None:
            return None
        file = records.file_of(chunk.keys[next(iter(cause.blamed))]) if cause.blamed else None
        return describe(chunk, cause, search.samples, setting, file)
    finally:
        host.restore()


class _Describer(Describer):
    """Knows the sample's file beforehand, as native code may have opened it."""

    file: str | None = None

    def file_of(self, error: Exception, key: Any, opened: Opened) -> SampleFile | None:
        path = sample_files.unopened_file(error) or self.file
        return SampleFile(path, self.origin != "stream") if path else super().file_of(error, key, opened)


def describe(naming: Naming, cause: Cause, samples: dict[int, Any], setting: Setting, file: str | None) -> Finding:
    """Return the finding. `file` is the first blamed sample's, if that is known."""
    describer = _Describer(naming, cause, samples, setting.place, setting.private, step=setting.step)
    describer.file, describer.origin = file, naming.origin
    finding = describer.finding(list(cause.blamed), files_opened_by)
    finding.can_skip_sample = False
    if finding.code == "FF1302" and finding.data_file and not os.path.exists(finding.data_file) and not setting.private:
        reason = Message("loading.missing_file", name=finding.data_file, is_link=os.path.islink(finding.data_file))
        finding.reword(Message("loading.unloadable", reason=reason))
    return finding


def _failures(records: Records, likely: Iterable[int]) -> Iterator[tuple[list[int], Exception]]:
    """Yield the keys of each sample that cannot be loaded, and of each chunk that cannot be collated."""
    deadline, loaded = time.monotonic() + SECONDS_TO_SEARCH, dict[int, Any]()
    for key in itertools.chain(likely, records.keys(), [None]):
        if time.monotonic() > deadline:
            return
        try:
            loaded |= {} if key is None else {key: records.load(key)}
        except Exception as error:
            assert key is not None
            yield [key], error
        if len(loaded) == _CHUNK or (key is None and loaded):
            try:
                records.collate(list(loaded.values()))
            except Exception as error:
                yield list(loaded), error
            loaded = dict(list(loaded.items())[:1])  # so that the last chunk has something to be compared with
