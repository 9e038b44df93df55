"""Compares the values before and after one run of a statement, to find the origin of those that it made bad."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base.findings import Frame, operand_of
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.shapes import is_metric_name
from firstfault._diagnosis.handwritten.statements import Path, Statement, is_array
from firstfault._integrations.numpy.diagnose.causes import explain_operands
from firstfault._integrations.numpy.marks import Marks, Origin, earliest
from firstfault._native import Stats

_LONGEST_PATH = 6
_MOST_OPERANDS = 6
_MOST_WARNINGS = 8
_DESCRIBED = ("int32", "int64", "float16", "float32", "float64")
# These give NaN only if they are given an infinity.
NEED_INFINITY = ("add", "subtract", "multiply", "matmul", "dot", "reduce", "accumulate")


class Execution:
    """Follows one run of a statement. If NumPy has `warned` already, an operation in place has changed its target."""

    def __init__(self, statement: Statement, frame: FrameType, marks: Marks, *, warned: bool = False) -> None:
        self.statement, self._marks = statement, marks
        self.kept = False  # it has left a marked value behind
        self._warnings: list[Origin] = []
        self._before: dict[int, tuple[int, int]] = {}
        self._reads: dict[int, tuple[Origin, bool]] = {}  # by value: its origin, and whether the read is guarded
        self._unexplained: list[bool] = []  # the same, for each NaN that no warning explains
        self._replaced: dict[Path, Origin | None] = {}
        for path in statement.paths:
            if path.read or path.steps:
                self._look_before(path, frame, warned)
            earlier = marks.within(statement.value_of(path, frame, whole=True)) if path.written else None
            if earlier is not None and _is_trained(statement, path):
                self._replaced[path] = earlier

    def warn(self, origin: Origin, frame: FrameType) -> None:
        """Note a warning that the statement has just caused."""
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(origin)
            origin.operands, origin.node = self._operands(frame), self._node_at(origin.frame)
            if origin.node is not None and not self.statement.is_guarded(origin.node):
                origin.rule = explain_operands(origin, origin.node, frame)

    def passes(self, arguments: object) -> None:
        """Note arguments to a function that is followed itself, and whose result will tell what became of them."""
        for value, stats in _native.bad_values_in(arguments):
            if id(value) in self._reads:
                self._reads[id(value)] = self._reads[id(value)][0], True
            self._settle(value, stats, None)

    def receives(self, result: object) -> None:
        """Note what a call in the statement has returned."""
        for value, stats in _native.bad_values_in(result):
            # A marked result may be freed at once, and its id given to what the statement computes from it.
            if self._note(value, stats, guarded=False) is None:
                self._before[id(value)] = stats.nan, stats.inf

    def finish(self, frame: FrameType, result: object = None) -> None:
        """Mark the bad values that the statement has left, and unmark those that it has repaired."""
        for path in sorted(self.statement.paths, key=lambda own: not own.written):
            holder = self.statement.value_of(path, frame, whole=True)
            bad = _native.bad_values_in(holder)
            for value in _native.values_in(holder) if not bad else ():
                self._marks.drop(value)
            for value, stats in bad:
                self._settle(value, stats, path)
        for value, stats in _native.bad_values_in(result):
            self._settle(value, stats, None)

    def cause(self, stats: Stats, *, sure: bool = False) -> Origin | None:
        """Return the origin of a bad value that the statement made. If `sure`, a guarded read is no answer."""
        if origin := earliest(origin for origin, guarded in self._reads.values() if not guarded):
            return origin
        for guarded in (False, True):
            if stats.nan and guarded in self._unexplained:
                return None
            if origin := self._own([w for w in self._warnings if self.statement.is_guarded(w.node) is guarded], stats):
                return origin
        return None if sure else earliest(origin for origin, _ in self._reads.values())

    def _look_before(self, path: Path, frame: FrameType, warned: bool) -> None:
        holder = self.statement.value_of(path, frame, whole=True)
        bad = _native.bad_values_in(holder)
        if warned and path.in_place:
            bad = [(value, stats) for value, stats in bad if self._marks.of(value)]
        self._before.update({id(value): (stats.nan, stats.inf) for value, stats in bad})
        if is_array(holder) and path.steps and not _native.bad_values_in(self.statement.value_of(path, frame)):
            return  # the part that it reads is finite
        for value, stats in bad if path.read else ():
            origin = self._note(value, stats, path.guarded)
            if origin is not None and path.tested:
                origin.is_tested = True

    def _note(self, value: object, stats: Stats, guarded: bool) -> Origin | None:
        if (origin := self._marks.of(value)) is not None:
            self._reads[id(value)] = origin, guarded and self._reads.get(id(value), (origin, True))[1]
        elif stats.nan:
            self._unexplained.append(guarded)
        return origin

    def _settle(self, value: Any, stats: Stats, path: Path | None) -> None:
        origin = self._marks.of(value)
        nan, inf = self._before.get(id(value), (0, 0))
        if origin is None and (stats.nan > nan or stats.inf > inf) and (origin := self.cause(stats)) is not None:
            earlier = self._replaced.get(path) if path else None
            # A model that one line spoils again and again, as k-means does, was spoilt the first time.
            origin = earlier if earlier is not None and earlier.frame == origin.frame else origin
            self._marks.put(value, origin)
            if is_array(value) and is_array(value.base) and path is not None and (path.steps or path.in_place):
                self._marks.put(value.base, origin)
            if path is None or not is_metric_name(_name(path)):
                self._marks.remember(stats, origin)
            self.kept = True
            origin.looped = origin.looped or self.statement.in_loop
            origin.result = origin.result or (_name(path) if path else "the result", stats)
        if origin is not None and path is not None and path.written and len(origin.path) < _LONGEST_PATH:
            origin.path += [] if _name(path) in origin.path else [_name(path)]

    def _own(self, warnings: list[Origin], stats: Stats) -> Origin | None:
        infinities = [origin for origin in warnings if not (origin.is_nan or self.statement.is_absorbed(origin.node))]
        if not stats.nan:
            return earliest(infinities)
        if (invalid := earliest(origin for origin in warnings if origin.is_nan)) is None:
            return None
        for origin in infinities:
            inner, outer = origin.node, invalid.node
            twice = inner is outer and origin.message.split()[-1] in invalid.message
            if origin.serial > invalid.serial or (twice and not invalid.message.endswith(NEED_INFINITY)):
                continue  # 1/0 and 0/0 in one division
            if invalid.message.endswith(NEED_INFINITY) or outer is None or inner in list(ast.walk(outer)):
                return origin
        return invalid

    def _node_at(self, at: Frame) -> ast.expr | None:
        """Return the operation that warned, or None before Python 3.11, which has no columns."""
        for node in self.statement.nodes:
            if not isinstance(node, ast.BinOp | ast.Call) or (node.lineno, node.col_offset) != (at.line, at.column):
                continue
            if at.end_column in (None, node.end_col_offset):
                return node
        return None

    def _operands(self, frame: FrameType) -> list[dict[str, Any]]:
        found = {}
        for path in self.statement.paths:
            value: Any = self.statement.value_of(path, frame, whole=True) if path.read and not path.in_place else None
            if is_array(value) and value.size < 1 << 20 and value.dtype.name in _DESCRIBED:
                found[_name(path)] = operand_of(_name(path), value.dtype.name, value.shape, _native.scan(value))
        return list(found.values())[:_MOST_OPERANDS]


def _is_trained(statement: Statement, path: Path) -> bool:
    learning = learning_in(statement.script)
    flows = learning.flows
    return learning.is_trained(flows.place(path.steps[-1]) if path.steps else flows.variable(path.root, statement.node))


def _name(path: Path) -> str:
    return path.text.partition("[")[0]
