"""Finds the lines of code whose values decided that an exception was raised."""

from __future__ import annotations

import ast
import contextlib
import dis
import traceback
from types import CodeType

from firstfault._diagnosis.exceptions.syntax import Syntax, lines_of, names_in

_CONVERSIONS = (ValueError, ArithmeticError)  # what int() and the like raise for a NaN or an infinity


def is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` or an `assert` raised it, or it is the error of a conversion."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    return isinstance(error, _CONVERSIONS) or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def deciding_lines(error: BaseException) -> dict[CodeType, set[int]]:
    """Return the lines of the tests around a `raise` or in an `assert`, and of the assignments that they depend on."""
    lines: dict[CodeType, set[int]] = {}
    with contextlib.suppress(SyntaxError, ValueError):  # the file has changed since it was loaded
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            scope = _Scope(Syntax(frame), line)
            statement = scope.statement
            if lines:
                scope.follow(statement)
            elif isinstance(statement, ast.Assert):
                scope.follow(statement.test)
            elif not isinstance(statement, ast.Raise):
                break
            if not lines:
                scope.follow_tests(statement)
            lines.setdefault(frame.f_code, set()).update(scope.lines)
            code = frame.f_code
            if scope.names.isdisjoint(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
                break
    return lines


class _Scope:
    """One function, or a module's own statements."""

    def __init__(self, syntax: Syntax, line: int) -> None:
        self._enclosing, self.statement = syntax.enclosing, syntax.statement_on(line)
        self._root = self._scope_of(self.statement)
        self.lines: set[int] = set()
        self.names: set[str] = set()

    def follow(self, node: ast.expr | ast.stmt) -> None:
        """Add this code, and the assignments to the variables that it reads."""
        self.lines.update(lines_of(node))
        fresh = names_in(node, ast.Load) - self.names
        self.names |= fresh
        for other in ast.walk(self._root) if fresh else ():
            assigns = isinstance(other, ast.Assign | ast.AugAssign | ast.AnnAssign)
            if assigns and fresh & names_in(other, ast.Store) and self._scope_of(other) is self._root:
                self.follow(other)  # type: ignore[arg-type]
                self.follow_tests(other)

    def follow_tests(self, statement: ast.AST) -> None:
        """Add the tests of the `if` statements that it is in, and of one that returns just before it."""
        for inner, outer in self._enclosing(statement):
            if isinstance(outer, ast.If):
                self.follow(outer.test)
            body = getattr(outer, "body", [])
            before = body[body.index(inner) - 1] if inner in body[1:] else None
            leaves = isinstance(before, ast.If) and isinstance(before.body[-1], ast.Return)
            if leaves and isinstance(before, ast.If) and isinstance(statement, ast.Raise):
                self.follow(before.test)

    def _scope_of(self, node: ast.AST) -> ast.AST:
        return list(self._enclosing(node))[-1][1]
