"""Finds the file of a stream's record, and its line there."""

from __future__ import annotations

import contextlib
import csv
import functools
import gzip
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from firstfault._base.debug import tolerate
from firstfault._base.opened_files import redirected
from firstfault._diagnosis.streams.identity import id_in
from firstfault._diagnosis.streams.records import bad_fields
from firstfault._diagnosis.streams.tracking import Narrowing, Source, Tracker, records_for

_MOST_FAMILIES = 4
_MOST_TEXT_BYTES = 64 << 20
_FEWEST_LINES = 2048  # so that a shuffle buffer or a batch fills up
_NUMBERS = re.compile(r"[0-9a-f]{8,}|\d+")


def source_in_files(tracker: Tracker, opened: list[str]) -> Source:
    """Return the record's file and line. `opened` are the files that the stream had opened when it yielded it."""
    listed = [os.path.abspath(path) for paths in _lists_of_files(tracker.stream.parts) for path in paths]
    found = _Files(tracker, [], list(dict.fromkeys(map(os.path.abspath, opened))), listed).find()
    if found is None and not set(listed).intersection(map(os.path.abspath, opened)):  # native code opens them unseen
        found = _Files(tracker, tracker.stream.parts, list(dict.fromkeys(listed)), listed).find()
    return Source() if found is None else found


class _Files:
    """Searches the files in families, such as all part-*.jsonl, whose members can stand in for each other."""

    def __init__(self, tracker: Tracker, holders: list[Any], files: list[str], listed: list[str]) -> None:
        """Search `files`. The lists of paths in `holders` are redirected too, besides Python's `open`."""
        self._tracker, self._holders, self._files, self._listed = tracker, holders, files, listed

    def find(self) -> Source | None:
        family_of = _pattern if len(set(map(_pattern, self._files))) < len(self._files) else _suffix
        families: dict[str, list[str]] = {}
        for path in self._files:
            families.setdefault(family_of(path), []).append(path)
        found = []
        for name, members in sorted(families.items(), key=lambda item: -len(item[1]))[:_MOST_FAMILIES]:
            is_member = functools.partial(lambda path, name: family_of(path) == name, name=name)
            if (source := self._in_family(members, is_member)) is not None:
                found.append((source, is_member))
        if len(found) > 1:  # as features and labels, in files of their own
            found = self._with_bad_value(found)
        return found[0][0] if len(found) == 1 else None

    def _in_family(self, members: list[str], is_member: Callable[[str], bool]) -> Source | None:
        tracker = self._tracker

        def only(files: Sequence[str]) -> Narrowing:
            return functools.partial(self._redirected, is_member, files)

        file = tracker.needed(members, only, lambda _: tracker.reach, alone=False) if members[1:] else members[0]
        if file is None:
            return Source(members[-1]) if self._needs_latest(members) else None
        if (source := tracker.run(lambda: _Lines.read(file))) and (found := source.find(tracker, only)):
            return found
        is_shown = len(members) > 1 or (len(self._files) == 1 and not source) or self._differs(file, is_member)
        return Source(file) if is_shown else None

    def _needs_latest(self, members: list[str]) -> bool:
        """Return whether the record changes with the file that was being read, while the earlier ones stay as they are.

        That is for a record that also depends on what came before it, through a random transform or packing.
        """
        tracker = self._tracker
        replaced = functools.partial(self._redirected, members[-1].__eq__, members[-2:-1])
        is_repeatable = tracker.position(contextlib.nullcontext, tracker.at + 1, alone=False) == tracker.at
        return is_repeatable and tracker.position(replaced, tracker.at + 1, alone=False) == -1

    def _differs(self, file: str, is_member: Callable[[str], bool]) -> bool:
        """Return whether the record goes away when a file next to it is read in place of this one."""
        folder = os.path.dirname(file)
        beside = [*self._listed, *(os.path.join(folder, name) for name in sorted(os.listdir(folder)))]
        other = next((path for path in beside if path != file and is_member(path) and os.path.isfile(path)), None)
        narrowing = functools.partial(self._redirected, is_member, [other or file])
        return other is not None and self._tracker.position(narrowing, self._tracker.reach, alone=False) == -1

    def _with_bad_value(self, found: list[tuple[Source, Any]]) -> list[tuple[Source, Any]]:
        """Keep the files without which the record's NaN or Inf goes away."""
        tracker = self._tracker
        if not (bad := bad_fields(tracker.record)):
            return found
        whole = tracker.matches
        tracker.matches = lambda other: bad <= bad_fields(other)
        try:
            return [(source, is_member) for source, is_member in found if self._differs(source.file or "", is_member)]
        finally:
            tracker.matches = whole

    @contextlib.contextmanager
    def _redirected(self, is_member: Callable[[str], bool], files: Sequence[str]) -> Iterator[None]:
        """Make the stream read the last of these files in place of each other member of the family."""
        lists = _lists_of_files(self._holders)
        kept, saved = set(files), [list(paths) for paths in lists]

        def target(path: Any) -> Any:
            if not isinstance(path, str | os.PathLike):
                return path
            whole = os.path.abspath(path)
            return files[-1] if isinstance(whole, str) and whole not in kept and is_member(whole) else path

        for paths in lists:
            paths[:] = [type(path)(target(path)) for path in paths]
        try:
            with redirected(target):
                yield
        finally:
            for paths, before in zip(lists, saved, strict=True):
                paths[:] = before


