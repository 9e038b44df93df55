"""Finds what a statement reads and writes, and the values that those names have in a running frame."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeGuard

from firstfault import _native
from firstfault._base import source
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.syntax import Script

EXPRESSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<lambda>")
TESTS = {"isnan", "isinf", "isfinite", "isna", "notna", "isnull", "notnull"}
_SKIP_NAN = "sum prod mean median std var min max argmin argmax cumsum cumprod percentile quantile"
REPAIRS = {"where", "masked_invalid", "fillna", "dropna", "fmax", "fmin", "nan_to_num", "nan_to_num_"}
REPAIRS |= {f"nan{reduction}" for reduction in _SKIP_NAN.split()}
_BOUNDS = {"clip", "clamp", "minimum", "maximum", "tanh"}
_SIZES = {"shape", "size", "dtype", "ndim", "len", "zeros_like", "ones_like", "range", "print"}
_UNKNOWN = object()


@dataclass(frozen=True)
class Path:
    """Holds a name with the attributes and subscripts that follow it, as in `self.updates[cid]`."""

    root: str
    steps: tuple[ast.Attribute | ast.Subscript, ...]
    text: str
    guarded: bool  # the statement may well be dealing with a NaN in it
    tested: bool  # and is certainly looking for one
    read: bool
    written: bool
    in_place: bool  # as with `+=` and `out=`


class Statement:
    """Holds one statement of the user's, with the paths that it reads and writes."""

    def __init__(self, script: Script, node: ast.stmt) -> None:
        self.script, self.node = script, node
        self.nodes = [inner for part in script.parts[node] for inner in ast.walk(part)]
        around = script.around(node)
        self.scope = around[0]
        self.in_loop = any(isinstance(outer, syntax.Loop) for outer in around)
        self.repeats = self.in_loop or any(isinstance(part, syntax.Comprehension) for part in self.nodes)
        loops = (part for part in self.nodes if isinstance(part, ast.comprehension))
        self._own = {part.arg for part in self.nodes if isinstance(part, ast.arg)}
        self._own.update(*(syntax.names_in(loop.target) for loop in loops))
        self.paths = [self._path(part) for part in self.nodes if self.is_variable(part)]

    def is_variable(self, node: ast.AST | None) -> TypeGuard[ast.Name]:
        """Return whether a node names a variable of the frame, and not one of a lambda or a comprehension."""
        return isinstance(node, ast.Name) and node.id not in self._own

    def _enclosing(self, node: ast.AST | None) -> list[tuple[ast.AST, ast.AST]]:
        """Return the expressions around a node, innermost first, each with its child on the way."""
        pairs = []
        while node is not None and not isinstance(parent := self.script.parents[node], ast.stmt):
            pairs.append((parent, node))
            node = parent
        return pairs

    def is_guarded(self, node: ast.AST | None) -> bool:
        """Return whether the statement tests, repairs, bounds or absorbs the value of this node."""
        return self.is_absorbed(node) or any(_is_guard(name) or name in _BOUNDS for name in self._calls_around(node))

    def checks_result_of(self, function: str) -> bool:
        """Tell whether the statement hands what this function returns to a test for NaN, or to a repair."""
        calls = (node for node in self.nodes if isinstance(node, ast.Call) and syntax.name_of(node.func) == function)
        return any(_is_guard(name) for call in calls for name in self._calls_around(call))

    def is_absorbed(self, node: ast.AST | None) -> bool:
        """Return whether an infinity at this node comes to 0, as in 1 / (1 + exp(-x))."""
        return any(
            isinstance(outer, ast.BinOp)
            and isinstance(outer.op, ast.Div)
            and outer.right is child
            and isinstance(outer.left, ast.Constant)
            for outer, child in self._enclosing(node)
        )

    def value_of(self, path: Path, frame: FrameType, *, whole: bool = False) -> Any:
        """Follow a path as far as possible without running the program's code. `whole` stops at an array."""
        value = variable(frame, path.root)
        for step in path.steps:
            if isinstance(step, ast.Attribute):
                inner = attributes_of(value).get(step.attr, _UNKNOWN)
                if inner is _UNKNOWN and (step.attr in _SIZES or inspect.ismodule(value)):
                    return None
            else:
                inner = _item(value, self._index(step.slice, frame), whole)
            if inner is _UNKNOWN:
                break
            value = inner
        return value

    def _path(self, name: ast.Name) -> Path:
        steps: list[ast.Attribute | ast.Subscript] = []
        top: Any = name
        while isinstance(outer := self.script.parents[top], ast.Attribute | ast.Subscript) and outer.value is top:
            steps.append(top := outer)
        stored, calls = isinstance(top.ctx, ast.Store), self._calls_around(top)
        in_place = (stored and isinstance(outer, ast.AugAssign)) or getattr(outer, "arg", "") == "out"
        read = in_place or (not stored and _SIZES.isdisjoint(calls[:1]))
        indices = (node for step in steps if isinstance(step, ast.Subscript) for node in ast.walk(step.slice))
        masked = any(isinstance(node, ast.Compare | ast.Call | ast.Invert) for node in indices)
        shown = steps[-1].value if steps and isinstance(outer, ast.Call) and outer.func is top else top
        guarded, tested = masked or self.is_guarded(top), any(map(_is_guard, calls))
        return Path(name.id, tuple(steps), ast.unparse(shown), guarded, tested, read, stored or in_place, in_place)

    def _calls_around(self, node: ast.AST | None) -> list[str]:
        return [self.script.library_name(outer) for outer, _ in self._enclosing(node) if isinstance(outer, ast.Call)]

    def _index(self, node: ast.expr | None, frame: FrameType) -> Any:
        if node is None or isinstance(node, ast.Constant):
            return node and node.value
        if self.is_variable(node):
            value = variable(frame, node.id)
            plain = type(value) in (int, str) or type(value).__module__ == "numpy"
            return value if plain else _UNKNOWN
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            value = self._index(node.operand, frame)
            return -value if type(value) is int else _UNKNOWN
        if isinstance(node, ast.Slice | ast.Tuple):
            given = node.elts if isinstance(node, ast.Tuple) else (node.lower, node.upper, node.step)
            parts = [self._index(part, frame) for part in given]
            if not any(part is _UNKNOWN for part in parts):
                return tuple(parts) if isinstance(node, ast.Tuple) else slice(*parts)
        return _UNKNOWN


