"""Tells one dataset from another, by its class, its length, and digests of a few of its samples."""

from __future__ import annotations

import itertools
import json
import math
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from firstfault._base import debug
from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.quarantine import ranges, values
from firstfault._diagnosis.quarantine.workers import Task, seed_generators, supervise
from firstfault._native import SweepEnding

FILES = "list of files"
STREAM, ROWS = "stream", "rows"
_PROBES = 6
_LOADS = 3
_FIELDS = 6
_VALUES = 64
_TOLERANCE = 1e-5  # processors round differently

Digest = dict[str, str]  # by the checksum of a field's name: "x" and the checksum of its value, or a sum of its floats


@dataclass
class Identity:
    """Describes a dataset well enough to recognise it."""

    name: str
    length: int
    probes: dict[int, Digest] = field(default_factory=dict)
    folder: str = ""  # of a list of files, which has a checksum of its `names` instead of probes
    names: str = ""
    source: str = ""  # STREAM, which has no length, or ROWS of arrays. Empty for a dataset with numbered samples

    @classmethod
    def of_stream(cls, name: str) -> Identity:
        """Return the identity of a stream."""
        return cls(name, 0, source=STREAM)

    def __str__(self) -> str:
        if self.source:
            return f"the stream {self.name}" if self.source == STREAM else f"{self.length:,} rows of {self.name}"
        if self.name == FILES:
            return f"{self.length:,} files in {self.folder}"
        return f"{self.name} with {self.length:,} samples"

    def difference(self, other: Identity, ignored: Collection[object] = ()) -> str | None:
        """Return why the other is not this dataset, or None if it may be."""
        if any(getattr(self, name) != getattr(other, name) for name in ("name", "length", "names", "source")):
            return f"it was made for {self}, and this is {other}" + (", under other names" * (str(self) == str(other)))
        for index, ours, theirs in self.comparable(other, ignored):
            if not _agree(ours, theirs):
                return f"it was made for another {self}, or another order or preprocessing: sample {index} differs"
        return None

    def comparable(self, other: Identity, ignored: Collection[object] = ()) -> list[tuple[int, str, str]]:
        """Return the index and both digests of each field that the two have probed."""
        return [
            (index, value, other.probes[index][name])
            for index, digest in self.probes.items()
            for name, value in digest.items()
            if index not in ignored and name in other.probes.get(index, ())
        ]


def identify(dataset: Any, timeout: float, ignored: Collection[object] = ()) -> Identity:
    """Probe a dataset. Samples are loaded in other processes, so it and the random generators stay as they were."""
    count = len(dataset)
    spread = {(2 * part + 1) * count // (2 * _PROBES) for part in range(_PROBES)}
    chosen = ranges.union((index, index + 1) for index in spread if index < count and index not in ignored)
    loads: dict[int, dict[str, str | None]] = {}
    for _, failed in supervise(_Probing(dataset), chosen, workers=2, retries=0, timeout=timeout):
        for index, _, [(ending, _, text)] in failed:
            if ending is SweepEnding.complained and text.startswith(b"{"):
                loads[index] = json.loads(text)
    # A field that a random transform changed in one sample may be unchanged in another only by chance.
    varying = {name for digest in loads.values() for name, value in digest.items() if value is None}
    steady = {index: {n: v for n, v in loads[index].items() if v and n not in varying} for index in sorted(loads)}
    return Identity(type(dataset).__name__, count, {index: digest for index, digest in steady.items() if digest})


def identify_files(paths: list[str]) -> tuple[Identity, list[str]]:
    """Return the identity of a list of files, and their names inside the folder that holds them all."""
    whole = list(map(os.path.abspath, paths))
    folder = os.path.commonpath({os.path.dirname(path) for path in whole})
    names = [path[len(folder) :].lstrip(os.sep) for path in whole]
    return Identity(FILES, len(names), folder=folder, names=_checksum(sorted(names))), names


class _Probing(Task):
    """Loads a sample several times, and digests the fields that stay the same."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def load(self, index: int) -> bytes:
        try:
            first, *others = (self._digest(index, seed=index * _LOADS + turn) for turn in range(_LOADS))
        except BaseException:
            return b""
        return json.dumps({n: v if all(o.get(n) == v for o in others) else None for n, v in first.items()}).encode()

    def _digest(self, index: int, seed: int) -> Digest:
        seed_generators(seed)
        loaded: list[object] = []
        opened = files_opened_by(lambda: loaded.append(self._dataset[index]))
        fields = itertools.islice(values.leaves(loaded[0]), _FIELDS)
        digest = {_checksum(path)[:4]: summary for path, leaf in fields if (summary := _summary(leaf))}
        if opened:
            digest["file"] = _summary([os.path.basename(path) for path in opened])
        return digest


def _summary(leaf: Any) -> str:
    if hasattr(leaf, "reshape") and hasattr(leaf, "tolist"):
        items = None
        with debug.tolerate():  # it may be sparse, or otherwise not to be sliced
            flat = leaf.reshape(-1)
            items = flat[:: len(flat) // _VALUES | 1].tolist()
        if items is None:
            return ""
    elif isinstance(leaf, int | float | str | bytes | list):
        items = leaf if isinstance(leaf, list) else [leaf]
    else:
        return ""
    if items and isinstance(items[0], float):
        sizes = (abs(x) * (1 + (x < 0) + at * 0.6180339887 % 1) for at, x in enumerate(items) if math.isfinite(x))
        return f"{sum(sizes):.8g}"
    # A path may have another root on another machine.
    return "x" + _checksum([item.rpartition(os.sep)[2] if isinstance(item, str) else item for item in items])


def _checksum(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _agree(ours: str, theirs: str) -> bool:
    try:
        return ours == theirs or math.isclose(float(ours), float(theirs), rel_tol=_TOLERANCE)
    except ValueError:
        return False
