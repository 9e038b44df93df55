"""Follows the program's statements, and notes for each bad value of each column which statement made it."""

from __future__ import annotations

import ast
import collections
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.statements import attributes_of
from firstfault._diagnosis.tables import readers

_SECONDS, _MOST_VISITS, _MOST_PARTS, _MOST_COLUMNS, _LARGEST = 60, 64, 32, 1024, 1 << 28
_UNKNOWN = 0  # the number of the origin of a value that was bad before any statement that is followed
# The operations that make a bad value out of good ones, by the entry of messages/tables.toml that explains them.
_MAKERS = {
    "division": "div divide truediv rdiv floordiv mod pct_change",
    "join": "merge join merge_asof",
    "mapping": "map",
    "conversion": "to_numeric to_datetime to_timedelta cut",
    "window": "shift diff rolling expanding",
    "reshaping": "reindex concat pivot pivot_table unstack resample asfreq",
    "spread": "std var sem",
}
_KIND_OF = {name: kind for kind, names in _MAKERS.items() for name in names.split()}
_GIVEN = {"read", "load", "loadtxt", "genfromtxt", "nan", "inf", "na", "frame", "series"}


@dataclass
class ColumnOrigin:
    """Describes the statement that made bad values in a column."""

    stack: list[Frame]
    column: Any  # its name there, if it has one
    op: str | None
    kind: str  # a key of `_MAKERS`, "other", or "given" if the statement only reads or writes such a value
    is_only: bool = True  # no other statement made a bad value in the column


@dataclass
class _Column:
    """Holds the bad rows of one column, with the number of each one's origin."""

    name: Any
    position: int | None  # None in a Series or a number
    width: int
    index: Any  # of its table, if that is pandas's
    is_bad: np.ndarray
    has_inf: bool
    origins: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.origins = np.full(len(self.is_bad), _UNKNOWN, np.int32)

    def aligned_with(self, other: _Column) -> np.ndarray | None:
        """Return for each row its position in the other column, or -1, if what was bad there is still bad here."""
        if self.index is None or other.index is None or self.index.equals(other.index):
            rows = np.arange(len(self.is_bad)) if len(self.is_bad) == len(other.is_bad) else None
        else:
            rows = other.index.get_indexer(self.index) if other.index.is_unique else None
        was_bad = None if rows is None else other.is_bad[rows] & (rows >= 0)
        return rows if was_bad is not None and was_bad.any() and self.is_bad[was_bad].all() else None


@dataclass
class _Running:
    """A statement that a frame is running, with the bad columns and the pandas tables that it has read so far."""

    statement: ast.stmt
    nodes: list[ast.AST]
    read: list[_Column] = field(default_factory=list)
    tables: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attributes = {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}
        self.mentioned = self.attributes | {node.value for node in self.nodes if isinstance(node, ast.Constant)}
        self.makers = [(op, node) for node in self.nodes if (op := _op_of(node)) in _KIND_OF]


