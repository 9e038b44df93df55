"""Checks CSV and TSV files, which the `csv` module splits into cells."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from firstfault._base.terminal import counted
from firstfault._tools.files import cells, columns, layout, text
from firstfault._tools.files.columns import Column, Tally
from firstfault._tools.files.job import Job
from firstfault._tools.files.results import Unreadable

MAX_CHARACTERS = 1 << 23  # of a line, and of a cell
BATCH_CELLS = 1 << 14
TOTALS = {"Total", "TOTAL", "Grand Total"}
OPEN_QUOTE = "a quote opens in this row and never closes, so the file is cut short or the quote is stray"


def check(job: Job) -> None:
    """Find the file's layout from its start, then count and report the cells of each column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = _lines(text.pieces(job))
    start, size = [], 0
    for line in lines:
        start.append(line)
        if (size := size + len(line)) > MAX_CHARACTERS or (size > 1 << 16 and len(start) > layout.SAMPLE_ROWS):
            break
    if job.result.errors and not "".join(start).strip():
        return
    found = layout.detect("".join(start), job.delimiter, "\t" if job.result.format == "tsv" else ",")
    if found.skipped_values:
        job.note(f"took line {found.skipped_values} for a part of the heading, and did not check it")
    table = _Table(found)
    table.read(itertools.chain(start[found.skipped_lines :], lines))
    _report(job, table, found.names)


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        whole, ending, rest = (rest + piece).rpartition("\n")
        yield from io.StringIO(whole + ending)
        if len(rest) > MAX_CHARACTERS:
            raise Unreadable(f"a row is longer than the limit of {MAX_CHARACTERS:,} characters")
    if rest:
        yield rest


class _Table:
    """Counts the kinds of cell in each column, a batch of rows at a time."""

    def __init__(self, found: layout.Layout) -> None:
        self.columns = [Column(name) for name in found.names]
        self.rows = 0
        self.damage, self.empty_rows, self.remarks = Tally(), Tally(), Tally()
        self._layout = found
        self._last_line = ""  # the latest that the parser took, or "" once it has asked for one past the end
        self._batch: list[str] = []
        self._places: list[tuple[int, int]] = []  # the line and row of each row in the batch
        self._characters = 0  # of the batch

    def read(self, lines: Iterable[str]) -> None:
        """Count the rows in these lines, which follow the heading."""
        width, first_line = len(self.columns), self._layout.skipped_lines + 1
        reader = csv.reader(self._followed(lines), delimiter=self._layout.delimiter, skipinitialspace=True)
        line = first_line
        try:
            for row in reader:
                is_regular = len(row) == width and self._last_line and row[0].strip()
                if is_regular or self._fit(row, line):
                    if len(self._batch) > BATCH_CELLS or self._characters > MAX_CHARACTERS:
                        self._count_batch()
                    self._batch += row
                    self._places.append((line, self.rows))
                    self.rows += 1
                line = first_line + reader.line_num
        except csv.Error:
            self.damage.add(line, self.rows, f"{OPEN_QUOTE}, or its cell is over {MAX_CHARACTERS:,} characters long")
        except Unreadable as error:
            self.damage.add(line, self.rows, str(error))
        # A last row of totals may have gaps. Anywhere else, its gaps count.
        totals = self._batch[-width:] if self._batch and self._batch[-width] in TOTALS else []
        if totals:
            del self._batch[-width:]
            self.rows -= 1
        place = self._places.pop() if totals else (0, 0)
        self._count_batch()
        for column, cell in zip(self.columns[1:], totals[1:], strict=False):
            if (kind := cells.kind_of(cell)) != "empty":
                column.add(kind, cell, *place)

    def _followed(self, lines: Iterable[str]) -> Iterator[str]:
        for self._last_line in lines:
            self._characters += len(self._last_line)
            yield self._last_line
        self._last_line = ""

    def _fit(self, row: list[str], line: int) -> bool:
        """Pad or trim a row to the table's width. Return False if it is no row of data."""
        width = len(self.columns)
        used = max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)
        starts_with_text = bool(row) and cells.kind_of(row[0]) == "text"
        if not self._last_line:
            self.damage.add(line, self.rows, OPEN_QUOTE)
        elif 1 < len(row) < width and not self._last_line.endswith("\n"):
            cut = f"the file ends in the middle of this row, after {len(row)} of {width} cells"
            self.damage.add(line, self.rows, cut)
        elif starts_with_text and row[0].startswith("#"):
            pass
        elif not used and not (width == 1 and '"' in self._last_line):  # "" is how one column spells a missing value
            if len(row) > 1:
                self.empty_rows.add(line, self.rows, "")
        elif used > width:
            self.damage.add(line, self.rows, f"this row has {used} cells, and the table has {width}")
            self.rows += 1
        elif starts_with_text and len(row) == 1:
            self.remarks.add(line, self.rows, row[0])
        else:
            row[:] = row[:width] + [""] * (width - len(row))
            return True
        return False

    def _count_batch(self) -> None:
        batch_kinds, width = cells.kinds_of(self._batch), len(self.columns)
        for number, column in enumerate(self.columns):
            kinds = batch_kinds[number::width]
            column.numbers += (numbers := kinds.count("number"))
            if numbers == len(kinds):
                continue
            own, others = self._batch[number::width], set(kinds) - {"number"}
            is_plain = "text" not in others or (TOTALS.isdisjoint(own) and not any(map(cells.LIST.match, own)))
            if is_plain and all(column.tally(kind).is_full for kind in others):
                for kind in others:
                    column.tally(kind).count += kinds.count(kind)
                continue
            for kind, cell, (line, row) in zip(kinds, own, self._places, strict=True):
                if kind != "number" and (number or cell not in TOTALS):
                    column.add(kind, cell, line, row)
        self._batch, self._places, self._characters = [], [], 0


def _report(job: Job, table: _Table, names: list[str]) -> None:
    job.result.rows = table.rows
    columns.report_damage(job, table.damage)
    uses = Counter(names)
    any_numeric = False
    for number, (name, column) in enumerate(zip(names, table.columns, strict=True), 1):
        title = f"column {name!r}" if name else f"column {number}"
        if name and uses[name] > 1:
            title += f" (number {number})"
        any_numeric |= columns.report(job, name or str(number), title, column, typed=False)
        if name and table.rows and column.missing.count == table.rows:
            job.note(f"{title} has no values at all, and may load as NaN")
    if not any_numeric and not job.result.errors:
        job.note("no column is numeric" if table.rows else "it has a header and no rows")
    if empty := table.empty_rows.count:
        job.note(
            f"skipped {counted(empty, 'row')} of empty cells, first {table.empty_rows.place}; pandas reads NaN there"
        )
    if remarks := table.remarks.count:
        job.note(f"skipped {counted(remarks, 'line')} of text among the rows, first {table.remarks.place}")
