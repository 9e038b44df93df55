"""Works out, from the start of a CSV file, its delimiter, its header and the line on which its data begins."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass

from firstfault._tools.files.cells import kinds_of
from firstfault._tools.files.results import Unreadable

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
SAMPLE_ROWS = 200
SAMPLE_CELLS = 20_000
FEWEST_ROWS = 8
MAX_COLUMNS = 200_000
MAX_HEADING_ROWS = 50
VALUES = ("number", "non_finite")


@dataclass
class Row:
    """Holds one row of the sample, with the kind of each cell."""

    cells: list[str]
    kinds: list[str]
    last_line: int
    after_gap: bool

    @property
    def filled(self) -> int:
        """Return how many cells are not empty."""
        return len(self.kinds) - self.kinds.count("empty")


@dataclass
class Layout:
    """Says how to read a CSV file's data."""

    delimiter: str
    names: list[str]  # one for each column; empty where it has none
    skipped_lines: int
    skipped_values: int | None  # the first of those lines that could have been data


def detect(sample: str, delimiter: str | None, usual: str) -> Layout:
    """Find the layout from a file's first lines. `usual` is the delimiter that its name suggests."""
    declared = re.match(r'"?sep=([ -~\t])"?[,;]*\n', sample, re.IGNORECASE)
    if declared:
        sample, delimiter = "\n" + sample[declared.end() :], delimiter or declared[1]
    delimiter = delimiter or _delimiter(sample, usual)
    rows = _rows(sample, delimiter)
    if not rows:
        raise Unreadable("it holds no rows")
    width = _usual_width(rows)
    heading = rows[: _heading_size(rows, width)]
    names = _names(heading, rows[len(heading) :], width)
    if len(names) > MAX_COLUMNS:
        raise Unreadable(f"it has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    doubtful = [row for row in heading[1:] if len(row.cells) >= width and {"number", "missing"} & set(row.kinds)]
    skipped = heading[-1].last_line if heading else int(bool(declared))
    return Layout(delimiter, names, skipped, doubtful[0].last_line if doubtful else None)


def _rows(sample: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    cells_seen, after_gap = 0, False
    for cells in reader:
        row = Row(cells, kinds_of(cells), reader.line_num, after_gap)
        after_gap = not row.filled
        if row.filled:
            rows.append(row)
            cells_seen += len(cells)
        if len(rows) >= SAMPLE_ROWS or (cells_seen > SAMPLE_CELLS and len(rows) >= FEWEST_ROWS):
            break
    return rows


def _usual_width(rows: list[Row]) -> int:
    """Return the commonest width among rows with numbers. Titles and comments may outnumber those in a short table."""
    widths = Counter(len(row.cells) for row in [row for row in rows if any(k in VALUES for k in row.kinds)] or rows)
    return max(widths, key=lambda width: (widths[width], width))


def _fit(rows: list[Row]) -> tuple[int, int]:
    """Return the percentage of rows that have the usual width, and of their cells that are numbers."""
    width = _usual_width(rows) if rows else 1
    regular = [row for row in rows if len(row.cells) == width]
    if width == 1:
        return 0, 0
    numbers = sum(kind in VALUES for row in regular for kind in row.kinds)
    return 100 * len(regular) // len(rows), 100 * numbers // (width * len(regular))


def _delimiter(sample: str, usual: str) -> str:
    present = [mark for mark in DELIMITERS if mark in sample]
    whole_lines = _rows(sample, NO_DELIMITER)
    # One column of numbers such as 1,5 under a name, or of text with the odd mark in it.
    one_name = whole_lines and not any(mark in whole_lines[0].cells[0] for mark in present)
    if one_name and all(row.kinds[0] != "text" for row in whole_lines[1:]):
        return NO_DELIMITER
    fits = {mark: _fit(_rows(sample, mark)) for mark in present}
    best = [mark for mark in present if fits[mark] == max(fits.values()) and fits[mark][0]]
    if not best:
        return " " if _fit(_rows(sample, " "))[1] > 50 else usual  # numpy.savetxt's own choice
    if len(best) > 1 and fits[best[0]][1] > 0:
        raise Unreadable(f"ambiguous: {best[0]!r} and {best[1]!r} both split it into columns; choose with --delimiter")
    return usual if usual in best else best[0]


def _heading_size(rows: list[Row], width: int) -> int:
    """Return how many rows come before the data: titles, notes, the header, units."""
    body = [row for row in rows if len(row.cells) == width][-SAMPLE_ROWS + MAX_HEADING_ROWS :]
    valued = [row for row in body if any(kind in VALUES for kind in row.kinds)]
    numeric = [column for column in range(width) if _is_numeric([row.kinds[column] for row in valued])]
    first_full = next(number for number, row in enumerate(rows) if len(row.cells) == width)
    if not numeric:
        return first_full + 1

    size = run = 0
    for number, row in enumerate(rows[:MAX_HEADING_ROWS]):
        kinds = [row.kinds[column] for column in numeric if column < len(row.kinds)]
        has_values = any(kind in VALUES for kind in kinds)
        names_by_number = run == 0 and not _has_header(rows[:size], width) and _counts_up(row, numeric)
        mixed_names = (
            number == first_full and size == number and "text" in kinds and not _has_header(rows[:size], width)
        )
        words_only = not has_values and (
            "text" in kinds or (len(row.cells) < width and not _has_header(rows[:size], width))
        )
        no_units = run == 0 and _has_header(rows[:size], width) and set(row.cells) == {"", "-"}
        if names_by_number or mixed_names or no_units or (words_only and (run == 0 or row.after_gap)):
            size, run = number + 1, 0
            continue
        # A row such as "Count,12" may still be a note above the table.
        run += 1
        labelled = row.kinds[0] == "text" and "non_finite" not in kinds
        if (len(row.cells) >= width and (row.filled > 2 or not labelled)) or run > 5:
            break
    return size


def _is_numeric(kinds: list[str]) -> bool:
    values = sum(kind in VALUES for kind in kinds)
    return values > 0 and values >= kinds.count("text")


def _has_header(rows: list[Row], width: int) -> bool:
    return any(len(row.cells) >= width - 1 and 2 * row.filled > width for row in rows)


def _counts_up(row: Row, numeric: list[int]) -> bool:
    """Return whether a row's numbers are names of columns: 0, 1, 2 as pandas writes them, or years."""
    cells = [row.cells[column] for column in numeric if column < len(row.cells) and (column or row.cells[0].isdigit())]
    if not cells or not re.fullmatch(r"0|(19|20)\d\d", cells[0]):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))] and (len(cells) > 1 or not row.cells[0])


def _names(heading: list[Row], data: list[Row], width: int) -> list[str]:
    candidates = [row for row in heading if len(row.cells) > 1 or width == 1]
    if not candidates:
        return [""] * width
    most = max(row.filled for row in candidates)
    fullest = [row for row in candidates if row.filled == most]
    header = next((row for row in reversed(fullest) if row.after_gap), fullest[0])
    names = [" ".join(cell.split()) for cell in header.cells]
    if names[0] == "#" and len(names) > width:  # numpy.savetxt writes its header as a comment
        del names[0]
    names[0] = names[0].removeprefix("# ")
    used = max(
        (column + 1 for row in data for column in range(len(row.cells)) if row.kinds[column] != "empty"), default=0
    )
    if min(used, width) <= len(names):
        return names + [""] * (width - len(names))
    labels = [row.cells[0] for row in data]
    if width == len(names) + 1 and len(set(labels)) == len(labels):
        return ["", *names]  # R gives its column of row names no heading
    raise Unreadable(
        f"ambiguous: the header on line {header.last_line} has {len(names)} cells and most rows have {width}; "
        "quote the cells that hold the delimiter, or choose another with --delimiter"
    )