class ColumnTracer:
    """Looks at the tables and arrays that each statement of the user's names, before it runs and after."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _SECONDS
        self._known: dict[int, tuple[Any, list[_Column]]] = {}  # each value is kept, so that its id stays its own
        self._running: dict[FrameType, _Running] = {}
        self._visits = collections.Counter[ast.stmt]()
        self._origins: list[ColumnOrigin | None] = [None]

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Serve as the trace function."""
        if time.monotonic() > self._deadline:
            raise TimeoutError("the data takes too long to prepare")
        name = frame.f_code.co_name
        is_followed = source.is_users(frame.f_code.co_filename) and (name == "<module>" or not name.startswith("<"))
        if is_followed and (script := syntax.script_of(frame.f_code.co_filename)) is not None:
            return lambda *event: self._on_event(script, *event)
        return None

    def origin_in(self, value: Any, column: Any, row: int | None) -> ColumnOrigin | None:
        """Return what made a column bad, which is given by its name in a pandas table and else by its position."""
        is_named = readers.is_pandas(value) and value.ndim == 2
        columns = self._read(value)
        found = next((it for it in columns if (it.name if is_named else it.position or 0) == column), None)
        if found is None:
            return None
        is_known = row is not None and row < len(found.is_bad) and found.is_bad[row]
        numbers = np.unique(found.origins[row or 0] if is_known else found.origins[found.is_bad])
        if (origin := self._origins[numbers[0]] if len(numbers) == 1 else None) is not None:
            origin.is_only = len(np.unique(found.origins[found.is_bad])) == 1
        return origin

    def _on_event(self, script: syntax.Script, frame: FrameType, event: str, argument: Any) -> None:
        running, statement = self._running.get(frame), script.statement_at(frame.f_lineno)
        if event == "exception" or (event == "line" and running is not None and running.statement is statement):
            return
        returned = list(_parts_of(argument, ())) if event == "return" else []
        if (running := self._running.pop(frame, None)) is not None:
            for value in (*_values_in(frame, running), *returned):
                self._update(value, running, frame)
        if event == "return":
            callers = (self._running.get(caller) for caller in source.users_frames(frame.f_back))
            if (caller := next(filter(None, callers), None)) is not None:
                self._note_read(caller, returned)
        elif statement is not None and self._visits[statement] < _MOST_VISITS:
            self._visits[statement] += 1
            running = _Running(statement, [node for part in script.parts[statement] for node in ast.walk(part)])
            self._running[frame] = running
            self._note_read(running, _values_in(frame, running, ast.Load))

    def _note_read(self, running: _Running, values: Iterable[Any]) -> None:
        for value in values:
            running.read += self._read(value)
            running.tables += [value] * readers.is_pandas(value)

    def _read(self, value: Any) -> list[_Column]:
        return self._update(value, None, None)

    def _update(self, value: Any, running: _Running | None, frame: FrameType | None) -> list[_Column]:
        """Return a value's bad columns. Those that have changed are put down to the statement, if one is given."""
        known, columns = self._known.pop(id(value), (None, []))[1], list(_bad_columns(value))
        for column in columns:
            before = next((old for old in known if (old.name, old.width > 1) == (column.name, column.width > 1)), None)
            before = (
                before
                if column.index is not None
                else next((it for it in known if it.position == column.position), None)
            )
            if before is not None and np.array_equal(before.is_bad, column.is_bad):
                column.origins = before.origins
            elif running is not None and frame is not None:
                self._derive(column, _sources_of(column, running, before), running, frame)
        if columns:
            self._known[id(value)] = value, columns
        return columns

    def _derive(self, column: _Column, sources: list[_Column], running: _Running, frame: FrameType) -> None:
        """Give each bad row the origin that it has in what the statement read, or else the statement itself."""
        left, are_aligned = column.is_bad.copy(), True
        for other in sources:
            if (rows := column.aligned_with(other)) is None:
                are_aligned = False
                continue
            taken = left & other.is_bad[rows] & (rows >= 0)
            column.origins[taken], left = other.origins[rows[taken]], left & ~taken
        # An Inf spoils a mean, and one NaN can spoil every row.
        may_spread = not are_aligned or column.is_bad.all() or any(other.has_inf for other in sources)
        if left.any() and (not sources or (running.makers and not may_spread)):
            self._origins.append(_origin_of(column, running, frame))
            column.origins[left] = len(self._origins) - 1
        elif left.any():
            numbers = np.unique(np.concatenate([other.origins[other.is_bad] for other in sources]))
            column.origins[left] = numbers[0] if len(numbers) == 1 else _UNKNOWN


def _sources_of(column: _Column, running: _Running, before: _Column | None) -> list[_Column]:
    """Return the bad columns that this one may have been computed from."""
    read = [*running.read, *filter(None, [before])]
    is_in_frame = column.index is not None and column.position is not None
    if column.index is None:
        same = [other for other in read if (other.position, other.width) == (column.position, column.width)]
    else:
        same = [other for other in read if other.index is not None and other.name == column.name]
    for group in (same, read):
        if equal := [other for other in group if np.array_equal(other.is_bad, column.is_bad)]:
            return equal
    columns = {name for table in running.tables if table.ndim == 2 for name in table.columns}
    takes_all = not is_in_frame and not (same or (column.position is None and columns & running.mentioned))

    def is_used(other: _Column) -> bool:
        if other.index is not None and other.position is not None:
            return takes_all or other.name in running.mentioned
        # A Series of statistics has a value for each column.
        is_statistic = is_in_frame and other.index is not None and column.name in list(other.index[:_MOST_COLUMNS])
        return bool(other.is_bad[other.index == column.name].any()) if is_statistic else other.width == 1 or not same

    return [*same, *filter(is_used, read)]


