"""The line that computed an array, read from the source. A variance turns negative with no warning to say where."""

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
    """Of the array with these statistics that the program, standing at `now`, is handing to a model."""
    for frame in reversed(statement_frames(sys._getframe())):
        if (statement := statement_in(frame)) is None:
            continue
        script, file = statement.script, frame.f_code.co_filename
        holders = [path.root for path in statement.paths if path.read and _holds(variable(frame, path.root), stats)]
        first = _last_write(script, statement.node, holders[0]) if holders else None
        if first is None or (found := _arithmetic_behind(script, first)) is None:
            continue
        stack = [
            Frame(getattr(script.around(each)[0], "name", "<module>"), file, each.lineno) for each in (found, first)
        ]
        at = next((at for at, each in enumerate(now.stack) if (each.file, each.line) == (file, frame.f_lineno)), 0)
        callers = [each for each in now.stack[at:] if each.line != frame.f_lineno]
        return Place([*dict.fromkeys(stack), *callers], _context(script, first, statement.node, now.context))
    return None


def _context(script: Script, writer: ast.stmt, reader: ast.stmt, now: Context) -> Context:
    """The variables of the loops around both, as they were when the writer ran."""
    loops = [each for each in script.around(writer) if isinstance(each, ast.For) and each in script.around(reader)]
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
    arrays = (each for each in _native.values_in(holder) if is_array(each) and each.size == stats.count)
    return any(each.dtype.kind == "f" and math.isclose(each.min(), stats.min, rel_tol=1e-2) for each in arrays)


def _last_write(script: Script, reader: ast.stmt, name: str) -> ast.stmt | None:
    """In a loop, that may be further down."""
    around = script.around(reader)
    for region in (*(each for each in reversed(around) if isinstance(each, syntax.Loop)), around[0]):
        statements = (each for each in syntax.inside(region) if isinstance(each, ast.stmt) and each is not reader)
        if writes := [each for each in statements if name in map(syntax.root_of, syntax.targets_of(each))]:
            return ([each for each in writes if each.lineno < reader.lineno] or writes)[-1]
    return None


def _arithmetic_behind(script: Script, statement: ast.stmt | None) -> ast.stmt | None:
    """Through plain copies of a name, and the returns of this file's functions."""
    for _ in range(_MOST_HOPS):
        value = getattr(statement, "value", None)
        if statement is None or value is None:
            return None
        if any(isinstance(each, ast.Add | ast.Sub) for each in ast.walk(statement)):
            return statement
        called = script.functions.get(syntax.name_of(value), []) if isinstance(value, ast.Call) else []
        if len(called) == 1:
            statement = next((e for e in reversed([*syntax.inside(called[0])]) if isinstance(e, ast.Return)), None)
        else:
            value = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
            statement = _last_write(script, statement, value.id) if isinstance(value, ast.Name) else None
    return None
