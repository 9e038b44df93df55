"""Reads the user's program: the loops around a line, and the code that a statement can call.

It works on syntax trees, so comments never count. A name counts only for what it is bound to.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType

from firstfault import source
from firstfault.findings import Frame
from firstfault.handwritten.syntax import Comprehension, Function, Loop, Script, header_of, inside, script_of

_MOST_FILES = 300
_REPEATING_BUILTINS = ("map", "filter", "min", "max", "sorted")
Located = tuple[Script, ast.AST]


@dataclass
class Site:
    """One of the user's frames, with the statement that it is running."""

    script: Script
    statement: ast.stmt
    frame: Frame

    @property
    def scope(self) -> ast.AST:
        """The function or module that holds the statement."""
        return self.script.around(self.statement)[0]

    @property
    def loops(self) -> list[ast.AST]:
        """Return the loops of this scope that repeat the running call, innermost first."""
        header = [node for part in header_of(self.statement) for node in ast.walk(part)]
        inline = [node for node in header if self._repeats(node)]
        whole = [self.statement] if isinstance(self.statement, ast.While) else []
        return [*inline, *whole, *loops_around(self.script, self.statement)]

    def _repeats(self, node: ast.AST) -> bool:
        if isinstance(node, Comprehension):
            here = self.frame.line, node.col_offset if self.frame.column is None else self.frame.column
            return (node.lineno, node.col_offset) <= here <= (node.end_lineno or 0, node.end_col_offset or 0)
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in _REPEATING_BUILTINS):
            return False
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        return any(isinstance(each, ast.Lambda) or getattr(each, "id", None) in self.script.functions for each in given)


def loops_around(script: Script, node: ast.AST) -> list[ast.AST]:
    """Return the `for` and `while` loops whose body holds this node, innermost first."""
    chain = script.around(node)
    pairs = zip(chain, chain[1:], strict=False)  # noqa: RUF007
    loops: list[ast.AST] = [outer for outer, inner in pairs if isinstance(outer, Loop) and inner in outer.body]
    return loops[::-1]


def sites_of(stack: Iterable[Frame]) -> list[Site]:
    """Return the frames of the user's code that have source, innermost first."""
    sites = []
    for frame in stack:
        script = script_of(frame.file) if source.is_users(frame.file) else None
        if script is not None and (statement := script.statement_at(frame.line)) is not None:
            sites.append(Site(script, statement, frame))
    return sites


def loops_of(stack: Iterable[Frame]) -> list[ast.AST]:
    """Return every loop of the user's that is running on this stack, innermost first."""
    return [loop for site in sites_of(stack) for loop in site.loops]


def imported_name(script: Script, node: ast.AST) -> str:
    """Return "numpy.isnan" for `np.isnan`, and "" for an expression that does not begin with an import."""
    if isinstance(node, ast.Attribute):
        owner = imported_name(script, node.value)
        return owner and f"{owner}.{node.attr}"
    return _imports(script).get(node.id, "") if isinstance(node, ast.Name) else ""


class Program:
    """Some of the user's files, in which calls are resolved by name."""

    def __init__(self, scripts: Iterable[Script]) -> None:
        self.scripts = list(dict.fromkeys(scripts))

    @classmethod
    def loaded(cls, sites: Iterable[Site]) -> Program:
        """Collect the files on the stack, the user's imported modules, and a notebook's earlier cells."""
        spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        files = [space.get("__file__") for space in spaces if type(space) is dict]
        defined = list(vars(sys.modules["__main__"]).values())
        files += [each.__code__.co_filename for each in defined if type(each) is FunctionType]
        own = [file for file in dict.fromkeys(files) if isinstance(file, str) and source.is_users(file)]
        return cls([*(site.script for site in sites), *filter(None, map(script_of, own[:_MOST_FILES]))])

    def definitions(self, script: Script, node: ast.AST) -> list[Located]:
        """Return the user's functions that a name or an attribute can stand for."""
        if imported := imported_name(script, node):
            return self._named(self.scripts, imported.rpartition(".")[2], method=False)
        if isinstance(node, ast.Attribute):
            return self._named(self.scripts, node.attr, method=True)
        if not isinstance(node, ast.Name) or not isinstance(node.ctx, ast.Load):
            return []
        return self._named([script], node.id, method=False) or self._named(self.scripts, node.id, method=False)

    def methods(self) -> Iterator[tuple[str, Located]]:
        """Yield every method of the user's classes, with its name."""
        for script in self.scripts:
            for (name, method), nodes in _definitions(script).items():
                yield from ((name, (script, node)) for node in nodes if method)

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

    @staticmethod
    def _named(scripts: Iterable[Script], name: str, *, method: bool) -> list[Located]:
        return [(script, node) for script in scripts for node in _definitions(script).get((name, method), ())]


@functools.lru_cache(maxsize=_MOST_FILES)
def _imports(script: Script) -> dict[str, str]:
    names = {}
    for node in script.parents:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module or ''}.{alias.name}" for alias in node.names}
    return names


@functools.lru_cache(maxsize=_MOST_FILES)
def _definitions(script: Script) -> dict[tuple[str, bool], list[ast.AST]]:
    """Index a file's functions by name, and by whether they are methods. A class's name stands for its `__init__`."""
    index: dict[tuple[str, bool], list[ast.AST]] = {}
    for node, parent in script.parents.items():
        if isinstance(node, Function) and isinstance(parent, ast.ClassDef):
            index.setdefault((parent.name, False) if node.name == "__init__" else (node.name, True), []).append(node)
        elif isinstance(node, Function):
            index.setdefault((node.name, False), []).append(node)
        elif isinstance(node, ast.Lambda) and isinstance(parent, ast.Assign):
            index.setdefault((getattr(parent.targets[0], "id", ""), False), []).append(node)
    return index
