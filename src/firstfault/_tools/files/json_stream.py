"""Decodes JSON of any size with the `json` module, a window of text at a time.

The streaming libraries refuse NaN and give no line numbers. So a value that fits the window goes to `json` whole, and
one that is larger, or damaged, is taken apart into its items.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

from firstfault._tools.files.columns import Tally

WINDOW = 1 << 16
MAX_DEPTH = 200
MAX_STRING = 100_000_000
Path = tuple[Any, ...]  # None for the top level, then keys and indices
Items = Iterable[tuple[Any, Any]]  # keys or indices, with their values

# An object becomes a tuple of pairs, which keeps a key that comes twice.
_decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float).raw_decode
_decode_scalar = json.JSONDecoder(parse_int=float, strict=False).decode  # which lets a tab stand in a string
_CLOSERS = {"[": "]", "{": "}"}
_SPACE = re.compile(r"[ \t\n]*")
_TOKEN = re.compile(r'[^\s,:"\[\]{}]+|.?', re.DOTALL)
_STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*("|\\?\n)?')
_KEY_OR_SCALAR = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?|[^\s,:"\[\]{}]+')
_CUT_SHORT = "the file ends in the middle of a value, so it is cut short"


class Damaged(Exception):
    """Says why the rest of a top-level value cannot be read."""


def check_depth(path: Path) -> None:
    """Raise `Damaged` if a list or object at this path is nested too deep."""
    if len(path) > MAX_DEPTH:
        raise Damaged(f"values are nested more than {MAX_DEPTH} deep, which is the limit")


class JsonStream:
    """Passes decoded items to `visit`, with the path of their container, in the order of the file.

    If `visit` raises `Damaged`, it gets the same items again in smaller parts.
    """

    def __init__(self, pieces: Iterator[str], visit: Callable[[Path, list[tuple[Any, Any]]], object]) -> None:
        self.rows = 0  # top-level values so far
        self.damage = Tally()
        self.spans_lines = False  # whether the items being visited do
        self._pieces, self._visit = pieces, visit
        self._text, self._at = "", 0
        self._line, self._line_at, self._depth = 1, 0, 0
        self._one_per_line = self._refilled = False
        self._scalars: Iterator[tuple[int, re.Match[str]]] | None = None

    def read(self, *, resume: bool) -> None:
        """Read every value. With `resume`, or if the first value fills one line, go on after a damaged line."""
        while mark := self._peek():
            if self._one_per_line and self._refilled and self._read_lines():
                continue
            first_line = 0 if self.rows else self.line()
            try:
                self._read_value((), None)
                self._one_per_line |= self.rows == 0 and mark in "[{" and self.line() == first_line
            except Damaged as error:
                self.damage.add(self.line(), self.rows, str(error))
                self._depth = 0
                if not (resume or self._one_per_line):
                    self.rows += 1
                    return
                while (end := self._text.find("\n", self._at)) < 0 and self._at < len(self._text):
                    self._at = len(self._text)
                    self._fill(WINDOW)
                self._at = max(end, self._at)
            self.rows += 1

    def line(self, at: int = 0) -> int:
        """Return the line of the current position, or of a later one."""
        at = max(at, self._at, self._line_at)
        self._line += self._text.count("\n", self._line_at, at)
        self._line_at = at
        return self._line

    def locate(self, number: int) -> tuple[int, str]:
        """Return the line and the spelling of a scalar among the items being visited. Ask in rising order."""
        if self._scalars is None:
            self._scalars = enumerate(found for found in _KEY_OR_SCALAR.finditer(self._text, self._at) if not found[1])
        scalar = next(found for position, found in self._scalars if position == number)
        return self.line(scalar.start()), scalar[0]

    def _fill(self, size: int) -> None:
        while len(self._text) - self._at < size and (piece := next(self._pieces, None)) is not None:
            self.line()
            self._text, self._at, self._line_at, self._refilled = self._text[self._at :] + piece, 0, 0, True

    def _peek(self) -> str:
        """Skip white space, and return the next character, with a window of text after it."""
        while True:
            if len(self._text) - self._at < WINDOW:
                self._fill(WINDOW)
            if (mark := self._text[self._at : self._at + 1]) not in (" ", "\t", "\n"):
                return mark
            end = _match(_SPACE, self._text, self._at).end()
            if self._depth and self._one_per_line and self._text.find("\n", self._at, end) >= 0:
                raise Damaged("the line ends in the middle of its record")
            self._at = end

    def _try_decode(self, text: str, start: int) -> tuple[Any, int] | None:
        """Return the value at `start` and its length, or None if it is cut off or damaged."""
        try:
            value, end = _decode(text, start)
        except (ValueError, RecursionError):
            return None
        self.spans_lines = text.find("\n", start, end) >= 0
        return None if self.spans_lines and self._one_per_line else (value, end - start)

    def _pass_on(self, path: Path, items: Items, length: int) -> bool:
        self._scalars = None
        try:
            self._visit(path, list(items))
        except Damaged:
            return False
        self._at += length
        return True

    def _read_lines(self) -> bool:
        """Try once in each window to pass on all of its whole lines at once, and return whether that worked."""
        self._refilled, self.spans_lines = False, True
        text = self._text[self._at :].rpartition("\n")[0]
        lines = list(filter(None, text.split("\n")))
        try:
            values, ends = zip(*map(_decode, lines), strict=True)
        except (ValueError, RecursionError):
            return False
        if passed := sum(ends) == sum(map(len, lines)) and self._pass_on((), zip(repeat(None), values), len(text)):
            self.rows += len(lines)
        return passed

    def _read_value(self, path: Path, step: Any) -> str:
        """Read the item `step` of the container at `path`. Return its closing bracket, or "" for a scalar."""
        mark = self._peek()
        decoded = self._try_decode(self._text, self._at) if mark in _CLOSERS else self._scalar()
        if decoded is None or not self._pass_on(path, [(step, decoded[0])], decoded[1]):
            self._read_items((*path, step), mark)
        return _CLOSERS.get(mark, "")

    def _scalar(self) -> tuple[Any, int]:
        is_string = self._text.startswith('"', self._at)
        token = _match(_STRING if is_string else _TOKEN, self._text, self._at)
        while is_string and not token[1]:
            if (size := len(self._text) - self._at) > MAX_STRING:
                raise Damaged(f"a string is longer than the limit of {MAX_STRING:,} characters")
            self._fill(min(2 * size, MAX_STRING + 1))
            if len(self._text) - self._at == size:
                raise Damaged(_CUT_SHORT)
            token = _match(_STRING, self._text, self._at)
        if is_string and token[1] != '"':
            raise Damaged("the line ends inside a string")
        self.spans_lines = False
        try:
            return _decode_scalar(token[0]), len(token[0])
        except ValueError:
            raise Damaged("a string has an invalid escape") if is_string else self._unexpected("a value") from None

    def _read_items(self, path: Path, opener: str) -> None:
        check_depth(path)
        closer = _CLOSERS[opener]
        self._at, self._depth = self._at + 1, len(path)
        count, ending = 0, ""
        while self._peek() != closer:
            if count:
                self._expect(",", "a comma or a closing bracket")
            if count and (run := self._read_run(path, opener, count, ending)):
                count += run
                continue
            step: Any = count
            if opener == "{":
                if self._peek() != '"':
                    raise self._unexpected("a name in double quotes")
                step, length = self._scalar()
                self._at += length
                self._expect(":", "a colon")
            count, ending = count + 1, self._read_value(path, step)
        self._at, self._depth = self._at + 1, len(path) - 1

    def _read_run(self, path: Path, opener: str, first: int, ending: str) -> int:
        """Try once in each window to decode many items in one call, and return their count.

        The run stops at the last comma that follows `ending`. It decodes only if that comma is between two items.
        """
        self._peek()
        if not self._refilled:
            return 0
        self._refilled = False
        run = self._text[self._at :].rpartition(f"{ending},")[0]
        items, length = (run and self._try_decode(opener + run + ending + _CLOSERS[opener], 0)) or ((), 2)
        passed = self._pass_on(path, enumerate(items, first) if opener == "[" else items, length - 2)
        return len(items) if passed else 0

    def _expect(self, mark: str, wanted: str) -> None:
        if self._peek() != mark:
            raise self._unexpected(wanted)
        self._at += 1

    def _unexpected(self, wanted: str) -> Damaged:
        found = _match(_TOKEN, self._text, self._at)
        if self._depth and found.end() == len(self._text) and found[0] not in (*"[]{},:",):
            return Damaged(_CUT_SHORT)
        where = "JSON allows no comments" if found[0].startswith(("/", "#")) else f"{wanted} should be"
        return Damaged(f"'{found[0][:40]}' stands where {where}")


def _match(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    found = pattern.match(text, start)
    assert found is not None
    return found
