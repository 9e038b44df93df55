"""Defines the check of one file: what a format's reader is given, and where it reports."""

import importlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import FileResult, Problem, Unreadable

MAX_PROBLEMS = 1000
MAX_MESSAGES = 20
MAX_NESTING = 8
UNNAMED = "(tensor)"

# For each tensor, by name and shape: "finite" or "infinite", when it was last valid.
History = dict[tuple[str, tuple[int, ...]], str]


@dataclass
class Measured:
    """Holds a tensor's statistics, and the index of its first bad value."""

    stats: _native.Stats
    first_bad: list[int] | None

    def joined(self, earlier: "Measured | None", start: Sequence[int]) -> "Measured":
        """Add this piece of a tensor, whose first element is at `start`, to the pieces measured before it."""
        own = self.first_bad and [a + b for a, b in zip_longest(start, self.first_bad, fillvalue=0)]
        if earlier is None:
            return Measured(self.stats, own)
        places = [place for place in (earlier.first_bad, own) if place is not None]
        return Measured(earlier.stats.merged(self.stats), min(places, default=None))


@dataclass
class Job:
    """Holds one open file, and collects what its reader finds."""

    result: FileResult
    file: Region
    history: History = field(default_factory=dict)
    delimiter: str | None = None
    within: tuple[str, ...] = ()  # the names of the parts that lead to `file`, if it lies inside another file

    def inside(self, name: str, file: Region) -> "Job":
        """Return the job for a file that is stored in this one under `name`. It reports to the same result."""
        if len(self.within) == MAX_NESTING:
            raise Unreadable(f"not checked: files are nested more than {MAX_NESTING} deep, which is the limit")
        return replace(self, file=file, within=(*self.within, name))

    def full_name(self, name: str) -> str:
        """Return a tensor's name, after those of the parts that it lies in."""
        return ".".join(filter(None, (*self.within, name))) or UNNAMED

    def report(self, message: Message, count: int | None, **place: Any) -> None:
        """Add an invalid tensor or column."""
        self.result.problem_count += 1
        if len(self.result.problems) < MAX_PROBLEMS:
            self.result.problems.append(Problem(message.code, message.cause, message.fix, count, **place))

    def note(self, text: str) -> None:
        """Add a remark that does not change the file's status."""
        _add_message(self.result.notes, text)

    def error(self, text: str) -> None:
        """Add a reason why some of the file could not be checked."""
        _add_message(self.result.errors, text)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Turn `Unreadable` in this block into an error, so that the file's other parts are still checked."""
        try:
            yield
        except Unreadable as error:
            self.error(f"{self.full_name(name)}: {error}")

    def count_tensor(self, count: int = 1) -> None:
        """Count a tensor of the file. A count of 0 only says that the format holds tensors."""
        self.result.tensors = (self.result.tensors or 0) + count

    def check_tensor(self, name: str, shape: Sequence[int], measured: Measured) -> None:
        """Report a tensor if its statistics are invalid for its name and its history."""
        name = self.full_name(name).encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        stats, key = measured.stats, (name, tuple(shape))
        self.result.values += stats.count
        message = _native.check_state(name, stats, self.history.get(key, "unknown"))
        if message is None:
            self.history[key] = "infinite" if stats.inf else "finite"
            if stats.inf:
                self.note(f"{name} holds Inf in {stats.inf:,} of {stats.count:,} values, which looks deliberate")
        else:
            self.report(message, stats.nan + stats.inf or None, tensor=name, index=measured.first_bad or None)


def _add_message(messages: list[str], text: str) -> None:
    if len(messages) <= MAX_MESSAGES and text not in messages:
        messages.append(text if len(messages) < MAX_MESSAGES else "there are more of these")


def parsed_json(text: bytes, what: str) -> Any:
    """Parse a header or an index, or raise `Unreadable` with a message that starts with `what`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{what} is not valid JSON ({error})") from error


def require(module: str) -> Any:
    """Import an optional library, or raise `Unreadable` with how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Unreadable(f"reading this format needs {package}: pip install 'firstfault[files]'") from error
