"""Reads the user's program: the loops around a line, and the code that a statement can call.

It works on syntax trees, so comments never count. A name counts only for what it is bound to.
"""

from __future__ import annotations

import ast
import builtins
import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType

from firstfault._base import source
from firstfault._base.findings import Frame
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.syntax import Comprehension, Function, Loop, Scope, Script, header_of, inside

_MOST_FILES = 300
_REPEATING_BUILTINS = ("map", "filter", "min", "max", "sorted")
Located = tuple[Script, ast.AST]
# Loops are compared by identity, so a file must keep its tree.
script_of = functools.cache(syntax.script_of)


@dataclass
class Site:
    """Holds one of the user's frames, with the statement that it is running."""

    script: Script
    statement: ast.stmt
    frame: Frame

    @property
    def scope(self) -> ast.AST:
        """Return the function or module that holds the statement."""
        return self.script.around(self.statement)[0]

    @property
    def is_lambda(self) -> bool:
        """Return whether the frame is a lambda's, which the code around it has only defined."""
        return self.frame.function == "<lambda>"

    @functools.cached_property
    def catcher(self) -> ast.AST | None:
        """Return the statement around this one that catches `firstfault.Fault`. A stop ends the program there."""
        for outer in reversed(self.script.around(self.statement)):
            parts = [handler.type for handler in getattr(outer, "handlers", ())] + list(getattr(outer, "items", ()))
            names = (imported_name(self.script, node) for part in parts if part for node in ast.walk(part))
            if "firstfault.Fault" in names:
                return outer
        return None

    @property
    def loops(self) -> list[ast.AST]:
        """Return the loops of this scope that repeat the running call, innermost first."""
        header = [node for part in header_of(self.statement) for node in ast.walk(part)]
        inline = [node for node in header if self._repeats(node)]
        if self.is_lambda:
            return inline
        whole = [self.statement] if isinstance(self.statement, ast.While) else []
        loops = [*inline, *whole, *loops_around(self.script, self.statement)]
        return [loop for loop in loops if self.catcher is None or self.catcher in self.script.around(loop)]

    def _repeats(self, node: ast.AST) -> bool:
        if isinstance(node, Comprehension):
            here = self.frame.line, node.col_offset if self.frame.column is None else self.frame.column
            return (node.lineno, node.col_offset) <= here <= (node.end_lineno or 0, node.end_col_offset or 0)
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in _REPEATING_BUILTINS):
            return False
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        return any(
            isinstance(value, ast.Lambda) or getattr(value, "id", None) in self.script.functions for value in given
        )


def loops_around(script: Script, node: ast.AST) -> list[ast.AST]:
    """Return the `for` and `while` loops whose body holds this node, innermost first."""
    chain = script.around(node)
    pairs = zip(chain, chain[1:], strict=False)  # noqa: RUF007
    loops: list[ast.AST] = [outer for outer, inner in pairs if isinstance(outer, Loop) and inner in outer.body]
    return loops[::-1]


def sites_of(stack: Iterable[Frame]) -> list[Site]:
    """Return the frames of the user's code that have source, innermost first, as far as one that catches a stop."""
    sites = []
    for frame in stack:
        script = script_of(frame.file) if source.is_users(frame.file) else None
        if script is not None and (statement := script.statement_at(frame.line)) is not None:
            sites.append(Site(script, _innermost(statement, frame), frame))
            if sites[-1].catcher is not None:
                break
    return sites


def _innermost(statement: ast.stmt, frame: Frame) -> ast.stmt:
    """Return the running statement of a line that holds several, as `for x in data: step(x)` does."""
    column = sys.maxsize if frame.column is None else frame.column
    begun = [
        inner for inner in getattr(statement, "body", ()) if (inner.lineno, inner.col_offset) <= (frame.line, column)
    ]
    return _innermost(begun[-1], frame) if begun else statement


def loops_of(stack: Iterable[Frame]) -> list[ast.AST]:
    """Return every loop of the user's that is running on this stack, innermost first."""
    return [loop for site in sites_of(stack) for loop in site.loops]


def share_a_loop(one: list[Frame], other: list[Frame]) -> bool:
    """Return whether two stacks are in the same outermost loop, or at the same line if they are in none."""
    if any(outermost := [loops_of(one)[-1:], loops_of(other)[-1:]]):
        return outermost[0] == outermost[1]
    return [site.statement for site in sites_of(one)[:1]] == [site.statement for site in sites_of(other)[:1]]


def imported_name(script: Script, node: ast.AST) -> str:
    """Return "numpy.isnan" for `np.isnan`, and "" for an expression that does not begin with an import."""
    if isinstance(node, ast.Attribute):
        owner = imported_name(script, node.value)
        return owner and f"{owner}.{node.attr}"
    return _imports(script).get(node.id, "") if isinstance(node, ast.Name) else ""


