"""Checks JSON and JSON Lines. The values at one place in every record form a column."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from firstfault._tools.files import cells, columns, text
from firstfault._tools.files.columns import Column, Tally
from firstfault._tools.files.job import Job
from firstfault._tools.files.json_stream import Items, JsonStream, Path, check_depth

# Settings and logs that sit beside weights. Infinity is a common limit there, null a common default, and a healthy
# float16 run logs NaN for each step that its scaler skips.
SETTINGS = re.compile(r"(.*[_.-])?(config|args|hparams|params)\.json|trainer_state\.json|tokenizer\.json")
MAX_FIELDS = 50_000  # further fields share one column, in which only NaN and Infinity are reported
WIDEST_ROW = 64
SHORT_STRING = 40  # longer ones seldom share a shape
LONGEST_KEY, LONGEST_NAME = 100, 400


def check(job: Job) -> None:
    """Count and report the values of each field."""
    table = _Table(job)
    stream = table.stream
    stream.read(resume=job.result.format == "jsonl")
    columns.report_damage(job, stream.damage)
    if stream.rows == 0 and not job.result.errors:
        job.error("it holds no JSON value")
    has_records = any(column.name.startswith("[].") for column in table.fields)
    one_document = stream.rows == 1 and (job.result.format == "json" or has_records)
    job.result.rows = stream.rows if not one_document else None if stream.damage.count else table.length

    def row(tally: Tally) -> int | None:
        item = re.match(r"\[(\d+)\]", tally.path)
        return tally.row if not one_document else int(item[1]) if item else None

    settings = SETTINGS.fullmatch(os.path.basename(job.result.path).lower())
    for column in table.fields:
        name = (column.name.removeprefix("[]") if one_document else column.name).removeprefix(".") or "(top level)"
        if not settings and not name.endswith("shape[]"):  # where null is an axis of any size
            columns.report(job, name, f"field {name!r}", column, row, typed=True)
        elif column.literal.count:
            job.note(f"{name} is {column.literal.text} {column.literal.place}, which a setting or a log may be")


@dataclass(slots=True, eq=False)
class _Field(Column):
    """Counts the values at one place of every record, and leads to the places inside it."""

    is_item: bool = False  # of a list, so that a list here is a row of a table, with a column for each position
    children: dict[Any, "_Field"] = field(default_factory=dict)


Counts = Iterator[tuple[_Field, str, int]]  # a field, a kind of value, and how many of those it has


class _Table:
    """Sorts the values of a stream into fields and counts them, a field at a time, which is quick.

    Only where a tally still lacks places does it go through the same values again, in the order of the file.
    """

    def __init__(self, job: Job) -> None:
        self.stream = JsonStream(text.pieces(job), self._visit)
        self._others = _Field("(further fields)")
        self.fields = [_Field(""), self._others]
        self._top = _Field("", children={None: self.fields[0]})
        self.length: int | None = None  # of the top-level list

    def _visit(self, path: Path, items: list[tuple[Any, Any]]) -> None:
        parent = self._top
        for step in path:
            parent = self._child(parent, step)
        stream, lacks_places = self.stream, False
        for column, kind, count in list(self._count_items(parent, items, path)):  # all or, if too deep, nothing
            if kind == "finite":
                column.numbers += count
            elif column is self._others and kind != "literal":
                pass
            elif kind == "number":
                column.quoted_numbers += count
            else:
                (tally := column.tally(kind)).count += count
                lacks_places |= not tally.is_full and (stream.spans_lines or stream.line() not in tally.lines)
        scalars = 0
        for number, item in enumerate(items if lacks_places else ()):
            scalars = self._locate(parent, path, [item], stream.rows + (0 if path else number), scalars)
        step, value = items[-1] if items else ("", None)
        if not path and type(value) is list:
            self.length = len(value)
        elif path and type(position := (*path, step)[1]) is int:
            self.length = position + 1

    def _child(self, parent: _Field, step: Any) -> _Field:
        if type(step) is str:
            step = "*" if step.isdigit() else step[:LONGEST_KEY]
        elif step is not None and not (parent.is_item and step < WIDEST_ROW):
            step = ...
        if step not in parent.children:
            if parent is self._others or len(self.fields) >= MAX_FIELDS:
                return self._others
            child = _Field((parent.name + _spelled(step))[:LONGEST_NAME], is_item=type(step) is not str)
            self.fields.append(parent.children.setdefault(step, child))
        return parent.children[step]

    def _count_items(self, parent: _Field, items: Items, path: Path) -> Counts:
        """Count the items of containers that share a field. Only the length of their `path` matters."""
        check_depth(path)
        groups, children = defaultdict(list), parent.children
        for step, value in items:
            groups[children.get(step) or self._child(parent, step)].append(value)
        for column, values in groups.items():
            yield from self._count(column, values, (*path, ...))

    def _count(self, column: _Field, values: list[Any], path: Path) -> Counts:
        types = dict.fromkeys(map(type, values))
        for kind in types:
            own: list[Any] = values if len(types) == 1 else [value for value in values if type(value) is kind]
            if kind is tuple:
                yield from self._count_items(column, chain.from_iterable(own), path)
            elif kind is list:
                apart = WIDEST_ROW if column.is_item else 0
                yield from self._count_items(column, chain(*(enumerate(row[:apart]) for row in own)), path)
                if shared := list(chain(*(row[apart:] for row in own))):
                    yield from self._count(self._child(column, apart), shared, (*path, ...))
            elif kind is float and math.isfinite(sum(own)):
                yield column, "finite", len(own)
            else:
                are_short = kind is str and len(own[0]) < SHORT_STRING
                kinds = Counter(cells.kinds_of(own) if are_short else map(_kind_of, own))
                yield from ((column, *pair) for pair in kinds.items())

    def _locate(self, parent: _Field, path: Path, items: Items, row: int, scalars: int) -> int:
        """Give the tallies the places of these items. Return `scalars`, raised by the scalars among them."""
        for step, value in items:
            column = self._child(parent, step)
            if type(value) in (list, tuple):
                inner = enumerate(value) if type(value) is list else value
                scalars = self._locate(column, (*path, step), inner, row, scalars)
                continue
            if (kind := _kind_of(value)) not in ("finite", "number") and not (tally := column.tally(kind)).is_full:
                line, spelling = self.stream.locate(scalars)
                spelled = "".join(map(_spelled, (*path, step)[1:]))[:LONGEST_NAME].removeprefix(".")
                tally.remember(line, row, value if type(value) is str else spelling, spelled)
            scalars += 1
        return scalars


def _kind_of(value: object) -> str:
    """Return "finite" or "literal" for a bare number, and else the kind that a cell with this value would have."""
    if type(value) is str:
        return cells.kind_of(value)
    if type(value) is float:
        return "finite" if math.isfinite(value) else "literal"
    return "missing" if value is None else "text"


def _spelled(step: Any) -> str:
    return f".{step[:LONGEST_KEY]}" if isinstance(step, str) else "[]" if step is ... else f"[{step}]"
