"""Finds the samples that make a batch raise while it is loaded or collated. It runs in an isolated child.

A sample is blamed only if it fails whenever it is loaded again, or at least often, while others that are loaded with
the same seeds do not.
"""

from __future__ import annotations

import collections
import copy
import errno
import functools
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from firstfault._base import source
from firstfault._diagnosis.exceptions.sample_files import causes_of
from firstfault._diagnosis.exceptions.structure import Difference, Structure, Usual, structure_of

_CONTROLS, _OUTSIDE = 5, 24
_DRAWS, _DRAWS_TO_CONFIRM = 24, 64  # loads with other seeds, as a random transform may fail only at times
_IN_A_ROW, _FEWEST_FAILURES = 3, 6
_SECONDS_FOR_MORE = 2.0  # for draws and samples beyond those that every answer needs
_ANCHORS, _MOST_ANCHORS_TRIED, _MOST_BLAMED = 3, 12, 64
_MOST_FIELDS = 64
_CONNECTING = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
_OF_A_SOCKET = (errno.ENOTSOCK, errno.ENOTCONN, errno.EBADF)  # one that was open has been taken from the child
_WIDESPREAD, _RARE = 1 / 4, 1 / 8
_connections: list[str] = []


class Untestable(Exception):
    """Says that the samples cannot be loaded in a child as they are in the program."""


class OutOfTime(Untestable):
    """Says that loading the samples again takes too long."""


class Subject(Protocol):
    """Loads the samples of one batch as the program does."""

    keys: list[Any]
    usual_size: int | None  # of a batch, if it is known

    def seed(self, number: int) -> None:
        """Seed the random generators."""

    def load(self, key: Any) -> Any:
        """Load one sample."""

    def collate(self, keys: list[Any], samples: list[Any]) -> object:
        """Make a batch of these samples."""

    def others(self, count: int) -> list[Any]:
        """Return the keys of samples outside the batch, from all over the data."""


@dataclass(frozen=True)
class Signature:
    """Recognises an exception when it is raised again."""

    type: str
    traceback: str  # as text, which is all that a worker process sends

    @classmethod
    def of(cls, error: Exception) -> Signature:
        """Return the signature of an exception that was raised in this process."""
        return cls(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))

    def matches(self, error: Exception) -> bool:
        """Return whether this one has the same type, and passes through the same innermost line of the user's."""
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        innermost = [f'{file}", line {line},' for file, line in lines if source.is_users(file)][-1:]
        return type(error).__name__ == self.type and all(place in self.traceback for place in innermost)


@dataclass
class Cause:
    """Says what the experiments showed."""

    stage: Literal["loading", "collation"]
    scope: Literal["samples", "batch", "size"]  # what is to blame
    error: Exception  # of the batch, raised again
    blamed: dict[int, Exception] = field(default_factory=dict)  # by row
    controls: list[Any] = field(default_factory=list)  # the keys of samples that pass
    test: Callable[[Any], Exception | None] = lambda key: None  # what a sample raises, in the first blamed one's row
    differences: dict[int, list[Difference]] = field(default_factory=dict)  # by row, or under -1 for a whole batch


