"""Runs the statements that prepared a table again, in an isolated child, to find the one that made a column bad."""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from firstfault._base import isolation
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.statements import locals_of, variable
from firstfault._diagnosis.handwritten.syntax import Script
from firstfault._diagnosis.tables.bindings import Binding, enclosing
from firstfault._diagnosis.tables.column_trace import ColumnOrigin, ColumnTracer

_MUTATORS = {"append", "extend", "insert", "update", "pop", "add", "shuffle", "sort", "fit", "setdefault"}
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def origin_of(binding: Binding, column: Any, row: int | None) -> ColumnOrigin | None:
    """Return the statement that made a column of this data bad, in this row if one is given."""
    root, needed = binding.root, {binding.root.name}
    frames = [frame for frame in (*(root.callers or ()), root.frame) if frame.f_globals is root.frame.f_globals]
    frames = [frame for frame in frames if frame.f_code.co_name == "<module>" or frame is root.frame]
    slices = [(frame, statements_behind(frame, needed)) for frame in reversed(frames)][::-1]

    def in_child() -> ColumnOrigin | None:
        tracer, scope = ColumnTracer(), root.frame.f_globals
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for frame, statements in slices:
                if own := locals_of(frame.f_code):
                    scope = scope | {name: variable(frame, name) for name in own}
                code = _compiled(frame, statements)
                sys.settrace(tracer.on_call)
                try:
                    exec(code, scope)
                finally:
                    sys.settrace(None)
        return tracer.origin_in(eval(binding.name, scope), column, row)

    if not any(statements for _, statements in slices):
        return None
    try:
        return isolation.in_child(in_child)
    except isolation.ChildFailed:
        return None


def statements_behind(frame: FrameType, needed: set[str]) -> list[ast.stmt]:
    """Return the statements before the frame's line that these variables depend on, and add what those read."""
    if (found := enclosing(frame)) is None:
        return []
    script, around = found
    blocks = ((script.block_of(node), node) for node in around[1:] if isinstance(node, ast.stmt))
    earlier = [statement for block, node in blocks for statement in block[: block.index(node)]]
    kept: list[ast.stmt] = []
    for statement in reversed(earlier):
        if not isinstance(statement, ast.stmt) or isinstance(statement, _DEFINITIONS):
            continue
        if any(_changes(node, needed, script) for node in (statement, *syntax.inside(statement))):
            kept.insert(0, statement)
            needed |= set(_names_behind(statement, script, set()))
    return kept


def _changes(node: ast.AST, needed: set[str], script: Script) -> bool:
    """Return whether this node assigns to one of the variables, changes its value, or seeds a generator."""
    if isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
        return not isinstance(node.ctx, ast.Load) and syntax.root_of(node) in needed
    if not isinstance(node, ast.Expr) or not isinstance(call := node.value, ast.Call):
        return False
    name = syntax.name_of(call)
    if "seed" in syntax.words(name):
        return True
    if name == "shuffle" or script.functions_meant_by(call.func):
        return not needed.isdisjoint(syntax.names_read(call) - script.imports.keys())
    is_in_place = name in _MUTATORS or any(keyword.arg == "inplace" for keyword in call.keywords)
    return is_in_place and syntax.root_of(call.func) in needed


def _names_behind(node: ast.AST, script: Script, seen: set[ast.AST]) -> Iterator[str]:
    """Yield the variables that a statement reads, and the globals of the program's functions that it calls."""
    yield from syntax.names_read(node)
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        for function in set(script.functions_meant_by(call.func)) - seen:
            seen.add(function)
            own = {part.arg for part in ast.walk(function) if isinstance(part, ast.arg)}
            own |= {
                part.id for part in ast.walk(function) if isinstance(part, ast.Name) and type(part.ctx) is ast.Store
            }
            yield from set(_names_behind(function, script, seen)) - own


def _compiled(frame: FrameType, statements: list[ast.stmt]) -> Any:
    """Compile from the file's own text, as a `Script` has blanked the escapes in its strings."""
    file = frame.f_code.co_filename
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    real = {(node.lineno, node.col_offset): node for node in nodes if isinstance(node, ast.stmt)}
    body = [real[statement.lineno, statement.col_offset] for statement in statements]
    return compile(ast.Module(body, []), file, "exec").replace(co_name=frame.f_code.co_name)
