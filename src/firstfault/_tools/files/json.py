"""Checks JSON and JSON Lines. The values at one place in every record form a column."""

import math
import os
import re
from dataclasses import dataclass, field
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


@dataclass(slots=True)
class _Field(Column):
    """Counts the values at one place of every record, and leads to the places inside it."""

    is_item: bool = False  # of a list, so that a list here is a row of a table, with a column for each position
    children: dict[Any, "_Field"] = field(default_factory=dict)


class _Table:
    """Sorts the values of a stream into fields, and counts them."""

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
        step, value = items[-1] if items else ("", None)
        if not path and type(value) is list:
            self.length = len(value)
        elif path and type(position := (*path, step)[1]) is int:
            self.length = position + 1
        self._count(parent, path, items, 0)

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

    def _count(self, parent: _Field, path: Path, items: Items, scalars: int) -> int:
        """Count these items of the container at `path`. Return `scalars`, raised by the scalars in them."""
        for step, value in items:
            column, kind = parent.children.get(step) or self._child(parent, step), type(value)
            if kind is float and math.isfinite(value):
                column.numbers += 1
            elif kind is list or kind is tuple:
                check_depth(inner := (*path, step))
                scalars = (self._count_list if kind is list else self._count)(column, inner, value, scalars)
                continue
            elif kind is float:
                self._add(column.literal, (*path, step), value, scalars)
            elif column is self._others:
                pass
            elif (found := cells.kind_of(value) if kind is str else "text" if kind is bool else "missing") == "number":
                column.quoted_numbers += 1
            else:
                self._add(column.tally(found), (*path, step), value, scalars)
            scalars += 1
        return scalars

    def _count_list(self, parent: _Field, path: Path, values: list[Any], scalars: int) -> int:
        """Count a list as `_count` does, and all at once where it is finite numbers that share a field."""
        apart = WIDEST_ROW if parent.is_item else 0
        shared = values[apart:]
        if set(map(type, shared)) != {float} or not math.isfinite(sum(shared)):
            return self._count(parent, path, enumerate(values), scalars)
        scalars = self._count(parent, path, enumerate(values[:apart]), scalars)
        self._child(parent, apart).numbers += len(shared)
        return scalars + len(shared)

    def _add(self, tally: Tally, path: Path, value: object, scalar: int) -> None:
        stream = self.stream
        if len(tally.lines) == columns.LISTED_LINES:
            tally.count += 1
        elif tally.count and not stream.spans_lines:
            tally.add(stream.line(), stream.rows, "")
        else:
            line, spelling = stream.locate(scalar)
            if not tally.count:
                tally.path = "".join(map(_spelled, path[1:]))[:LONGEST_NAME].removeprefix(".")
            tally.add(line, stream.rows, value if isinstance(value, str) else spelling)


def _spelled(step: Any) -> str:
    return f".{step[:LONGEST_KEY]}" if isinstance(step, str) else "[]" if step is ... else f"[{step}]"
