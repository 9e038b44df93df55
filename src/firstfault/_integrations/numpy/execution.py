"""One run of one statement: what was bad before it, and so what is to blame for whatever is bad after it."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base.findings import operand_of
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.names import is_metric_name
from firstfault._diagnosis.handwritten.statements import Path, Statement, is_array
from firstfault._integrations.numpy.marks import Marks, Origin, earliest
from firstfault._native import Stats

_LONGEST_PATH = 6
_MOST_OPERANDS = 6
_MOST_WARNINGS = 8
_DESCRIBED = ("int32", "int64", "float16", "float32", "float64")
# These give NaN only if they are given an infinity.
NEED_INFINITY = ("add", "subtract", "multiply", "matmul", "dot", "reduce", "accumulate")


class Execution:
    def __init__(self, statement: Statement, frame: FrameType, marks: Marks, *, warned: bool = False) -> None:
        """If NumPy has `warned` already, an operation in place has changed its target."""
        self.statement, self._marks = statement, marks
        self.kept = False  # it has left a marked value behind
        self._warnings: list[Origin] = []
        self._before: dict[int, tuple[int, int]] = {}
        self._reads: dict[int, tuple[Origin, bool]] = {}  # by value: its birth, and whether the read is guarded
        self._strange: list[bool] = []  # the same, for each NaN that no warning explains
        self._replaced: dict[Path, Origin | None] = {}
        for path in statement.paths:
            if path.read or path.steps:
                self._look_before(path, frame, warned)
            earlier = marks.within(statement.value_of(path, frame, whole=True)) if path.written else None
            if earlier is not None and _is_trained(statement, path):
                self._replaced[path] = earlier

    def warn(self, birth: Origin, frame: FrameType) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(birth)
            birth.operands = self._operands(frame)

    def passes(self, arguments: object) -> None:
        """To a function that is followed itself, and whose result will tell what became of them."""
        for value, stats in _native.bad_values_in(arguments):
            if id(value) in self._reads:
                self._reads[id(value)] = self._reads[id(value)][0], True
            self._settle(value, stats, None)

    def receives(self, result: object) -> None:
        for value, stats in _native.bad_values_in(result):
            # A marked result may be freed at once, and its id given to what the statement computes from it.
            if self._note(value, stats, guarded=False) is None:
                self._before[id(value)] = stats.nan, stats.inf

    def finish(self, frame: FrameType, result: object = None) -> None:
        for path in sorted(self.statement.paths, key=lambda each: not each.written):
            holder = self.statement.value_of(path, frame, whole=True)
            bad = _native.bad_values_in(holder)
            for value in _native.values_in(holder) if not bad else ():
                self._marks.drop(value)
            for value, stats in bad:
                self._settle(value, stats, path)
        for value, stats in _native.bad_values_in(result):
            self._settle(value, stats, None)

    def cause(self, stats: Stats, *, sure: bool = False) -> Origin | None:
        """Of a bad value with these statistics, which the statement made. If `sure`, a guarded read is no answer."""
        if birth := earliest(birth for birth, guarded in self._reads.values() if not guarded):
            return birth
        for guarded in (False, True):
            if stats.nan and guarded in self._strange:
                return None
            if birth := self._own([each for each in self._warnings if self._is_guarded(each) is guarded], stats):
                return birth
        return None if sure else earliest(birth for birth, _ in self._reads.values())

    def _look_before(self, path: Path, frame: FrameType, warned: bool) -> None:
        holder = self.statement.value_of(path, frame, whole=True)
        bad = _native.bad_values_in(holder)
        if warned and path.in_place:
            bad = [(value, stats) for value, stats in bad if self._marks.of(value)]
        self._before.update({id(value): (stats.nan, stats.inf) for value, stats in bad})
        if is_array(holder) and path.steps and not _native.bad_values_in(self.statement.value_of(path, frame)):
            return  # the part that it reads is finite
        for value, stats in bad if path.read else ():
            birth = self._note(value, stats, path.guarded)
            if birth is not None and path.tested:
                birth.settled = True

    def _note(self, value: object, stats: Stats, guarded: bool) -> Origin | None:
        if (birth := self._marks.of(value)) is not None:
            self._reads[id(value)] = birth, guarded and self._reads.get(id(value), (birth, True))[1]
        elif stats.nan:
            self._strange.append(guarded)
        return birth

    def _settle(self, value: Any, stats: Stats, path: Path | None) -> None:
        birth = self._marks.of(value)
        nan, inf = self._before.get(id(value), (0, 0))
        if birth is None and (stats.nan > nan or stats.inf > inf) and (birth := self.cause(stats)) is not None:
            earlier = self._replaced.get(path) if path else None
            # A model that one line spoils again and again, as k-means does, was spoilt the first time.
            birth = earlier if earlier is not None and earlier.frame == birth.frame else birth
            self._marks.put(value, birth)
            if is_array(value) and is_array(value.base) and path is not None and (path.steps or path.in_place):
                self._marks.put(value.base, birth)
            if path is None or not is_metric_name(_name(path)):
                self._marks.remember(stats, birth)
            self.kept = True
            birth.looped = birth.looped or self.statement.in_loop
            birth.result = birth.result or (_name(path) if path else "the result", stats)
        if birth is not None and path is not None and path.written and len(birth.path) < _LONGEST_PATH:
            birth.path += [] if _name(path) in birth.path else [_name(path)]

    def _own(self, warnings: list[Origin], stats: Stats) -> Origin | None:
        infinities = [each for each in warnings if not each.is_nan and not self._is_absorbed(each)]
        if not stats.nan:
            return earliest(infinities)
        if (invalid := earliest(each for each in warnings if each.is_nan)) is None:
            return None
        outer = self._node_of(invalid)
        for birth in infinities:
            inner = self._node_of(birth)
            twice = inner is outer and birth.message.split()[-1] in invalid.message
            if birth.serial > invalid.serial or (twice and not invalid.message.endswith(NEED_INFINITY)):
                continue  # 1/0 and 0/0 in one division
            if (
                invalid.message.endswith(NEED_INFINITY)
                or outer is None
                or any(each is inner for each in ast.walk(outer))
            ):
                return birth
        return invalid

    def _is_guarded(self, birth: Origin) -> bool:
        return (node := self._node_of(birth)) is not None and self.statement.is_guarded(node)

    def _is_absorbed(self, birth: Origin) -> bool:
        return (node := self._node_of(birth)) is not None and self.statement.is_absorbed(node)

    def _node_of(self, birth: Origin) -> ast.expr | None:
        """None before Python 3.11, which has no columns."""
        at = birth.frame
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
