"""Reads from the source how a variable was bound: once or in a loop, from which other, and whether it is shuffled."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from firstfault._base import source
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.statements import variable
from firstfault._diagnosis.handwritten.syntax import Loop, Script
from firstfault._diagnosis.tables import readers
from firstfault._diagnosis.tables.variables import Data, Variable

_SHUFFLES = {"shuffle", "shuffled", "sample", "permutation", "take"}
_UNNAMED = 100  # counts as this many loops: the program has no name for it


def enclosing(frame: FrameType) -> tuple[Script, list[ast.AST]] | None:
    """Return the script of a frame of the user's, and the nodes from its scope down to the running statement."""
    script = syntax.script_of(frame.f_code.co_filename) if source.is_users(frame.f_code.co_filename) else None
    statement = None if script is None else script.statement_at(frame.f_lineno)
    if script is None or statement is None or frame.f_code.co_name.endswith(("comp>", "<genexpr>", "<lambda>")):
        return None
    return script, script.around(statement)


@functools.lru_cache(maxsize=4096)
def binds(node: ast.AST, name: str) -> bool:
    """Return whether this statement, or one inside it, assigns to the variable."""
    names = (part for part in syntax.inside(node) if isinstance(part, ast.Name))
    return any(part.id == name and isinstance(part.ctx, ast.Store) for part in names)


def _loops(frame: FrameType) -> list[ast.AST]:
    found = enclosing(frame)
    return [node for node in found[1] if isinstance(node, Loop)] if found else []


def loops_around(root: Variable) -> int:
    """Count the running loops in which the variable gets a new value, those of its callers included."""
    if root.is_global:
        return 0
    outer = 1 if root.callers is None else sum(len(_loops(frame)) for frame in root.callers)
    return outer + sum(binds(loop, root.name) for loop in _loops(root.frame))


@dataclass
class Binding:
    """Describes how the program holds some data."""

    data: Data

    @functools.cached_property
    def _ranked(self) -> list[tuple[int, Variable, str]]:
        ways = [(_UNNAMED if _is_base(path) else loops_around(root), root, path) for root, path in self.data.ways]
        return sorted(ways, key=lambda way: (way[0], way[1].is_parameter))

    @property
    def loops(self) -> int:
        """The number of running loops that make it anew. A dataset has fewer than a copy or a part of it."""
        return self._ranked[0][0]

    @property
    def root(self) -> Variable:
        """The variable that holds it for longest."""
        return self._ranked[0][1]

    @property
    def name(self) -> str:
        """The expression that gives it."""
        return self._ranked[0][2]

    @property
    def is_in_use(self) -> bool:
        """Whether a running loop names it, or the function that runs such a loop was given it."""
        for root, path in self.data.ways:
            last = _last_name(path)
            if loops := [] if root.is_global else _loops(root.frame):
                if root.name in syntax.names_read(loops[0]) and (last == root.name or "[" in path):
                    return True
                if any(syntax.name_of(node) == last for node in ast.walk(loops[0])):
                    return True
            elif root.frame.f_code.co_name != "<module>" and loops_around(root) and last == root.name:
                return True
        return False

    def is_made_from(self, other: Binding) -> bool:
        """Return whether every assignment to this variable reads the other."""
        if (found := enclosing(self.root.frame)) is None or self.root.name == other.root.name:
            return False
        scope = found[0].tree if self.root.is_global else found[1][0]
        made = [node for node in syntax.inside(scope) if isinstance(node, ast.Assign) and binds(node, self.root.name)]
        names = {root.name for root, path in other.data.ways if not _is_base(path)}
        return bool(made) and all(names & syntax.names_read(node.value) for node in made)

    @functools.cached_property
    def shuffles(self) -> list[tuple[Variable, ast.AST]]:
        """The statements that reorder it again and again, so that its first order is gone."""
        found = []
        for root, path in self.data.ways:
            if (around := enclosing(root.frame)) is None:
                continue
            if is_attribute := "." in path:  # a method may shuffle it
                methods = [one for name, same in around[0].functions.items() if name != "__init__" for one in same]
                scopes: list[ast.AST] = [*methods, *_loops(root.frame)[:1]]
            elif root.callers is None or any(map(_loops, root.callers)):
                scopes = around[1][:1]
            else:
                scopes = _loops(root.frame)[:1]
            nodes = (node for scope in scopes for node in syntax.inside(scope))
            found += [(root, node) for node in nodes if _order_of(node, path, is_attribute) is not None]
        return found

    def first_index(self, index: int) -> int | None:
        """Return the index that a row had before the data was shuffled, or None if that cannot be told."""
        value, length = self.data.value, self.data.length
        if not self.shuffles:
            return index
        if readers.is_pandas(value) and _is_permutation(labels := np.asarray(value.index), length):
            return None if (labels == np.arange(length)).all() else int(labels[index])
        root, node = self.shuffles[0]
        order, loops = _order_of(node, root.name, False), _loops(root.frame)
        loops = [loop for loop in loops if node in syntax.inside(loop)]
        is_once = len(self.shuffles) == 1 and root.callers is not None and not any(map(_loops, root.callers))
        if not is_once or not isinstance(order, ast.Name) or not all(_is_first_pass(it, root.frame) for it in loops):
            return None
        given: Any = variable(root.frame, order.id)
        if not (readers.is_array(given) or readers.is_list(given)):
            return None
        return int(given[index]) if loops and _is_permutation(readers.on_host(given), length) else None


def _is_base(path: str) -> bool:
    return path.endswith((".base", "._base"))


def _last_name(path: str) -> str:
    return path.rpartition(".")[2].partition("[")[0]


def _order_of(node: ast.AST, path: str, is_attribute: bool) -> ast.AST | None:
    """Return the `order` of `x = x[order]`, or the call that shuffles `x`, if this statement is one of those."""

    def is_it(part: ast.AST) -> bool:
        if is_attribute and isinstance(part, ast.Attribute):
            return path.endswith(f".{part.attr}")
        return isinstance(part, ast.expr) and ast.unparse(part) == path

    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        return call if syntax.name_of(call) == "shuffle" and any(map(is_it, call.args)) else None
    if not isinstance(node, ast.Assign) or not any(map(is_it, syntax.targets_of(node))):
        return None
    for part in ast.walk(node.value):
        if isinstance(part, ast.Subscript) and not isinstance(part.slice, ast.Slice | ast.Constant):
            indexed = part.value
            if is_it(
                indexed.value if isinstance(indexed, ast.Attribute) and indexed.attr in ("iloc", "loc") else indexed
            ):
                return part.slice
        elif isinstance(part, ast.Call) and _SHUFFLES & set(syntax.words(syntax.name_of(part))):
            return part if any(map(is_it, ast.walk(part))) else None
    return None


def _is_first_pass(loop: ast.AST, frame: FrameType) -> bool:
    """Return whether a loop over `range` is in its first pass."""
    if not isinstance(loop, ast.For) or not isinstance(loop.target, ast.Name):
        return False
    calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    if (call := next((call for call in calls if syntax.name_of(call) in ("range", "trange")), None)) is None:
        return False
    start = call.args[0] if len(call.args) > 1 else ast.Constant(0)
    return isinstance(start, ast.Constant) and variable(frame, loop.target.id) == start.value


def _is_permutation(values: np.ndarray, length: int) -> bool:
    return (
        values.shape == (length,) and values.dtype.kind in "iu" and bool((np.sort(values) == np.arange(length)).all())
    )
