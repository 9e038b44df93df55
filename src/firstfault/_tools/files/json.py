"""JSON and JSON Lines. The values at one place in every record form a column."""

import json
import os
import re

from firstfault import _native
from firstfault._tools.files import columns, text
from firstfault._tools.files.job import Job

# Settings and logs that sit beside weights. Infinity is a common limit there, null a common default, and a healthy
# float16 run logs NaN for each step that its scaler skips.
SETTINGS = re.compile(r"(.*[_.-])?(config|args|hparams|params)\.json|trainer_state\.json|tokenizer\.json")


def check(job: Job) -> None:
    reader = _native.json_reader(job.result.format == "jsonl")
    for piece in text.pieces(job):
        reader.feed(piece)
    table = reader.finish()
    columns.report_damage(job, table.damage)
    if table.rows == 0 and not job.result.errors:
        job.error("it holds no JSON value")
    one_document = table.rows == 1 and (job.result.format == "json" or _is_list_of_records(table))
    job.result.rows = table.rows if not one_document else table.items if table.items >= 0 else None

    def row(tally: _native.Tally) -> int | None:
        if not one_document:
            return tally.row
        item = re.match(r"\[(\d+)\]", tally.path)
        return int(item[1]) if item else None

    settings = SETTINGS.fullmatch(os.path.basename(job.result.path).lower())
    for column in table.columns:
        name = _readable(column.name.removeprefix("[]") if one_document else column.name)
        if not settings and not name.endswith("shape[]"):  # where null is an axis of any size
            columns.judge(job, name, f"field {name!r}", column, _place, row, typed=True)
        elif column.literal.count:
            job.note(f"{name} is {column.literal.text} {_place(column.literal)}, which a setting or a log may be")


def _is_list_of_records(table: _native.Table) -> bool:
    return any(column.name.startswith("[].") for column in table.columns)


def _place(tally: _native.Tally) -> str:
    path = _readable(tally.path)
    return f"on line {tally.lines[0]}" + (f", at {path}" if re.search(r"\[\d|\.\d", path) else "")


def _readable(path: str) -> str:
    path = path.removeprefix(".")
    try:
        return str(json.loads(f'"{path}"')) or "(top level)"
    except ValueError:
        return path
