"""Words a stored sample, and renders it for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._base.terminal import counted, printable
from firstfault._report.formats import _wording as wording
from firstfault._report.formats.text import BLUE, BOLD, RED, paint

if TYPE_CHECKING:
    from collections.abc import Iterator

    from firstfault._report.model import Decoded, FaultEntry, Sample, SampleField, SampleFile

NOT_LOADED = "The sample cannot be loaded, so it has no fields."
ROW = "What the dataset reads for it:"
_INDENT = "    "


def title(sample: Sample) -> str:
    """Name the sample and its source."""
    if not sample["keys"]:  # a crash in a stream blames a whole file
        return f"sample of {sample['source']}"
    noun = "row" if sample["origin"] == "rows" else "sample"
    where = ", counting from 0 in this pass of the stream" if sample["origin"] == "stream" else ""
    where += "" if sample["worker"] is None or sample["origin"] != "stream" else f" in worker {sample['worker']}"
    return f"{noun} {sample['keys'][0]} of {sample['source']}{where}"


def facts(sample: Sample, fault: FaultEntry) -> list[tuple[str, str]]:
    """Return the labelled lines that tell the user where to find the sample."""
    file = sample["file"]
    lines = [
        ("id", sample["identity"] or ""),
        ("file", f"{fault['data_file'] or file['path']} ({_state_of(file)})" if file else ""),
        ("also blamed", wording.first_few(sample["keys"][1:], 20)),
    ]
    return [(label, text) for label, text in lines if text]


def _state_of(file: SampleFile) -> str:
    return file["error"] or counted(file["size"] or 0, "byte")


def file_heading(file: SampleFile) -> str:
    """Introduce the quoted part of a file."""
    if file["line"]:
        return f"Line {file['line']:,} of the file:"
    return f"The file's first {'lines' if file['is_text'] else 'bytes'}:"


def name_of(field: SampleField) -> str:
    """Return the expression that reaches a field. One of a row begins with its table's name."""
    return f"sample{field['path']}" if field["path"][:1] in ("", "[", ".") else field["path"]


def form_of(field: SampleField) -> str:
    """Give a field's type and shape, and the range of its values."""
    dtype = "" if field["dtype"] == field["type"] else field["dtype"]
    form = " ".join(filter(None, (field["type"], dtype, str(field["shape"] or ""))))
    return ", ".join(filter(None, (form, field["summary"])))


def grid_of(field: SampleField) -> list[tuple[str, list[tuple[str, bool]]]]:
    """Return an array's lines in columns: the index of its first value, and each value with whether it is bad.

    Where lines are left out there is one with no values.
    """
    lines = field["lines"]
    indices = [f"{line['at']}  " if len(lines) > 1 else "" for line in lines]
    margin = max(map(len, indices), default=0)
    width = max((len(value) for line in lines for value in line["values"]), default=0) if len(lines) > 1 else 0
    grid: list[tuple[str, list[tuple[str, bool]]]] = []
    for index, line in zip(indices, lines, strict=True):
        cells = [(printable(value).rjust(width), at in line["bad"]) for at, value in enumerate(line["values"])]
        grid += [("...", [])] * line["after_gap"] + [(index.ljust(margin), cells)]
    return grid


def render(sample: Sample, fault: FaultEntry, sort: str, colour: bool = False) -> str:
    """Return the sample as `firstfault show` prints it. `sort` is "fault", "skip" or "finding"."""
    where = [wording.place(fault["location"]) if fault["location"] else "", wording.context(fault)]
    labelled = [
        (sort, f"{fault['code']}: {wording.headline(fault)}"),
        ("cause", fault["cause"]),
        ("at", "  ".join(filter(None, where))),
        *facts(sample, fault),
    ]
    lines = [paint(printable(title(sample)), BOLD, colour)]
    lines += [f"  {label + ':':8} {printable(text)}" for label, text in labelled if text]
    lines += [] if sample["is_loaded"] else ["", NOT_LOADED]
    lines += [line for field in sample["fields"] for line in _field(field, colour)]
    if sample["row"]:
        lines += ["", ROW, *(line for field in sample["row"] for line in _field(field, colour))]
    if sample["left_out"]:
        lines += ["", f"... and {counted(sample['left_out'], 'more field')}"]
    if (file := sample["file"]) and file["start"]:
        lines += ["", file_heading(file), *(_INDENT + printable(line) for line in file["start"])]
    return "".join(f"{line}\n" for line in lines)


def _field(field: SampleField, colour: bool) -> Iterator[str]:
    yield ""
    yield f"{paint(printable(name_of(field)), BLUE, colour)}  {printable(form_of(field))}".rstrip()
    for index, cells in grid_of(field):
        yield _INDENT + index + " ".join(paint(text, RED, colour and is_bad) for text, is_bad in cells)
        carets = [("^" * len(text.strip()) * is_bad).rjust(len(text)) for text, is_bad in cells]
        if marks := " ".join(carets).rstrip():
            yield _INDENT + " " * len(index) + paint(marks, RED, colour)
    yield from (_INDENT + printable(line) for line in field["text"])
    yield from (_INDENT + _decoded(decoded, colour) for decoded in field["decoded"])
    yield from (_INDENT + paint(f"bad: {printable(problem)}", RED, colour) for problem in field["problems"])


def _decoded(decoded: Decoded, colour: bool) -> str:
    parts = (paint(printable(part["text"]), RED, colour and part["sort"] == "bad") for part in decoded["parts"])
    return f"decoded by {printable(decoded['tokenizer'])}: {' '.join(parts)}"