class _Lines:
    """Searches a text file. Its first line may be a header, and is kept in every test."""

    def __init__(self, file: str, lines: list[bytes]) -> None:
        self._file, self._lines = file, lines

    @classmethod
    def read(cls, file: str) -> _Lines | None:
        with _opener(file)(file, "rb") as stream:
            text = stream.read(_MOST_TEXT_BYTES)
        lines = text.splitlines()[: -1 if len(text) == _MOST_TEXT_BYTES else None]
        return cls(file, lines) if len(lines) > 1 and b"\0" not in text[:4096] else None

    def find(self, tracker: Tracker, only_files: Callable[[Sequence[str]], Narrowing]) -> Source | None:
        def only(numbers: Sequence[int], header: int = 0) -> Narrowing:
            return functools.partial(self._served, only_files, header, numbers)

        def gives(narrowing: Narrowing) -> bool | None:
            found = tracker.position(narrowing, records_for(1), alone=True)
            return None if found is None else found >= 0

        last = len(self._lines) - 1
        if gives(only([0])):
            return self._source(0, only([0])) if gives(only([last], last)) is False else None
        numbers = [number for number in range(1, last + 1) if self._lines[number].strip()]
        number = tracker.needed(numbers, only, records_for, alone=True)
        return None if number is None else self._source(number, only([number]))

    def _source(self, number: int, narrowing: Narrowing) -> Source:
        named, fields = f"line {number + 1} of {os.path.basename(self._file)}", None
        with tolerate():  # it is neither JSON nor a table
            line, header = self._lines[number].decode(), self._lines[0].decode("utf-8-sig")
            if line.lstrip().startswith("{"):
                fields = json.loads(line)
            elif number:
                fields = next(csv.DictReader([header, line], delimiter="\t" if "\t" in header else ","))
        identity = ", ".join(filter(None, (id_in(fields), named)))
        return Source(self._file, number + 1, identity, narrowing)

    @contextlib.contextmanager
    def _served(
        self, only_files: Callable[[Sequence[str]], Narrowing], header: int, numbers: Sequence[int]
    ) -> Iterator[None]:
        count = max(len(numbers), min(len(self._lines), _FEWEST_LINES))
        chosen = [header, *itertools.islice(itertools.cycle(numbers), count)]
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, os.path.basename(self._file))
            with _opener(path)(path, "wb") as stream:
                stream.write(b"".join(self._lines[number] + b"\n" for number in chosen))
            with only_files([path])():
                yield


@functools.cache
def _opener(path: str) -> Any:
    return functools.partial(gzip.open, compresslevel=1) if path.endswith(".gz") else open


def _pattern(path: str) -> str:
    return _NUMBERS.sub("#", path)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1]


def _lists_of_files(parts: list[Any]) -> list[list[Any]]:
    values = [value for part in parts for value in (part, *getattr(part, "__dict__", {}).values())]
    lists = [value for value in values if type(value) is list and value]
    lists = [paths for paths in lists if all(isinstance(path, str | os.PathLike) for path in paths)]
    return [paths for paths in lists if os.path.isfile(paths[0]) and os.path.isfile(paths[-1])]
