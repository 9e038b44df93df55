"""Counts the kinds of value in a table's columns, decides which columns are numeric, and reports their problems."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from firstfault._base.catalogue import Message
from firstfault._base.terminal import counted
from firstfault._tools.files import cells
from firstfault._tools.files.job import Job

NON_FINITE, MISSING = "files.non_finite", "files.missing"
NUMBERS_PER_STRAY_TEXT = 9
LISTED_LINES = 10
SHOWN_CHARACTERS = 160


@dataclass(slots=True)
class Tally:
    """Counts one kind of value, and remembers the first."""

    most_lines: int = LISTED_LINES
    count: int = 0
    lines: tuple[int, ...] = ()  # the first few, from 1
    row: int = 0  # from 0
    text: str = ""
    path: str = ""  # in JSON: "[3].features[7]"

    def add(self, line: int, row: int, text: str) -> None:
        """Count one value, and remember its place."""
        self.count += 1
        self.remember(line, row, text)

    def remember(self, line: int, row: int, text: str, path: str = "") -> None:
        """Keep the place of a value, if it is among the first."""
        if not self.lines:
            self.row, self.text, self.path = row, text[:SHOWN_CHARACTERS], path
        if not self.is_full and line not in self.lines:
            self.lines += (line,)

    @property
    def is_full(self) -> bool:
        """Return whether further values need only be counted."""
        return len(self.lines) == self.most_lines

    @property
    def place(self) -> str:
        """Say where the first value is, with its path if the field's name does not give that."""
        return f"on line {self.lines[0]}" + (f", at {self.path}" if re.search(r"[\[.]\d", self.path) else "")


@dataclass(slots=True, eq=False)
class Column:
    """Holds the counts of one column, and none of its values."""

    name: str  # in JSON: "[].features[]"
    numbers: int = 0
    quoted_numbers: int = 0  # JSON strings, which may as well be identifiers
    literal: Tally = field(default_factory=Tally)  # JSON's bare NaN and Infinity, which are floats in any column
    non_finite: Tally = field(default_factory=Tally)
    missing: Tally = field(default_factory=Tally)
    text: Tally = field(default_factory=lambda: Tally(most_lines=1))
    listed: "Column | None" = None  # the items of the CSV cells that are lists. Those cells also count as text

    def tally(self, kind: str) -> Tally:
        """Return the tally for a kind of cell other than a number."""
        tally: Tally = getattr(self, "missing" if kind == "empty" else kind)
        return tally

    def add(self, kind: str, cell: str, line: int, row: int) -> None:
        """Count a CSV cell, and its items if it is a list."""
        if kind == "number":
            self.numbers += 1
            return
        self.tally(kind).add(line, row, cell)
        if kind == "text" and (items := cells.as_list(cell)):
            listed = self.listed = self.listed or Column(self.name)
            listed.numbers += items[0]
            for tally, words in ((listed.non_finite, items[1]), (listed.missing, items[2])):
                for word in words:
                    tally.add(line, row, word)


def report(
    job: Job,
    name: str,
    title: str,
    column: Column,
    row: Callable[[Tally], int | None] = lambda tally: tally.row,
    *,
    typed: bool,
) -> bool:
    """Report the column, and return whether it is numeric. In a `typed` format, strings alone never make it so."""

    def add_problem(key: str, tally: Tally) -> None:
        if count := tally.count:
            first = repr(tally.text.strip()) if tally.text.strip() else "an empty cell"
            message = Message(key, column=title, count=count, first=first, place=tally.place)
            job.report(message, count, column=name, row=row(tally), lines=list(tally.lines))

    numbers = column.numbers + column.literal.count + (0 if typed else column.non_finite.count)
    texts = column.text.count
    numeric = numbers > texts and (texts <= 1 or numbers >= NUMBERS_PER_STRAY_TEXT * texts)
    mostly_numbers = numbers + column.quoted_numbers > texts
    add_problem(NON_FINITE, column.literal)
    if listed := column.listed if column.listed and column.listed.numbers else None:
        add_problem(NON_FINITE, listed.non_finite)
        add_problem(MISSING, listed.missing)
        job.result.values += listed.numbers + listed.non_finite.count + listed.missing.count
    if mostly_numbers:
        add_problem(NON_FINITE, column.non_finite)
    if numeric:
        add_problem(MISSING, column.missing)
    elif column.missing.count and column.quoted_numbers > texts:
        job.note(f"{title} holds numbers as strings, which may be identifiers, and lacks one {column.missing.place}")
    if texts and numbers >= texts:
        unchecked = ", and its empty cells were not checked" if column.missing.count and not numeric else ""
        job.note(
            f"{title} mixes {counted(numbers, 'number')} with text, first {column.text.text!r} {column.text.place}, "
            f"so it will not load as numbers{unchecked}"
        )
    job.result.values += column.numbers + column.literal.count
    job.result.values += column.non_finite.count + column.missing.count if numeric else 0
    return mostly_numbers or listed is not None


def report_damage(job: Job, damage: Tally) -> None:
    """Report the first damaged row, and how many follow."""
    if damage.count:
        more = f" ({counted(damage.count - 1, 'more damaged row')} after it)" if damage.count > 1 else ""
        job.error(f"line {damage.lines[0]}: {damage.text}{more}")