def statement_in(frame: FrameType) -> Statement | None:
    """Return the statement that a frame is running, or None if it has no source."""
    return statement_at(frame.f_code, frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def statement_at(code: CodeType, file: str, line: int | None) -> Statement | None:
    """Return the statement at a line. The cache needs the code too, as a notebook may give one file new code."""
    script = _script_of(code, file)
    node = script and script.statement_at(line)
    return _statement(script, node) if script and node else None


@functools.lru_cache(maxsize=256)
def _script_of(code: CodeType, file: str) -> Script | None:
    return syntax.script_of(file)


_statement = functools.lru_cache(maxsize=4096)(Statement)


def variable(frame: FrameType, name: str) -> Any:
    """Return a variable's value. `f_locals` would keep a copy of every variable alive until the function returns."""
    return _native.frame_variable(frame, name, locals_of(frame.f_code).get(name, -1))


def variables_in(frame: FrameType) -> dict[str, Any]:
    """Return the frame's own variables, and the globals that its code names."""
    return {name: variable(frame, name) for name in (*frame.f_code.co_names, *locals_of(frame.f_code))}


@functools.lru_cache(maxsize=1024)
def locals_of(code: CodeType) -> dict[str, int]:
    """Return the slot of each of a function's own variables."""
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    cells = [name for name in code.co_cellvars if sys.version_info < (3, 11) or name not in code.co_varnames]
    return {name: index for index, name in enumerate((*code.co_varnames, *cells, *code.co_freevars))}


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`, without running any of its code."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def is_array(value: object) -> bool:
    """Return whether a value is a plain NumPy array."""
    return type(value) is sys.modules["numpy"].ndarray


def _item(holder: Any, index: Any, whole: bool) -> Any:
    try:
        if index is not _UNKNOWN and issubclass(type(holder), dict):
            return dict.get(holder, index, _UNKNOWN)
        if index is not _UNKNOWN and (type(holder) in (list, tuple) or (is_array(holder) and not whole)):
            return holder[index]
    except (LookupError, TypeError, ValueError):
        pass
    return _UNKNOWN


def _is_guard(function: str) -> bool:
    return function in TESTS or function in REPAIRS


def statement_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the user's frames, innermost first. A comprehension is part of the statement that holds it."""
    return [own for own in source.users_frames(frame) if own.f_code.co_name not in EXPRESSIONS]
