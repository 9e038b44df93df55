"""Finds in the source the line that computed an array. A variance turns negative with no warning to say where."""

from __future__ import annotations

import ast
import math
import sys
from typing import Any

from firstfault import _native
from firstfault._base.findings import Context, Frame
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.statements import is_array, statement_frames, statement_in, variable
from firstfault._diagnosis.handwritten.syntax import Script
from firstfault._native import Stats

_MOST_HOPS = 8


def writer_of(stats: Stats, now: Place) -> Place | None:
    """Return the line that computed the array with these statistics, which the line `now` is giving to a model."""
    for frame in reversed(statement_frames(sys._getframe())):
        if (statement := statement_in(frame)) is None:
            continue
        script, file = statement.script, frame.f_code.co_filename
        holders = [path.root for path in statement.paths if path.read and _holds(variable(frame, path.root), stats)]
        first = _last_write(script, statement.node, holders[0]) if holders else None
        if first is None or (found := _arithmetic_behind(script, first)) is None:
            continue
        stack = [
            Frame(getattr(script.around(line)[0], "name", "<module>"), file, line.lineno) for line in (found, first)
        ]
        at = next((at for at, call in enumerate(now.stack) if (call.file, call.line) == (file, frame.f_lineno)), 0)
        callers = [call for call in now.stack[at:] if call.line != frame.f_lineno]
        return Place([*dict.fromkeys(stack), *callers], _context(script, first, statement.node, now.context))
    return None


def _context(script: Script, writer: ast.stmt, reader: ast.stmt, now: Context) -> Context:
    """Return the variables of the loops around both statements, as they were when the writer ran."""
    loops = [node for node in script.around(writer) if isinstance(node, ast.For) and node in script.around(reader)]
    names = [syntax.name_of(target) for loop in loops for target in syntax.targets_of(loop)]
    shared = max((at + 1 for at, name in enumerate(now) if name in names), default=0)
    context = dict(list(now.items())[:shared])
    if loops and writer.lineno > reader.lineno:  # in the iteration before this one
        counter, limits = syntax.name_of(loops[-1].target), loops[-1].iter
        value = context.pop(counter, None)
        counts = isinstance(limits, ast.Call) and syntax.name_of(limits) == "range" and len(limits.args) < 3
        context |= {counter: value - 1} if counts and type(value) is int else {}
    return context


def _holds(holder: Any, stats: Stats) -> bool:
    arrays = (array for array in _native.values_in(holder) if is_array(array) and array.size == stats.count)
    return any(array.dtype.kind == "f" and math.isclose(array.min(), stats.min, rel_tol=1e-2) for array in arrays)


def _last_write(script: Script, reader: ast.stmt, name: str) -> ast.stmt | None:
    """Return the statement that last wrote a variable before the reader. In a loop, that may be further down."""
    around = script.around(reader)
    for region in (*(loop for loop in reversed(around) if isinstance(loop, syntax.Loop)), around[0]):
        statements = (node for node in syntax.inside(region) if isinstance(node, ast.stmt) and node is not reader)
        if writes := [line for line in statements if name in map(syntax.root_of, syntax.targets_of(line))]:
            return ([line for line in writes if line.lineno < reader.lineno] or writes)[-1]
    return None


def _arithmetic_behind(script: Script, statement: ast.stmt | None) -> ast.stmt | None:
    """Find the sum or difference behind a statement, through copies of a name and this file's functions."""
    for _ in range(_MOST_HOPS):
        value = getattr(statement, "value", None)
        if statement is None or value is None:
            return None
        if any(isinstance(node, ast.Add | ast.Sub) for node in ast.walk(statement)):
            return statement
        called = script.functions.get(syntax.name_of(value), []) if isinstance(value, ast.Call) else []
        if len(called) == 1:
            statement = next((e for e in reversed([*syntax.inside(called[0])]) if isinstance(e, ast.Return)), None)
        else:
            value = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
            statement = _last_write(script, statement, value.id) if isinstance(value, ast.Name) else None
    return None