class Program:
    """Resolves the calls in some of the user's files by what their names are bound to.

    A method can be called only if its class is named in the code that `scopes` reach.
    """

    def __init__(self, scripts: Iterable[Script], scopes: Iterable[Located] = ()) -> None:
        self.scripts = list(dict.fromkeys(scripts))
        self._classes: dict[ast.AST, Script] = {}
        self._imported: dict[str, list[Located]] = {}
        scopes = list(scopes)
        for script, scope in scopes:
            if isinstance(owner := script.parents.get(scope), ast.ClassDef):
                self._classes[owner] = script
        # A module's own statements have run too, and may have made the objects that its functions use.
        roots, known = [*scopes, *((script, script.tree) for script, _ in scopes)], -1
        while known < (known := len(self._classes)):
            for script, node in self.reached([*roots, *(found for _, found in self.methods())]):
                named = (found for found in self._bound(script, node) if isinstance(found[1], ast.ClassDef))
                self._classes.update((owner, home) for home, owner in named)
            roots += [(home, base) for owner, home in self._classes.items() for base in getattr(owner, "bases", ())]

    @classmethod
    def loaded(cls, sites: list[Site]) -> Program:
        """Collect the files on the stack and a notebook's earlier cells. Imports are followed from there."""
        defined = list(vars(sys.modules["__main__"]).values())
        files = dict.fromkeys(value.__code__.co_filename for value in defined if type(value) is FunctionType)
        scripts = [*(site.script for site in sites), *filter(None, map(script_of, filter(source.is_users, files)))]
        return _program(tuple(scripts), tuple((site.script, site.scope) for site in sites))

    def definitions(self, script: Script, node: ast.AST) -> list[Located]:
        """Return the user's functions that a name or an attribute can stand for. A class stands for its `__init__`."""
        if isinstance(node, ast.Attribute) and not imported_name(script, node):
            return [found for name, found in self.methods() if name == node.attr]
        functions: list[Located] = []
        for home, bound in self._bound(script, node):
            own = (
                [member for member in bound.body if _name(member) == "__init__"]
                if isinstance(bound, ast.ClassDef)
                else None
            )
            functions += [(home, function) for function in ([bound] if own is None else own)]
        return functions

    def methods(self) -> list[tuple[str, Located]]:
        """Return the methods of the classes that the program uses, with their names."""
        bodies = ((home, getattr(owner, "body", ())) for owner, home in self._classes.items())
        return [(node.name, (home, node)) for home, body in bodies for node in body if isinstance(node, Function)]

    def reached(self, roots: Iterable[Located], without: Iterable[ast.AST] = ()) -> Iterator[Located]:
        """Yield the nodes of these statements or functions, and of every function of the user's that they can call."""
        pending, seen = list(roots), set(without)
        while pending:
            script, root = pending.pop()
            for node in (root, *inside(root)):
                yield script, node
                called = [found for found in self.definitions(script, node) if found[1] not in seen]
                seen.update(function for _, function in called)
                pending += called

    def _bound(self, script: Script, node: ast.AST) -> list[Located]:
        """Return the functions and classes that a name is bound to: in a scope around it, by an import or by a cell."""
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            scope = script.parents.get(node)
            while scope is not None and node.id not in _bindings(script).get(scope, ()):
                scope = script.parents.get(scope)
            if scope is not None and (bound := _bindings(script)[scope][node.id]):
                return [(script, definition) for definition in bound]
            if scope is None and not imported_name(script, node) and not hasattr(builtins, node.id):
                return _defined_in(self.scripts, node.id)  # by an earlier cell, or by `import *`
        if not (name := imported_name(script, node)):
            return []
        if name not in self._imported:
            self._imported[name] = _defined_in(_homes_of(name), name.rpartition(".")[2])
        return self._imported[name]


def _defined_in(scripts: Iterable[Script], name: str) -> list[Located]:
    return [(home, node) for home in scripts for node in _bindings(home).get(home.tree, {}).get(name, ())]


def _homes_of(dotted: str) -> list[Script]:
    """Return the user's files in which an imported name may be defined: its module's, or where that has it from."""
    owner, _, name = dotted.rpartition(".")
    names = [module for module in list(sys.modules) if module.endswith(owner)] if owner.startswith(".") else [owner]
    files = []
    for space in (getattr(sys.modules.get(module), "__dict__", {}) for module in names):
        value = space.get(name)
        origin = value.__module__ if issubclass(type(value), FunctionType | type) else ""
        files += [space.get("__file__"), getattr(sys.modules.get(origin), "__dict__", {}).get("__file__")]
    own = (file for file in dict.fromkeys(files) if isinstance(file, str) and source.is_users(file))
    return list(filter(None, map(script_of, own)))


@functools.lru_cache(maxsize=8)
def _program(scripts: tuple[Script, ...], scopes: tuple[Located, ...]) -> Program:
    return Program(scripts, scopes)


def _name(node: ast.AST) -> str:
    return getattr(node, "name", None) or ""


@functools.lru_cache(maxsize=_MOST_FILES)
def _imports(script: Script) -> dict[str, str]:
    names = {}
    for node in script.parents:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            owner = ("." if node.level and node.module else "") + (node.module or "")  # a relative one has a dot
            names |= {alias.asname or alias.name: f"{owner}.{alias.name}" for alias in node.names}
    return names


@functools.lru_cache(maxsize=_MOST_FILES)
def _bindings(script: Script) -> dict[ast.AST, dict[str, list[ast.AST]]]:
    """Return the names that each function or module binds, with the functions and classes that they stand for."""
    index: dict[ast.AST, dict[str, list[ast.AST]]] = {}
    for node, parent in script.parents.items():
        defined: list[ast.AST] = []
        if isinstance(node, Function | ast.ClassDef) and not isinstance(parent, ast.ClassDef):
            name, defined = node.name, [node]
        elif isinstance(node, ast.arg):
            name = node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            name, value = node.id, getattr(parent, "value", None)
            defined = [value] if isinstance(value, ast.Lambda) else []
        else:
            continue
        while not isinstance(parent, Scope | ast.Lambda):
            parent = script.parents[parent]
        index.setdefault(parent, {}).setdefault(name, []).extend(defined)
    return index
