"""Builds the graph of which variable of a file is computed from which.

Names only identify a variable, and their words are never read. The graph ignores the order of statements, and takes all
attributes or string keys that are spelt alike for one variable.
"""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.syntax import Comprehension, Function, Loop, Script

_COPYING_METHODS = {"copy", "astype", "flatten", "tolist"}
_COPYING_FUNCTIONS = {"array", "copy", "deepcopy", "list", "tuple", "dict"}
_VIEWING_METHODS = {"ravel", "reshape", "items", "values"}
_VIEWING_FUNCTIONS = {"asarray", "reversed"}
_SEEDERS = {"seed", "default_rng", "RandomState", "Random", "SeedSequence", "PCG64"}


class Variable(NamedTuple):
    """Identifies a variable by its scope and its name."""

    scope: ast.AST | None  # None for an attribute or a string key
    name: str  # empty for what a function returns


SEED = Variable(None, "")  # of every random generator
Node = TypeVar("Node")


@dataclass
class Effect:
    """Holds what one statement reads and writes."""

    statement: ast.stmt
    nodes: list[ast.AST]
    reads: set[Variable]
    writes: set[Variable]


def reach(edges: Mapping[Node, set[Node]], starts: Iterable[Node]) -> set[Node]:
    """Return the variables that one or more edges lead to."""
    found: set[Node] = set()
    waiting = list(starts)
    while waiting:
        fresh = edges.get(waiting.pop(), set()) - found
        found |= fresh
        waiting += fresh
    return found


