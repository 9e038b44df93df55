"""CSV and TSV."""

import io
import itertools
from collections import Counter
from collections.abc import Iterator

from firstfault import _native
from firstfault._base.terminal import counted
from firstfault._tools.files import columns, layout, text
from firstfault._tools.files.job import Job
from firstfault._tools.files.results import Unreadable

MAX_SAMPLE_CHARACTERS = 1 << 23


def check(job: Job) -> None:
    pieces = text.pieces(job)
    start, sample = _start(pieces)
    if job.result.errors and not sample.strip():
        return
    found = layout.detect(sample, job.delimiter, "\t" if job.result.format == "tsv" else ",")
    if found.skipped_values:
        job.note(f"took line {found.skipped_values} for a part of the heading, and did not check it")
    rest = io.StringIO(start, newline="")
    for _ in range(found.skipped_lines):
        rest.readline()
    reader = _native.csv_reader(found.delimiter, len(found.names), found.skipped_lines + 1)
    for piece in itertools.chain([rest.read()], pieces):
        reader.feed(piece)
    _judge(job, reader.finish(), found.names)


def _start(pieces: Iterator[str]) -> tuple[str, str]:
    """The first pieces of the text, and the whole lines among them."""
    start = ""
    for piece in pieces:
        start += piece
        lines = max(start.count("\n"), start.count("\r"))
        if lines > layout.SAMPLE_ROWS or len(start) > MAX_SAMPLE_CHARACTERS:
            if lines < 2:
                raise Unreadable(f"its first rows are longer than the limit of {MAX_SAMPLE_CHARACTERS:,} characters")
            return start, start[: max(start.rfind("\n"), start.rfind("\r")) + 1]
    return start, start


def _place(tally: _native.Tally) -> str:
    return f"on line {tally.lines[0]}"


def _judge(job: Job, table: _native.Table, names: list[str]) -> None:
    job.result.rows = table.rows
    columns.report_damage(job, table.damage)
    uses = Counter(names)
    any_numeric = False
    for number, (name, column) in enumerate(zip(names, table.columns, strict=True), 1):
        title = f"column {name!r}" if name else f"column {number}"
        if name and uses[name] > 1:
            title += f" (number {number})"
        any_numeric |= columns.judge(job, name or str(number), title, column, _place, typed=False)
        if name and table.rows and column.missing.count == table.rows:
            job.note(f"{title} has no values at all, and may load as NaN")
    if not any_numeric and not job.result.errors:
        job.note("no column is numeric" if table.rows else "it has a header and no rows")
    if empty := table.empty_rows.count:
        job.note(
            f"skipped {counted(empty, 'row')} of empty cells, first {_place(table.empty_rows)}; pandas reads NaN there"
        )
    if remarks := table.remarks.count:
        job.note(f"skipped {counted(remarks, 'line')} of text among the rows, first {_place(table.remarks)}")
