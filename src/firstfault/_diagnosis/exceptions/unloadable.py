"""Says from the exception, the file and the stored records why a sample could not be loaded."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from firstfault._base import source
from firstfault._base.catalogue import Message
from firstfault._diagnosis.exceptions.sample_files import SampleFile, causes_of, unopened_file

_NOT_A_NUMBER = re.compile(
    r"(?:could not convert string(?: to float:)?|invalid literal for int\(\) with base \d+:|Unable to parse string) "
    r"""(?:np\.str_\()?(b?'.*?'|b?".*?")"""
)
_CUT_SHORT = re.compile(
    r"truncated|unexpected end|end of (file|data|stream)|ran out of input|failed to read all data|\bEOF\b|"
    r"mmap length is greater|failed finding central directory|Unterminated string",
    re.IGNORECASE,
)
_WRONG_FORMAT = re.compile(
    r"cannot identify image|not a \w+ file|signature not found|invalid load key|pickled \(object\) data|"
    r"broken data stream|broken PNG|Format not recognised|does not start with RIFF|magic (string|number|bytes)|CRC",
    re.IGNORECASE,
)
_LONGEST_VALUE, _FIRST_BYTES = 60, 16


def reason_for(error: Exception, file: SampleFile | None, records: Iterable[object]) -> Message | None:
    """Return the cause and the fix, if the exception or one that it was raised from is of a usual sort."""
    for raised in causes_of(error):
        if found := _of_text(raised) or _of_file(raised, file) or _of_field(raised, records):
            return found
        if raised.__cause__ is None and not _is_raise_statement(raised):
            break  # a fallback has failed, and not what it stood in for
    return None


def same_place(one: BaseException, other: BaseException | None) -> bool:
    """Return whether two exceptions have one type, and were raised by the same instructions."""

    def path(error: BaseException) -> Iterator[tuple[CodeType, int]]:
        entry = error.__traceback__
        while entry is not None:
            if source.is_users(entry.tb_frame.f_code.co_filename):
                yield entry.tb_frame.f_code, entry.tb_lasti
            entry = entry.tb_next

    return other is not None and type(one) is type(other) and list(path(one)) == list(path(other))


def _of_text(error: BaseException) -> Message | None:
    if isinstance(error, UnicodeDecodeError):
        byte = f"0x{error.object[error.start]:02x}" if error.start < len(error.object) else ""
        return Message("loading.undecodable", encoding=error.encoding, byte=byte)
    if isinstance(error, ValueError) and (found := _NOT_A_NUMBER.search(str(error))):
        text = re.sub(r"\\[nrt]", "", found[1].removeprefix("b")[1:-1]).strip()
        is_whole = "int()" in found[0]
        facts = {"has_comma": bool(re.fullmatch(r"[-+]?[\d.]+(,[\d.]+)+", text)), "is_blank": not text}
        facts["is_decimal"] = is_whole and bool(re.fullmatch(r"[-+]?\d*\.\d+", text))
        return Message("loading.not_a_number", text=found[1][:_LONGEST_VALUE], is_whole=is_whole, **facts)
    return None


def _of_file(error: BaseException, file: SampleFile | None) -> Message | None:
    if path := unopened_file(error):
        if os.path.exists(path):
            return Message("loading.unopened_file", name=path, why=os.strerror(getattr(error, "errno", 0)).lower())
        return Message("loading.missing_file", name=path, is_link=os.path.islink(path))
    if file is None or not file.is_own or not os.path.isfile(file.path):
        return None
    facts: dict[str, Any] = {"name": os.path.basename(file.path), "size": os.path.getsize(file.path)}
    if not facts["size"]:
        return Message("loading.empty_file", name=facts["name"])
    text, is_json = str(error), type(error).__name__ == "JSONDecodeError"
    ends_early = is_json and 0 < len(getattr(error, "doc", "").rstrip()) <= getattr(error, "pos", -1)
    if isinstance(error, EOFError) or ends_early or _CUT_SHORT.search(text):
        return Message("loading.truncated_file", usual=file.usual_size, **facts)
    if _WRONG_FORMAT.search(text) or (is_json and getattr(error, "pos", -1) == 0):
        with open(file.path, "rb") as opened:
            return Message("loading.damaged_file", start=repr(opened.read(_FIRST_BYTES)), **facts)
    return None


def _of_field(error: BaseException, records: Iterable[object]) -> Message | None:
    frames = _users_frames(error)
    if not frames:
        return None
    named = _constants(frames[-1].f_code)
    if isinstance(error, KeyError) and len(error.args) == 1:
        key = error.args[0]
        is_field = isinstance(key, str) and key in named
        return Message("loading.missing_field" if is_field else "loading.unknown_key", key=repr(key)[:_LONGEST_VALUE])
    if isinstance(error, TypeError | AttributeError) and "NoneType" in str(error):
        line = linecache.getline(frames[-1].f_code.co_filename, frames[-1].f_lineno)
        holders = [value for value in (*records, *frames[-1].f_locals.values()) if isinstance(value, Mapping)]
        empty = {key for holder in holders for key in named if key in holder and holder[key] is None}
        empty = {key for key in empty if key in line} or empty
        return Message("loading.none_value", key=repr(empty.pop()) if len(empty) == 1 else None)
    return None


def _users_frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__) if source.is_users(frame.f_code.co_filename)]


def _is_raise_statement(error: BaseException) -> bool:
    entries = traceback.extract_tb(error.__traceback__)
    return bool(entries) and (entries[-1].line or "").startswith("raise ")


def _constants(code: CodeType) -> set[str]:
    flat = [item for constant in code.co_consts for item in (constant if type(constant) is tuple else [constant])]
    return {constant for constant in flat if isinstance(constant, str)}