class Flows:
    """Holds the graph of one file's variables, with each statement's effect and each function's callers."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.feeds: dict[Variable, set[Variable]] = collections.defaultdict(set)
        self.fed_by: dict[Variable, set[Variable]] = collections.defaultdict(set)
        self.copy_of: dict[Variable, set[Variable]] = collections.defaultdict(set)
        self._view_of: dict[Variable, set[Variable]] = collections.defaultdict(set)
        self._names_bound_by = functools.cache(_names_bound_by)
        self.callers: dict[ast.AST, list[ast.AST]] = collections.defaultdict(list)  # the nodes that name a function
        self._changed_in_place: set[Variable] = set()
        statements = (node for node in ast.walk(script.tree) if isinstance(node, ast.stmt))
        self.effects = [self._add(node) for node in statements if not isinstance(node, Function | ast.ClassDef)]
        for variable in self._changed_in_place:
            self._link([variable], reach(self._view_of, [variable]))

    def cycle_of(self, variable: Variable) -> set[Variable]:
        """Return the variables that both come from this one and lead back to it."""
        return reach(self.feeds, [variable]) & reach(self.fed_by, [variable])

    def variable(self, name: str, at: ast.AST) -> Variable:
        """Return the variable that a name means at this node, or in this scope."""
        scope: ast.AST | None = at
        while scope is not None and name not in self._names_bound_by(scope):
            scope = self.script.parents.get(scope)
        return Variable(scope or self.script.tree, name)

    def place(self, node: ast.AST) -> Variable | None:
        """Return the variable of `a`, `a[i]`, `a.b` or `a["b"]`, and None for any other expression."""
        if isinstance(node, ast.Name):
            return self.variable(node.id, node)
        if (key := _key_of(node)) is not None:
            return Variable(None, key)
        return self.place(node.value) if isinstance(node, ast.Subscript | ast.Starred) else None

    def originals(self, node: ast.AST, *, copies: bool = True) -> set[Variable]:
        """Return the variables whose values an expression only selects, views or, if `copies`, copies."""
        if isinstance(node, ast.Call):
            name = self.script.library_name(node)
            is_method = isinstance(node.func, ast.Attribute) and syntax.root_of(node.func) not in self.script.imports
            if isinstance(node.func, ast.Attribute) and is_method:
                passes = name in _VIEWING_METHODS or (copies and name in _COPYING_METHODS)
                return self.originals(node.func.value, copies=copies) if passes else set()
            passes = name in _VIEWING_FUNCTIONS or (copies and name in _COPYING_FUNCTIONS)
            return self.originals(node.args[0], copies=copies) if passes and node.args else set()
        if isinstance(node, Comprehension):
            return self.originals(node.value if isinstance(node, ast.DictComp) else node.elt, copies=copies)
        return {variable} if (variable := self.place(node)) is not None else set()

    def reads(self, node: ast.AST) -> set[Variable]:
        """Return all that an expression reads, but for the seeds that it gives to random generators."""
        if isinstance(node, ast.Call) and self.script.library_name(node) in _SEEDERS:
            return set()
        found = {Variable(function, "") for function in self.script.functions_meant_by(node)}
        if isinstance(getattr(node, "ctx", None), ast.Load) and (variable := self.place(node)) is not None:
            found.add(variable)
        return found.union(*map(self.reads, ast.iter_child_nodes(node)))

    def loops_around(self, node: ast.AST) -> Iterator[ast.AST | None]:
        """Yield the loops that may run this node again, here or in a caller, and None for a caller in another file."""
        waiting, seen = [node], set()
        while waiting:
            *inner, scope = reversed(self.script.around(waiting.pop()))
            yield from (outer for outer in inner if isinstance(outer, Loop | Comprehension) or self.is_map(outer))
            if isinstance(scope, Function) and scope not in seen:
                seen.add(scope)
                waiting += self.callers[scope]
                yield from [] if self.callers[scope] else [None]

    def is_map(self, node: ast.AST) -> bool:
        """Return whether a node is a call of `map`, or of a pool's."""
        return isinstance(node, ast.Call) and self.script.library_name(node) in ("map", "starmap", "imap")

    def _add(self, statement: ast.stmt) -> Effect:
        parts = syntax.header_of(statement)
        nodes = [node for part in parts for node in ast.walk(part)]
        targets = [*syntax.targets_of(statement), *(node.target for node in nodes if isinstance(node, ast.NamedExpr))]
        targets = [target for target in targets if syntax.root_of(target) not in self.script.imports]
        writes = {variable for target in targets if (variable := self.place(target)) is not None}
        # An index says where a result goes, and not what it is.
        reads = set().union(*map(self.reads, [statement.value] if isinstance(statement, ast.Assign) else parts))
        if isinstance(statement, ast.Return):
            writes.add(Variable(self.script.around(statement)[0], ""))
        elif isinstance(statement, ast.AugAssign):
            reads |= writes
            self._changed_in_place |= writes
        for target in (target for target in targets if not isinstance(target, ast.Name)):
            self._link(filter(None, [self.place(target)]), self._holders(target))
            self._changed_in_place.update(filter(None, [self.place(target)]))
        self._link(reads, writes)
        for node in (statement, *nodes) if isinstance(statement, ast.For) else nodes:
            self._add_bindings(node)
        return Effect(statement, nodes, reads, writes)

    def _add_bindings(self, node: ast.AST) -> None:
        for function in self.script.functions_meant_by(node):
            self.callers[function].append(node)
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._bind(target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            self._bind(node.target, node.iter)
        elif isinstance(node, ast.Call) and self.script.library_name(node) in _SEEDERS:
            self._link(set().union(*map(self.reads, (*node.args, *node.keywords))), [SEED])
        elif isinstance(node, ast.Call):
            self._pass_arguments(node)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        name = self.script.library_name(value) if isinstance(value, ast.Call) else ""
        sources = value.args if isinstance(value, ast.Call) and name == "zip" else getattr(value, "elts", ())
        if not isinstance(target, ast.Tuple | ast.List):
            self._give(self.place(target), value)
        elif isinstance(value, ast.Call) and name == "enumerate" and value.args and len(target.elts) == 2:
            self._bind(target.elts[1], value.args[0])
        else:
            paired = sources if len(sources) == len(target.elts) else [value] * len(target.elts)
            for element, source in zip(target.elts, paired, strict=True):
                self._bind(element, source)

    def _pass_arguments(self, call: ast.Call) -> None:
        functions, given = self.script.functions_meant_by(call.func), call.args
        if not functions and given:  # as in `pool.submit(train, w)`
            functions, given = self.script.functions_meant_by(given[0]), given[1:]
        for function in functions:
            names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
            names = names[isinstance(self.script.parents[function], ast.ClassDef) and len(names) > len(given) :]
            keywords = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
            for name, value in (*zip(names, given, strict=False), *keywords):
                self._give(Variable(function, name), value)

    def _give(self, variable: Variable | None, value: ast.expr) -> None:
        if variable is not None:
            self._link(self.reads(value), [variable])
            self.copy_of[variable] |= self.originals(value)
            self._view_of[variable] |= self.originals(value, copies=False)

    def _holders(self, target: ast.expr) -> set[Variable]:
        found = set()
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
            found.add(self.place(target))
        return {variable for variable in found if variable is not None}

    def _link(self, sources: Iterable[Variable], targets: Iterable[Variable]) -> None:
        targets = list(targets)
        for source in sources:
            self.feeds[source].update(targets)
            for target in targets:
                self.fed_by[target].add(source)


def _key_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value or None
    return node.attr if isinstance(node, ast.Attribute) else None


def _names_bound_by(scope: ast.AST) -> set[str]:
    if isinstance(scope, Comprehension):
        return _stored(node for loop in scope.generators for node in ast.walk(loop.target))
    if not isinstance(scope, Function | ast.Lambda):
        return set()
    nodes = list(syntax.inside(scope))
    temporary = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    arguments = {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    return (arguments | _stored(node for node in nodes if node not in temporary)) - shared


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
