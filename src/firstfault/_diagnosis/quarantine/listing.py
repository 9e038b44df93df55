"""Reads and writes the quarantine file, which also holds a shard or an unfinished sweep. See docs/sweep.md."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firstfault._base import encoding
from firstfault._base.errors import UsageError
from firstfault._base.terminal import printable
from firstfault._diagnosis.quarantine import limits, ranges, values
from firstfault._diagnosis.quarantine.identity import FILES, ROWS, STREAM, Identity
from firstfault._diagnosis.quarantine.limits import Limit
from firstfault._diagnosis.quarantine.ranges import Ranges

VERSION = 1
KINDS = ("crash", "hang", "raise", "nonfinite", "collate", "check", "alike", "manual")
_TITLE = "firstfault quarantine"
_ADVICE = """\
# Training leaves out the samples below. Delete a line to let its sample back in, or add one under [manual].
# A sample marked ? failed once and passed every retry: it stays in unless you remove the mark."""
_LONGEST_RANGE = 10_000_000
_PLAIN_NAME = re.compile(r'[^\s#?"\[][^#]*(?<!\s)')

_COMMENT = re.compile(r"""(\['[^']*'\])|\s+#.*""")  # or a key in quotes, which may hold a #
_RECORD = re.compile(r"([0-9]{1,18})(?:\s+worker\s*=\s*([0-9]{1,9}))?(?:\s+digest\s*=\s*([xo][0-9a-f]{16}))?", re.I)


class Record(NamedTuple):
    """Locates a record of a stream. With a digest, it is known by that and not by its position."""

    worker: int
    position: int
    digest: str = ""

    def __str__(self) -> str:
        return f"{self.position} worker={self.worker}" if self.worker else str(self.position)


Key = int | str | Record  # a sample's index, a file's name, or a stream's record


@dataclass(frozen=True)
class Entry:
    """Says why one sample is listed."""

    kind: str = "manual"
    cause: str = ""
    note: str = ""
    left_out: bool = True
    digest: str = ""  # finds the sample again if the order has changed


@dataclass
class Listing:
    """Holds the contents of a quarantine file."""

    identity: Identity
    rules: str
    checked: Ranges = field(default_factory=list)
    entries: dict[Key, Entry] = field(default_factory=dict)
    is_strict: bool = True  # a run refuses it unless the program holds its very dataset from the start
    limits: list[Limit] = field(default_factory=list)  # those that a fault has shown, for `sweep --like`
    guesses: list[Limit] = field(default_factory=list)  # if it has shown none: those that its sample breaks
    arrays: list[str] = field(default_factory=list)  # with `lines`, the variables in which that finds rows
    lines: list[str] = field(default_factory=list)
    column: str | None = None  # if a stream's items are whole batches, the path of an array that has their rows
    read: int = 0  # of a stream that was swept, the number of records
    unread: list[str] = field(default_factory=list)  # and what was not read

    def add(self, other: Listing) -> None:
        """Take in the samples and the limits of another list for the same dataset."""
        left_out = self.left_out
        self.entries |= {key: entry for key, entry in other.entries.items() if key not in left_out}
        self.limits = list(dict.fromkeys(self.limits + other.limits))
        self.column = self.column if other.column is None else other.column
        self.guesses = other.guesses or self.guesses
        self.arrays, self.lines = other.arrays or self.arrays, other.lines or self.lines

    @property
    def unchecked(self) -> Ranges:
        """Return the samples that the file does not cover."""
        return ranges.without([(0, self.identity.length)], self.checked)

    @property
    def left_out(self) -> set[Key]:
        """Return the samples that training is to leave out."""
        return {key for key, entry in self.entries.items() if entry.left_out}

    def groups(self) -> dict[tuple[str, str], list[Key]]:
        """Return the samples of each kind and cause."""
        groups: dict[tuple[str, str], list[Key]] = {}
        for key in sorted(self.entries):
            groups.setdefault((self.entries[key].kind, self.entries[key].cause), []).append(key)
        return dict(sorted(groups.items(), key=lambda group: (KINDS.index(group[0][0]), -len(group[1]))))


