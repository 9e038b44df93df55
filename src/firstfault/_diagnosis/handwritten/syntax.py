"""Parses a file of the program's, and gets from a line to what surrounds it."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator

from firstfault._base import source

Loop = ast.For | ast.AsyncFor | ast.While
Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = ast.Module | Function

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Script:
    """Holds a file's syntax tree, indexed by parent, line, function and import."""

    def __init__(self, text: str) -> None:
        # Python would warn again of a bad escape, and a change of filters would make it repeat other warnings.
        self.tree = ast.parse(re.sub(r"\\(?=[^\n\r\\'\"])|(\\.)", lambda match: match[1] or "_", text))
        self.words = frozenset(words(text))
        self.parents: dict[ast.AST, ast.AST] = {}
        self.functions: dict[str, list[Function]] = {}
        self.imports: dict[str, tuple[str, str]] = {}  # by the name that is bound: the module, and the name in it
        self._classes: dict[str, ast.ClassDef] = {}
        self._assigned: set[str] = set()
        # All that is written on one line runs between two events of a tracer, so it counts as one statement.
        self.parts: dict[ast.stmt, list[ast.AST]] = {}
        self._by_line: dict[int, ast.stmt] = {}
        for node in ast.walk(self.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, Function):
                self.functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.stmt) and not isinstance(node, ast.ClassDef):
                self._add(node)
            self._note_binding(node)

    def functions_meant_by(self, node: ast.AST) -> list[Function]:
        """Return the functions or methods of this file to which a name or an attribute may refer."""
        if isinstance(node, ast.Name) and node.id in self._classes:
            return [init for init in self.functions.get("__init__", ()) if self.parents[init] is self._classes[node.id]]
        is_method = isinstance(node, ast.Attribute)
        if not isinstance(node, ast.Name | ast.Attribute) or root_of(node) in self.imports:
            return []
        named = self.functions.get(name_of(node), ())
        return [function for function in named if isinstance(self.parents[function], ast.ClassDef) is is_method]

    def library_name(self, call: ast.Call) -> str:
        """Return the name that a library gives to what is called, or "" if the name is of this file's choosing."""
        if isinstance(call.func, ast.Name) and call.func.id in self.imports:
            return self.imports[call.func.id][1]
        is_variable = isinstance(call.func, ast.Name) and call.func.id in self._assigned
        is_named = isinstance(call.func, ast.Name | ast.Attribute)
        return name_of(call.func) if is_named and not is_variable and not self.functions_meant_by(call.func) else ""

    def statement_at(self, line: int | None) -> ast.stmt | None:
        """Return the statement that a line belongs to."""
        return self._by_line.get(line or 0)

    def around(self, node: ast.AST) -> list[ast.AST]:
        """Return the nodes from a node's function, or the module, down to the node itself."""
        chain = [node]
        while not isinstance(chain[0], Scope):
            chain.insert(0, self.parents[chain[0]])
        return chain

    def block_of(self, node: ast.AST) -> list[ast.AST]:
        """Return the list of statements that holds this one."""
        blocks = (getattr(self.parents.get(node), name, None) for name in _BLOCKS)
        return next((block for block in blocks if isinstance(block, list) and node in block), [node])

    def _note_binding(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            self.imports |= {alias.asname or alias.name.partition(".")[0]: (alias.name, "") for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            self.imports |= {alias.asname or alias.name: (node.module or "", alias.name) for alias in node.names}
        elif isinstance(node, ast.ClassDef):
            self._classes[node.name] = node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self._assigned.add(node.id)

    def _add(self, statement: ast.stmt) -> None:
        parts = header_of(statement)
        first = self._by_line.get(statement.lineno, statement)
        self.parts.setdefault(first, []).extend(parts)
        ends = [getattr(node, "end_lineno", None) or 0 for part in parts for node in ast.walk(part)]
        for line in range(statement.lineno, max([statement.lineno, *ends]) + 1):
            self._by_line.setdefault(line, first)


def script_of(file: str) -> Script | None:
    """Parse a file. Return None if there is no source, as under `python -c`."""
    return _parsed("".join(linecache.getlines(file)))


def script_of_module(name: str) -> Script | None:
    """Return the script of a module that has been imported, if it is one of the user's."""
    scope = getattr(sys.modules.get(name), "__dict__", {})
    file = scope.get("__file__") or getattr(scope.get("__loader__"), "path", None)  # a script that has ended has none
    return script_of(file) if isinstance(file, str) and source.is_users(file) else None


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> Script | None:
    try:
        return Script(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def header_of(statement: ast.stmt) -> list[ast.AST]:
    """Return what runs when the statement's own lines do, without its body."""
    if not any(hasattr(statement, name) for name in _BLOCKS):
        return [statement]
    children = ast.iter_child_nodes(statement)
    return [child for child in children if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case)]


def inside(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node's descendants in the order of the source, without the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Function | ast.ClassDef):
            yield child
            yield from inside(child)


def words(name: str) -> list[str]:
    """Split a name into words: `numClients_2` has num and clients."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def name_of(node: ast.AST) -> str:
    """Return the last name in `a.b`, `a.b[i]` or `a.b()`."""
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else node.func
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def root_of(node: ast.AST) -> str:
    """Return the first name in `a.b[i]`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def names_in(node: ast.AST) -> set[str]:
    """Return the variables that a node reads or writes."""
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def names_read(node: ast.AST) -> set[str]:
    """Return the variables that a node reads."""
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


def words_in(node: ast.AST) -> set[str]:
    """Return the words of the variables and attributes in a node."""
    named = (part for part in (node, *inside(node)) if isinstance(part, ast.Name | ast.Attribute))
    return {word for part in named for word in words(name_of(part))}


def targets_of(node: ast.AST) -> list[ast.expr]:
    """Return what a statement assigns to, or adds an item to."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        return [node.value.func.value]
    if isinstance(node, ast.Assign):
        targets = list(node.targets)
    else:
        targets = [node.target] if isinstance(node, ast.AugAssign | ast.AnnAssign | ast.For) else []
    return [part for target in targets for part in _unpacked(target)]


def subtracts_product(node: ast.AugAssign | ast.BinOp) -> bool:
    """Return whether a node has the form of a training step, as in `w -= rate * g`."""
    step = node.value if isinstance(node, ast.AugAssign) else node.right
    is_product = isinstance(step, ast.BinOp) and isinstance(step.op, ast.Mult | ast.Div | ast.MatMult)
    return isinstance(node.op, ast.Sub) and is_product


def _unpacked(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _unpacked(part)
    else:
        yield target.value if isinstance(target, ast.Starred) else target
