"""Finds the statement on a line of a frame's source, and what encloses it."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from types import FrameType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)


class Syntax:
    """The syntax tree of a frame's file. Raises SyntaxError or ValueError if the file has changed since it ran."""

    def __init__(self, frame: FrameType) -> None:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def statement_on(self, line: int) -> ast.stmt:
        """Return the innermost statement that covers this line."""
        around = [node for node in self._parents if isinstance(node, ast.stmt) and line in lines_of(node)]
        if not around:
            raise ValueError(f"there is no statement on line {line}")
        return around[-1]

    def enclosing(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each node with its parent, from this one out to the function, class or module that it is in."""
        while True:
            yield node, (node := self._parents[node])
            if isinstance(node, _SCOPES):
                return


def lines_of(node: ast.expr | ast.stmt) -> range:
    """Return the lines that a node covers."""
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def names_in(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    """Return the variables that a node reads, or those that it assigns."""
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}
