"""Takes comments and unneeded strings out of the source that a capsule stores, as they may be passwords.

Each leaves a short checksum, by which a replay finds it again in the user's own copy of the file.
"""

from __future__ import annotations

import ast
import contextlib
import difflib
import io
import itertools
import re
import tokenize
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

LONG_NUMBER = 100_000  # from here on, a whole number may be a PIN or an identifier
MARK = re.compile(r"<withheld ([0-9a-f]{4})>")
STAND_IN = "<withheld 0000>"  # for text that no file has


class _Span(NamedTuple):
    """The position of a literal or a comment in a file."""

    start: int  # in bytes
    end: int
    node: ast.expr | None  # None for a comment


def checksum(text: str) -> str:
    """Return 16 bits, which are enough to notice an edit and too few to recover a password from."""
    return f"{zlib.crc32(text.encode(errors='surrogatepass')) & 0xFFFF:04x}"


def withhold(text: str, tree: ast.AST, is_needed: Callable[[ast.expr], bool]) -> str:
    """Return the source with marks in place of its comments and unneeded literals. Lines keep their numbers."""
    data, changes = text.encode(), []
    for span in _spans(text, tree):
        if span.node is None or not is_needed(span.node):
            piece = data[span.start : span.end].decode()
            mark, breaks = f"<withheld {checksum(piece)}>", "\n" * piece.count("\n")
            is_bytes = isinstance(getattr(span.node, "value", None), bytes)
            changes.append((span, f"# {mark}" if span.node is None else f'{"b" * is_bytes}"""{mark}{breaks}"""'))
    return _replaced(data, changes)


def restore(stored: str, current: str) -> str:
    """Return the stored source with whatever the current file still has of that which was withheld."""
    old, new, changes = stored.encode(), current.encode(), []
    with contextlib.suppress(SyntaxError, ValueError):
        spans = _spans(stored, ast.parse(stored))
        pieces = [new[span.start : span.end].decode() for span in _spans(current, ast.parse(current))]
        written = [old[span.start : span.end].decode() for span in spans]
        marks = [MARK.search(piece) for piece in written]
        wanted = [mark[1] if mark else checksum(piece) for mark, piece in zip(marks, written, strict=True)]
        found = list(map(checksum, pieces))
        # Order tells apart two that have one checksum. One that has moved is found by its checksum alone.
        blocks = difflib.SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
        aligned = {start + offset: pieces[other + offset] for start, other, size in blocks for offset in range(size)}
        moved = dict(zip(found, pieces, strict=True))
        for position, span in enumerate(spans):
            piece = aligned.get(position) or moved.get(wanted[position])
            if marks[position] and piece and _is_alike(piece, written[position]):
                changes.append((span, piece))
    return _replaced(old, changes)


def _is_alike(one: str, other: str) -> bool:
    return (one[0] == "#", one.count("\n")) == (other[0] == "#", other.count("\n"))


def _spans(text: str, tree: ast.AST) -> list[_Span]:
    lines = io.StringIO(text).readlines()
    starts = [0, 0, *itertools.accumulate(len(line.encode()) for line in lines)]
    spans = [
        _Span(starts[node.lineno] + node.col_offset, starts[node.end_lineno or 0] + (node.end_col_offset or 0), node)
        for node in _literals(tree)
    ]
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            start = starts[token.start[0]] + len(lines[token.start[0] - 1][: token.start[1]].encode())
            spans.append(_Span(start, start + len(token.string.encode()), None))
    outermost: list[_Span] = []  # a comment may stand between the parts of one string
    for span in sorted(spans, key=lambda span: span.start):
        if not outermost or span.start >= outermost[-1].end:
            outermost.append(span)
    return outermost


def _literals(tree: ast.AST) -> Iterator[ast.expr]:
    waiting = [tree]
    while waiting:
        match node := waiting.pop():
            case ast.JoinedStr() | ast.Constant(value=str() | bytes()):
                yield node
            case ast.Constant(value=int(number)) if number >= LONG_NUMBER:
                yield node
            case ast.MatchValue(value=ast.UnaryOp()):  # a pattern cannot negate a string
                pass
            case _:
                waiting += ast.iter_child_nodes(node)


def _replaced(data: bytes, changes: list[tuple[_Span, str]]) -> str:
    parts, position = [], 0
    for span, text in changes:
        parts += [data[position : span.start].decode(), text]
        position = span.end
    return "".join(parts) + data[position:].decode()
