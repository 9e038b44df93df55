"""Abridges a field for reading: an array around its bad values, text at both ends, and a file at its start."""

from __future__ import annotations

import codecs
import itertools
import os
import stat
from typing import TYPE_CHECKING, Any

import numpy as np

from firstfault._base.terminal import printable

if TYPE_CHECKING:
    from firstfault._report.model import SampleFile, SampleLine

_WHOLE_LINES, _BAD_LINES = 12, 6
_HEAD, _TAIL = 1500, 500  # characters of a long text
_BYTES = 128
_FILE_LINES, _FILE_BYTES, _LONGEST_LINE = 10, 16384, 200


def lines_of(array: Any, mask: Any) -> list[SampleLine]:
    """Cut an array into lines along its last axis. Of a large one, keep those at its ends and those with bad values."""
    if not array.size:
        return []
    length = array.shape[-1] if array.ndim else 1
    width = 8 if array.dtype.kind in "fc" else 16
    in_row = -(-length // width)
    total = array.size // length * in_row
    flat, bad = array.reshape(-1), np.zeros(array.size, bool) if mask is None else np.reshape(mask, -1)
    wanted = set(range(total)) if total <= _WHOLE_LINES else {0, 1, 2, total - 1}
    positions = np.flatnonzero(bad)[: _BAD_LINES * width]
    wanted.update(np.unique(positions // length * in_row + positions % length // width)[:_BAD_LINES].tolist())
    lines: list[SampleLine] = []
    for number in sorted(wanted):
        row, part = divmod(number, in_row)
        span = range(row * length + part * width, row * length + min((part + 1) * width, length))
        lines.append(
            {
                "at": [int(index) for index in np.unravel_index(span[0], array.shape)],
                "values": [_formatted(flat[at], is_exact=bad[at] or array.size == 1) for at in span],
                "bad": [at - span[0] for at in span if bad[at]],
                "after_gap": number > 0 and number - 1 not in wanted,
            }
        )
    return lines


def summary_of(array: Any) -> str | None:
    """Give the range of an array's finite values, unless it is too small to need that."""
    if array.size < 8 or array.dtype.kind == "c" or not (finite := array[np.isfinite(array)]).size:
        return None
    least, greatest = finite.min(), finite.max()
    which = "values" if finite.size == array.size else "finite values"
    if least == greatest:
        return f"all {which} are {_formatted(least)}"
    return f"{which} from {_formatted(least)} to {_formatted(greatest)}"


def _formatted(value: Any, is_exact: bool = False) -> str:
    return str(value) if is_exact or value.dtype.kind not in "fc" else f"{value.item():.5g}"


def text_of(value: str | bytes, length: int) -> list[str]:
    """Quote text or bytes as Python does, without the middle of a long one. `length` is that of the original."""
    head, tail = (_HEAD, _TAIL if len(value) == length else 0) if isinstance(value, str) else (_BYTES, 0)
    if length <= head + tail:
        return [repr(value)]
    left_out = f"... {length - head - tail:,} more {'characters' if isinstance(value, str) else 'bytes'}"
    return [repr(value[:head]), left_out, *([repr(value[-tail:])] if tail else [])]


def file_of(path: str, with_start: bool, line: int | None = None) -> SampleFile:
    """Describe a file. Quote this `line` of it if it is text, or else its first lines or bytes if `with_start`."""
    described: SampleFile = {
        "path": printable(path),
        "size": None,
        "error": None,
        "is_text": False,
        "start": [],
        "line": None,
    }
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):  # opening a pipe would disturb its writer
            return {**described, "error": "it is not a regular file"}
        described["size"] = status.st_size
        if with_start or line:
            with open(path, "rb") as file:
                is_text, start = _start_of(file.read(_FILE_BYTES), _LONGEST_LINE)
                file.seek(0)
                if line and is_text and (own := next(itertools.islice(file, line - 1, None), None)):
                    described["line"], (is_text, start) = line, _start_of(own[:_FILE_BYTES], _HEAD)
            if with_start or described["line"]:
                described["is_text"], described["start"] = is_text, start
    except OSError as error:
        described["error"] = error.strerror
    return described


def _start_of(data: bytes, longest: int) -> tuple[bool, list[str]]:
    text = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(data)
    if b"\0" not in data and len(text) <= 1.05 * len(data):  # a byte that is not UTF-8 becomes four characters
        lines = [printable(line.removesuffix("\r")) for line in text.removesuffix("\n").split("\n")[:_FILE_LINES]]
        return True, [line[:longest] + "..." * (len(line) > longest) for line in lines if data]
    rows = ((at, data[at : at + 16]) for at in range(0, min(len(data), _BYTES), 16))
    return False, [f"{at:04x}  {row.hex(' '):47}  {_as_ascii(row)}" for at, row in rows]


def _as_ascii(row: bytes) -> str:
    return "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