class Search:
    """Runs the experiments on one batch. Rows past its end stand for the samples from outside it."""

    def __init__(self, subject: Subject, signature: Signature, seconds: float) -> None:
        """Make a search, which raises OutOfTime after these seconds."""
        self._subject, self._signature, self._deadline = subject, signature, time.monotonic() + seconds
        self._size = len(subject.keys)
        self._keys = list(subject.keys)
        self.samples: dict[int, Any] = {}  # by row, those that loaded

    def run(self) -> Cause | None:
        """Return the cause, or None if the exception does not come back or does not depend on the batch."""
        for draw in _for_a_while(_DRAWS, least=1):
            self._subject.seed(draw)
            errors = {row: error for row in range(self._size) if (error := self._load(row)) is not None}
            if first := [error for error in errors.values() if self._signature.matches(error)]:
                return self._in_loading(first[0], errors)
            if not errors and (error := self._collate(range(self._size))) and self._signature.matches(error):
                return self._in_collation(error)
        return None

    def _in_loading(self, error: Exception, errors: dict[int, Exception]) -> Cause | None:
        is_rare = len(self.samples) >= max(_CONTROLS, len(errors))
        tried = 0 if is_rare else self._load_outside()
        if not (controls := [self._keys[row] for row in self.samples][:_CONTROLS]):
            return None
        test = functools.partial(self._attempt, self._subject.load)
        blamed = self._confirmed(errors, controls, lambda key, row: test(key))
        if not any(found is error for found in blamed.values()):
            return None
        loaded_outside = sum(row >= self._size for row in self.samples)
        if 2 * loaded_outside < tried and 2 * len(errors) > self._size:
            return Cause("loading", "batch", error, blamed, controls, test)
        return Cause("loading", "samples", error, blamed, controls, test)

    def _in_collation(self, error: Exception) -> Cause | None:
        rows, usual = list(range(self._size)), self._subject.usual_size or 0
        if usual > self._size and self._collate(_cycled(rows, usual)) is None:
            return Cause("collation", "size", error)
        self._load_outside()
        outside = [row for row in self.samples if row >= self._size]
        structures = {row: structure_of(sample) for row, sample in self.samples.items()}
        # An anchor is a sample that takes the place of those that are left out of a trial.
        surveys = []
        for anchor in self._anchors(structures):
            surveys.append((anchor, unlike := [row for row in outside if self._clashes(row, anchor)]))
            if len(unlike) < _WIDESPREAD * max(len(outside), 1):
                most = _MOST_BLAMED if len(outside) >= _CONTROLS else max(self._size // 3, 1)
                if (bad := self._bad_rows(anchor, most)) is not None:
                    return self._blame(error, bad, anchor, structures, unlike)
        # The rest of the data is unlike the batch. A sampler that groups by length makes it so.
        for anchor, unlike in surveys:
            if anchor < self._size and (bad := self._bad_rows(anchor, int(_RARE * self._size))) is not None:
                return self._blame(error, bad, anchor, structures, unlike)
        if not surveys:
            return None
        anchor, unlike = surveys[0]
        unlike += [row for row in rows[:_OUTSIDE] if self._clashes(row, anchor)]
        if not unlike:  # no two samples clash, so other batches must pass
            is_special = outside and self._collate(_cycled(outside, self._size)) is None
            return Cause("collation", "batch", error) if is_special else None
        alike = Usual(structures[row] for row in (anchor, *rows[:_OUTSIDE], *outside) if row not in unlike)
        differences = self._that_matter(alike.differences(structures[min(unlike)]), min(unlike), anchor)
        return Cause("collation", "batch", error, differences={-1: differences})

    def _blame(
        self, error: Exception, bad: list[int], anchor: int, structures: dict[int, Structure], unlike: list[int]
    ) -> Cause | None:
        def test(key: Any, row: int) -> Exception | None:
            def collate_among_anchors() -> None:
                keys, samples = self._copies([anchor] * self._size)
                keys[row], samples[row] = key, _copied(self._subject.load(key))
                self._subject.collate(keys, samples)

            return self._attempt(collate_among_anchors)

        good = [row for row in self.samples if row not in bad and row not in unlike]
        controls = [self._keys[row] for row in good[:_CONTROLS]]
        errors = {row: self._collate(self._among_anchors([row], anchor)) or error for row in bad}
        if len(blamed := self._confirmed(errors, controls, test)) < len(bad):
            return None
        usual = Usual(structures[row] for row in good)
        differences = {row: self._that_matter(usual.differences(structures[row]), row, anchor) for row in bad}
        return Cause("collation", "samples", error, blamed, controls, lambda key: test(key, bad[0]), differences)

    def _that_matter(self, differences: list[Difference], row: int, anchor: int) -> list[Difference]:
        """Return the differences in those fields of a sample that make the anchor fail when it is given them."""
        own, usual = self.samples[row], self.samples[anchor]
        if isinstance(own, MutableMapping) and isinstance(usual, MutableMapping) and own.keys() == usual.keys():
            names = list(own)
        elif type(own) is type(usual) is tuple and len(own) == len(usual):
            names = list(range(len(own)))
        else:
            return differences

        def collate_with(name: Any) -> None:
            keys, samples = self._copies([anchor] * self._size)
            changed = list(samples[-1]) if type(own) is tuple else samples[-1]
            changed[name] = _copied(own[name])
            self._subject.collate(keys, [*samples[:-1], tuple(changed) if type(own) is tuple else changed])

        paths = tuple(f"[{name!r}]" for name in names[:_MOST_FIELDS] if self._attempt(collate_with, name))
        return [difference for difference in differences if difference.path.startswith(paths or "")]

    def _anchors(self, structures: dict[int, Structure]) -> Iterator[int]:
        """Yield samples of different structure that can fill a batch alone, those of the most common first."""
        kinds = {row: tuple(structure.items()) for row, structure in structures.items()}
        counts, seen = collections.Counter(kinds.values()), set[object]()
        unseen = (row for row in sorted(kinds, key=lambda row: -counts[kinds[row]]) if kinds[row] not in seen)
        for row in itertools.islice(unseen, _MOST_ANCHORS_TRIED):
            if len(seen) < _ANCHORS and self._collate([row] * self._size) is None:
                seen.add(kinds[row])
                yield row

    def _clashes(self, row: int, anchor: int) -> bool:
        """Try the sample first and last, as a collate function takes the fields and the types from the first."""
        rest = [anchor] * (self._size - 1)
        return any(map(self._collate, ([*rest, row], [row, *rest])))

    def _bad_rows(self, anchor: int, most: int) -> list[int] | None:
        """Return the rows that fail among anchors, if they are few and the batch can be collated without them."""

        def search(rows: list[int]) -> Iterator[int]:
            if self._collate(self._among_anchors(rows, anchor)) is not None:
                half = len(rows) // 2
                yield from itertools.chain(search(rows[:half]), search(rows[half:])) if half else rows

        bad = list(itertools.islice(search(list(range(self._size))), most + 1))
        rest = _cycled([row for row in range(self._size) if row not in bad] or [anchor], self._size)
        return bad if 0 < len(bad) <= most and not any(map(self._collate, (rest, rest[::-1]))) else None

    def _among_anchors(self, rows: list[int], anchor: int) -> list[int]:
        kept = set(rows)
        return [row if row in kept else anchor for row in range(self._size)]

    def _confirmed(
        self, errors: dict[int, Exception], controls: list[Any], test: Callable[[Any, int], Exception | None]
    ) -> dict[int, Exception]:
        """Return the errors of the rows that fail again under other seeds, if the controls pass under those."""
        failures, spoiled, pending = collections.Counter[int](), set[int](), list(errors)

        def fails(key: Any, row: int, draw: int) -> bool:
            self._subject.seed(_DRAWS + draw)
            return test(key, row) is not None

        for draw in _for_a_while(_DRAWS_TO_CONFIRM, least=2 * _FEWEST_FAILURES):
            failures.update(row for row in pending if fails(self._keys[row], row, draw))
            spoiled.update(at for at, key in enumerate(controls) if fails(key, pending[0], draw))
            if len(spoiled) > len(controls) // 4:  # one of them may be a bad sample too
                return {}
            needed = _IN_A_ROW if draw + 1 == _IN_A_ROW and not spoiled else _FEWEST_FAILURES
            if not (pending := [row for row in pending if failures[row] < needed]):
                break
        return {row: error for row, error in errors.items() if row not in pending}

    def _load_outside(self) -> int:
        """Load samples from outside the batch, and return how many were tried."""
        others = self._subject.others(_OUTSIDE)
        for at in _for_a_while(len(others), least=2 * _CONTROLS):
            self._keys.append(others[at])
            self._load(len(self._keys) - 1)
        return len(self._keys) - self._size

    def _load(self, row: int) -> Exception | None:
        self.samples.pop(row, None)
        return self._attempt(lambda: self.samples.setdefault(row, self._subject.load(self._keys[row])))

    def _collate(self, rows: list[int] | range) -> Exception | None:
        return self._attempt(self._subject.collate, *self._copies(rows))

    def _copies(self, rows: list[int] | range) -> tuple[list[Any], list[Any]]:
        return [self._keys[row] for row in rows], [_copied(self.samples[row]) for row in rows]

    def _attempt(self, function: Callable[..., object], *arguments: Any) -> Exception | None:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        _connections.clear()
        try:
            function(*arguments)
        except Exception as error:
            if needs_server(error):
                raise Untestable("the dataset connects to a server") from error
            return error
        return None


def note_connections() -> None:
    """Begin to note this process's attempts to reach a server. Only for an isolated child, in which they all fail."""
    sys.addaudithook(lambda event, _: _connections.append(event) if event in _CONNECTING else None)


def needs_server(error: Exception) -> bool:
    """Return whether the exception may be due to the isolation, as for a sample that is not in a download cache yet."""
    errors = [raised for raised in causes_of(error) if isinstance(raised, OSError)]
    return bool(_connections) or any(isinstance(it, ConnectionError) or it.errno in _OF_A_SOCKET for it in errors)


def _for_a_while(most: int, *, least: int) -> Iterator[int]:
    began = time.monotonic()
    return itertools.takewhile(lambda at: at < least or time.monotonic() - began < _SECONDS_FOR_MORE, range(most))


def _cycled(rows: list[int], size: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(rows), size))


def _copied(sample: Any) -> Any:
    """Copy a sample's containers, since a collate function may pop a field or extend a list."""
    if type(sample) in (list, tuple):
        is_flat = not sample or (type(sample) is list and type(sample[0]) is type(sample[-1]) in (int, float))
        return type(sample)(sample if is_flat else map(_copied, sample))
    if isinstance(sample, MutableMapping):
        duplicate = copy.copy(sample)
        for key in sample:
            duplicate[key] = _copied(sample[key])
        return duplicate
    return sample