def write(path: str, listing: Listing) -> None:
    """Write the file whole or not at all, even if the power fails."""
    draft = f"{path}.new"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.writelines(f"{printable(line).rstrip()}\n" for line in _lines(listing))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _lines(listing: Listing) -> Iterator[str]:
    identity = listing.identity
    yield from (f"{_TITLE} {VERSION}", *_ADVICE.splitlines(), "")
    settings = {
        "dataset": identity.name,
        "source": identity.source,
        "records": "" if identity.source == STREAM else str(identity.length),
        "rows": "" if listing.column is None else f"sample{listing.column}",
        "rules": listing.rules,
        "strict": "" if listing.is_strict else "no",
    }
    yield from (f"{name}: {value}" for name, value in settings.items() if value)
    repeated: dict[str, Sequence[object]] = {
        "valid": listing.limits,
        "guess": listing.guesses,
        "variable": listing.arrays,
        "line": listing.lines,
    }
    yield from (f"# Not read: {part}" for part in listing.unread)
    yield from (f"{name}: {value}" for name, listed in repeated.items() for value in listed)
    if listing.unchecked:
        yield f"checked: {ranges.spell(listing.checked)}"
    if identity.name == FILES:
        yield from (f"folder: {_spell(identity.folder)}", f"names: {identity.names}")
    for index, digest in identity.probes.items():
        yield f"probe: {index} {' '.join(f'{name}={value}' for name, value in digest.items())}"
    groups = listing.groups()
    groups[("manual", "")] = groups.pop(("manual", ""), [])  # last, for whoever appends a line
    for (kind, cause), keys in groups.items():
        yield from ("", f"[{kind}] {cause}")
        for key in keys:
            entry = listing.entries[key]
            rest = f" digest={entry.digest}" * bool(entry.digest) + f"  # {entry.note}" * bool(entry.note)
            yield f"{'' if entry.left_out else '? '}{_spell(key)}{rest}"


def _spell(key: Key) -> str:
    is_plain = not isinstance(key, str) or (key.isprintable() and _PLAIN_NAME.fullmatch(key))
    return str(key) if is_plain else json.dumps(key)


def read(path: str | os.PathLike[str]) -> Listing:
    """Read a file, or raise UsageError with the line that is wrong."""
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
            codec = encoding.detect(start)
            if _TITLE not in " ".join(start.decode(codec, "replace").lower().split()):
                raise UsageError(f"{path} is not a quarantine file: it does not start with `{_TITLE} {VERSION}`")
            text = (start + file.read()).decode(codec, "replace")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    reader = _Reader()
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.rstrip("\x1a")), 1):
        try:
            reader.read(line.strip())
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    try:
        return reader.listing()
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def read_whole(path: str | os.PathLike[str]) -> Listing:
    """Read a file that must cover its whole dataset."""
    if (listing := read(path)).unchecked:
        raise UsageError(
            f"{path} covers only {ranges.size(listing.checked):,} of {listing.identity.length:,} samples; "
            "finish the sweep, or join its shards with `firstfault sweep --merge`"
        )
    return listing


