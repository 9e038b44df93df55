"""Builds the contents of a sample's file, which are ready to print and of bounded size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from firstfault._base.findings import BadValue, Blamed
from firstfault._base.terminal import printable
from firstfault._diagnosis.samples import excerpts, images, marks, tokens
from firstfault._diagnosis.samples.copying import Field
from firstfault._report.formats._wording import clip
from firstfault._store import samples

if TYPE_CHECKING:
    from firstfault._report.model import Sample, SampleField

_MOST_FIELDS, _MOST_IMAGES, _MOST_DECODED, _MOST_KEYS = 60, 3, 4, 100
_LONGEST_NAME = 300


def describe(blamed: Blamed, bad_values: Sequence[BadValue], data_file: str | None) -> Sample:
    """Return the sample with its bad values marked, and its large fields abridged."""
    fields, left_out = _fields(blamed.content or [], bad_values if blamed.content else (), _MOST_IMAGES)
    # A field's path in the sample says nothing of the row, so there only values can be looked for.
    by_value = [bad for bad in bad_values if bad.field is None and not blamed.content]
    row, row_left_out = _fields(blamed.row, by_value, 0 if blamed.content else _MOST_IMAGES)
    return {
        "format": samples.FORMAT,
        "source": _name(blamed.source),
        "keys": [_name(str(key)) for key in blamed.keys[:_MOST_KEYS]],
        "origin": blamed.origin,
        "worker": blamed.worker,
        "identity": blamed.identity and _name(blamed.identity),
        "is_loaded": blamed.content is not None,
        "fields": fields,
        "row": row,
        "left_out": left_out + row_left_out,
        "file": blamed.file or (excerpts.file_of(data_file, with_start=blamed.content is None) if data_file else None),
    }


def _fields(fields: list[Field], bad_values: Sequence[BadValue], room: int) -> tuple[list[SampleField], int]:
    """Return the entries of the first fields and of the bad ones, and how many are left out. `room` is for images."""
    found, others = marks.mark(fields, bad_values)
    bad_first = sorted(range(len(fields)), key=lambda at: not found[at].problems)[:_MOST_FIELDS]
    entries = {at: _entry(fields[at], found[at]) for at in sorted(bad_first)}
    for at in bad_first:
        if room and isinstance(array := fields[at].value, np.ndarray):
            entries[at]["image"] = images.image_of(array, found[at].mask, fields[at].is_image)
            room -= entries[at]["image"] is not None
    sequences = [at for at in bad_first if tokens.holds_tokens(fields[at])][:_MOST_DECODED]
    texts = tokens.decode_all([(fields[at].value, found[at].mask) for at in sequences])
    for at, decoded in zip(sequences, texts, strict=True):
        entries[at]["decoded"] = decoded
    parts = [_entry(Field(path, ""), marks.Marks(None, [problem])) for path, problem in others[:_MOST_FIELDS]]
    return [*entries.values(), *parts], len(fields) - len(entries)


def _entry(field: Field, found: marks.Marks) -> SampleField:
    value, is_array = field.value, isinstance(field.value, np.ndarray)
    text: list[str] = []
    if field.is_repr:
        text = [printable(value)]
    elif isinstance(value, str | bytes):
        text = excerpts.text_of(value, field.shape[0] if field.shape else len(value))
    elif value is None and field.type:
        text = ["(too large to copy, or not readable)"]
    return {
        "path": _name(field.path),
        "type": _name(field.type),
        "dtype": field.dtype and _name(field.dtype),
        "shape": field.shape,
        "summary": excerpts.summary_of(value) if is_array else None,
        "lines": excerpts.lines_of(value, found.mask) if is_array else [],
        "text": text,
        "decoded": [],
        "image": None,
        "problems": list(map(_name, found.problems)),
    }


def _name(text: str) -> str:
    return clip(printable(text), _LONGEST_NAME)