def _origin_of(column: _Column, running: _Running, frame: FrameType) -> ColumnOrigin | None:
    """Describe the running statement, unless it has nothing to do with pandas."""
    name = column.name
    if column.index is None:
        if not running.tables or not running.makers:
            return None
        alike = [table for table in running.tables if table.ndim == 2 and table.shape[1] == column.width]
        name = alike[0].columns[column.position] if len(alike) == 1 else None
    makers = running.makers
    kinds = {_KIND_OF[op] for op, _ in makers}
    if kinds == {"division", "spread"} or kinds == {"window", "spread"}:  # standardising, and a rolling deviation
        makers = [(op, node) for op, node in makers if _KIND_OF[op] != "spread"]
    op, node = makers[0] if len({op for op, _ in makers}) == 1 else (None, None)
    said = {word for part in running.nodes for word in syntax.words(syntax.name_of(part) or _text_of(part))}
    kind = _KIND_OF[op] if op else "given" if not makers and said & _GIVEN else "other"
    code, line = frame.f_code, running.statement.lineno
    here = Frame(code.co_name, code.co_filename, line)
    if len(makers) == 1 and isinstance(node, ast.expr | ast.stmt):
        is_one_line = node.lineno == node.end_lineno
        line = (node.func.end_lineno or line) if isinstance(node, ast.Call) else node.lineno
        here = Frame(here.function, here.file, line, *((node.col_offset, node.end_col_offset) if is_one_line else ()))
    callers = itertools.takewhile(lambda caller: caller.f_code.co_name != "in_child", _callers(frame))
    outside = [source.frame_at(it.f_code, it.f_lasti) for it in callers if source.is_users(it.f_code.co_filename)]
    return ColumnOrigin([here, *outside], name, op, kind)


def _callers(frame: FrameType) -> Iterator[FrameType]:
    while (caller := frame.f_back) is not None:
        yield (frame := caller)


def _text_of(node: ast.AST) -> str:
    is_word = isinstance(node, ast.Constant) and (node.value is None or node.value in ("nan", "inf", "-inf"))
    return "nan" if is_word else ""


def _op_of(node: ast.AST) -> str:
    if isinstance(node, ast.BinOp | ast.AugAssign):
        divisor = node.right if isinstance(node, ast.BinOp) else node.value
        is_safe = isinstance(divisor, ast.Constant) and divisor.value != 0
        return "div" if isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod) and not is_safe else ""
    return syntax.name_of(node.func) if isinstance(node, ast.Call) and not isinstance(node.func, ast.Call) else ""


def _values_in(frame: FrameType, running: _Running, context: type = ast.expr_context) -> list[Any]:
    """Return the tables, arrays and numbers that a statement names."""
    names = {node.id for node in running.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}
    if isinstance(running.statement, ast.AugAssign):
        names.add(syntax.root_of(running.statement.target))
    scope = collections.ChainMap(frame.f_locals, frame.f_globals)
    return list({id(it): it for name in names for it in _parts_of(scope.get(name), running.attributes)}.values())


def _parts_of(value: Any, attributes: Iterable[str], depth: int = 0) -> Iterator[Any]:
    if readers.is_pandas(value) or readers.is_array(value) or issubclass(type(value), float | np.floating):
        yield value
    elif depth < 2 and not isinstance(value, type | type(ast)):
        own = attributes_of(value)
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
        for part in (*itertools.islice(parts, _MOST_PARTS), *(own[name] for name in attributes if name in own)):
            yield from _parts_of(part, attributes, depth + 1)


def _bad_columns(value: Any) -> Iterator[_Column]:
    if readers.is_pandas(value):
        named = value.items() if value.ndim == 2 else [(value.name, value)]
        for position, (name, column) in enumerate(named):
            is_float = getattr(column.dtype, "kind", "") == "f"
            is_inf = np.isinf(column.to_numpy(np.float64, na_value=np.nan)) if is_float else np.False_
            if (is_bad := column.isna().to_numpy() | is_inf).any():
                at, width = (position, value.shape[1]) if value.ndim == 2 else (None, 1)
                yield _Column(name, at, width, value.index, is_bad, bool(is_inf.any()))
    elif "float" in str(getattr(value, "dtype", "float")) and np.prod(getattr(value, "shape", ())) <= _LARGEST:
        array = readers.flat(np.atleast_1d(readers.on_host(value)))
        are_bad, width = ~np.isfinite(array), array.shape[1]
        for position in np.flatnonzero(are_bad.any(axis=0))[:_MOST_COLUMNS].tolist():
            has_inf = bool(np.isinf(array[:, position]).any())
            yield _Column(None, position if width > 1 else None, width, None, are_bad[:, position], has_inf)