class _Reader:
    """Parses a file line by line."""

    def __init__(self) -> None:
        self._titled = False
        self._header: dict[str, str] = {}
        self._probes: dict[int, dict[str, str]] = {}
        self._limits: dict[str, list[Limit]] = {"valid": [], "guess": []}
        self._repeated: dict[str, list[str]] = {"variable": [], "line": []}
        self._listing: Listing | None = None  # once the header has ended
        self._group = ("manual", "")

    def read(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        title = re.fullmatch(r"firstfault\s+quarantine\s+(\S+)\s*(#.*)?", line, re.IGNORECASE)
        if title and self._titled:
            raise ValueError("a second list starts here; join lists with `firstfault sweep --merge`")
        if not self._titled:
            if not title:
                raise ValueError(f"expected `{_TITLE} {VERSION}`; start a comment with #")
            if title[1] != str(VERSION):
                raise ValueError(f"this is version {title[1]}, and this firstfault reads {VERSION}")
            self._titled = True
        elif heading := re.fullmatch(r"\[\s*(\w+)\s*\](?:\s+(.*))?", line):
            if heading[1].lower() not in KINDS:
                raise ValueError(f"[{heading[1]}] is not one of {', '.join(KINDS)}")
            self.listing()
            self._group = (heading[1].lower(), heading[2] or "")
        elif self._listing is None and (setting := re.fullmatch(r"([A-Za-z_]+)\s*:\s*(.*)", line)):
            self._set(setting[1].lower(), setting[2])
        elif self._listing is None and (":" in line or not line.isprintable()) and "records" not in self._header:
            raise ValueError(f"{line[:40]!r} is not a line such as `records: 100`; start a comment with #")
        else:
            self._add(line, self.listing())

    def listing(self) -> Listing:
        if self._listing is None:
            header = self._header
            of_files = header.get("dataset") == FILES
            if (source := header.get("source", "").lower()) not in ("", STREAM, ROWS):
                raise ValueError(f"`source:` is {STREAM} or {ROWS}")
            for name in ("dataset", *("records",) * (source != STREAM), *("folder", "names") * of_files):
                if not header.get(name):
                    raise ValueError(f"the line `{name}:` is missing from the top")
            count = 0 if source == STREAM else _number(header["records"])
            folder = _name(header["folder"])[0] if of_files else ""
            identity = Identity(header["dataset"], count, self._probes, folder, header.get("names", ""), source)
            checked = _ranges(header["checked"], count) if "checked" in header else [(0, count)]
            self._listing = Listing(identity, header.get("rules", ""), checked)
            self._listing.limits, self._listing.guesses = self._limits.values()
            if "rows" in header:
                self._listing.column = header["rows"].removeprefix("sample")
                values.getter(self._listing.column)
            self._listing.is_strict = header.get("strict", "").lower() != "no"
            self._listing.arrays, self._listing.lines = self._repeated.values()
        return self._listing

    def _set(self, name: str, value: str) -> None:
        value = value if name == "folder" else re.sub(_COMMENT, r"\1", value)
        if name == "probe":
            index, *fields = value.split() or [""]
            self._probes[_number(index)] = {key: digest for key, _, digest in (pair.partition("=") for pair in fields)}
        elif name in self._limits:
            self._limits[name].append(limits.parse(value))
        elif name in self._repeated:
            self._repeated[name].append(value)
        elif self._header.setdefault(name, value) != value:
            raise ValueError(f"`{name}:` is given twice")

    def _add(self, line: str, listing: Listing) -> None:
        text = line.removeprefix("?").lstrip()
        keys: list[Key] = []
        numbers, _, note = text.partition("#")
        record = _RECORD.fullmatch(numbers.strip())
        digest = ((record and record[3]) or "").lower()
        if listing.identity.name == FILES:
            name, note = _name(text)
            keys.append(name)
        elif listing.identity.source == STREAM:
            if not record:
                raise ValueError(f"{numbers[:40]!r} is not a record such as `812` or `812 worker=1`")
            keys.append(Record(int(record[2] or 0), int(record[1]), digest))
        else:
            listed = _ranges(record[1] if record and not record[2] else numbers, listing.identity.length)
            if ranges.size(listed) > _LONGEST_RANGE:
                raise ValueError(f"one line may list {_LONGEST_RANGE:,} samples at most")
            keys.extend(index for begin, end in listed for index in range(begin, end))
        entry = Entry(*self._group, note.strip(), left_out=not line.startswith("?"), digest=digest)
        for key in keys:
            if key not in listing.entries or (entry.left_out and not listing.entries[key].left_out):
                listing.entries[key] = entry


def _name(text: str) -> tuple[str, str]:
    """Split a line into a file's name and the comment after it."""
    if not text.startswith('"'):
        name, *note = re.split(r"\s+#", text, maxsplit=1)
        return name, "".join(note)
    with contextlib.suppress(ValueError):
        name, end = json.JSONDecoder().raw_decode(text)
        if (rest := text[end:].lstrip())[:1] in ("", "#"):
            return name, rest[1:]
    raise ValueError(f"{text[:80]} is not a name in quotes, as JSON writes one")


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{text[:40]!r} is not a whole number; start a comment with #")
    return int(text)


def _ranges(text: str, count: int) -> Ranges:
    if unclear := re.search(r"(?<![0-9])[0-9]{1,3}(?:[,\s][0-9]{3})+(?![0-9])", text):
        grouped = unclear[0]
        if "," in grouped or not grouped.isascii() or " 0" in grouped:
            raise ValueError(f"{grouped!r} may be one sample or several; write 1234 for one, and `1, 234` for two")
    found = []
    for word in filter(None, re.split(r"[\s,;]+", re.sub(r"(?<=[0-9])\s*[-\u2013]\s*(?=[0-9])", "-", text))):
        first, last = map(_number, word.split("-") if re.fullmatch(r"[0-9]+-[0-9]+", word) else (word, word))
        if last < first:
            raise ValueError(f"the range {word} runs backwards")
        if last >= count:
            raise ValueError(f"there is no sample {last}: the last is {count - 1}")
        found.append((first, last + 1))
    return ranges.union(found)
