"""Which variables hold the model, in a program with no framework to say so.

A model lasts from one iteration to the next. In a federation it has a model's name, or else each iteration computes
it from itself. Elsewhere it must do both, or the state of any simulation or solver would pass for one.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from firstfault import _native
from firstfault.adapters.numpy.statements import REPAIRS, TESTS, attributes_of
from firstfault.handwritten import shapes, syntax, trials
from firstfault.handwritten.names import is_metric_name, is_model_name
from firstfault.handwritten.syntax import Script

_MOST_DEPTH = 3


class Variables:
    """Those of one function or module."""

    def __init__(self, script: Script, scope: ast.AST) -> None:
        statements = [each for each in syntax.inside(scope) if isinstance(each, ast.stmt)]
        self.has_loop = any(isinstance(each, syntax.Loop) for each in statements)
        self._flows: dict[str, set[str]] = {}
        self._born: dict[str, int] = {}  # in how many loops it is first bound
        self._changed: dict[str, int] = {}  # in how many, at most, it is changed
        self._rebound: set[str] = set()  # as a whole, in a loop
        self._tolerated: set[str] = set()
        self._appended: set[str] = set()
        self._used: set[str] = set()  # by a statement that keeps its result
        self._names: set[str] = set()
        self._updated: set[str] = set()  # from itself, by one statement in a loop
        self._backed_up: set[str] = set()  # as the best so far
        self._stepped: set[str] = set()  # by a statement that trains
        self._handed: set[str] = set()  # to such a statement
        self._federated = shapes.is_federation(script)
        for statement in statements:
            loops = [each for each in script.around(statement) if isinstance(each, syntax.Loop)]
            self._add(statement, len(loops))
            if loops and not isinstance(statement, syntax.Loop) and shapes.trains(script, statement):
                self._stepped.update(map(syntax.root_of, syntax.targets_of(statement)))
                chosen = (each.iter for each in ast.walk(statement) if isinstance(each, ast.comprehension))
                self._handed |= _given_to(statement).difference(*map(_names_in, chosen))
            self._tolerated |= _filtered_by(script, statement)
        self._lasting = self._born_at(0)
        if not any(map(self.is_changed, self._models())) and any(map(trials.is_over_seeds, statements)):
            self._lasting += [name for name in self._born_at(1) if self._changed.get(name, 0) > 1]
        restarted = trials.restarted_in(script, scope)
        self._lasting = [name for name in self._lasting if name not in restarted]
        if not self._federated:
            trained = (self._stepped | self.reach(self._stepped)) & self._updated - self._backed_up
            self._lasting = [name for name in self._lasting if name in trained and name != "b"]  # as in Ax = b
        self._whole = self._models()
        if self._federated:  # beside what the clients train, `weights` or `beta` is the server's bookkeeping
            self._whole = [name for name in self._whole if name in self._handed & self._rebound] or self._whole

    def is_changed(self, name: str) -> bool:
        return name in self._changed

    def is_trained(self, name: str) -> bool:
        return bool(self._changed.get(name))

    def unchanged_in_loops(self) -> list[str]:
        return [name for name in self.names() if not self._changed.get(name) and name not in self._whole]

    def reach(self, names: Iterable[str]) -> set[str]:
        """The variables that are computed from these, by statements that do not look for NaN."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            fresh = self._flows.get(waiting.pop(), set()) - found
            found |= fresh
            waiting += fresh
        return found

    def names(self) -> list[str]:
        return sorted(self._names)

    def models(self, value_of: Callable[[str], Any]) -> Iterator[tuple[str, str, Any]]:
        """The variable, the name to show, and the array or the collection of arrays."""
        for name in self._lasting:
            if name not in self._tolerated and not is_metric_name(name) and not self._is_log(name):
                for label, value in _parts(name, value_of(name), name in self._whole, _MOST_DEPTH):
                    yield name, label, value

    def bad_models(self, value_of: Callable[[str], Any]) -> Iterator[tuple[str, str, list[Any]]]:
        for name, label, value in self.models(value_of):
            named = label != name or is_model_name(name)
            bad = [each for each, stats in _native.bad_values_in(value) if stats.count > 1 or named]
            if bad:
                yield name, label, bad

    def _is_log(self, name: str) -> bool:
        """It only grows, and nothing is computed from it."""
        return name in self._appended and name not in self._rebound and name not in self._used

    def _born_at(self, depth: int) -> list[str]:
        return [name for name in self.names() if self._born.get(name, 0) == depth]

    def _models(self) -> list[str]:
        named = [name for name in self._lasting if is_model_name(name)]
        if not self._federated or any(self._changed.get(name) for name in named):
            return named
        others = (name for name in self._lasting if self._changed.get(name) and not is_metric_name(name))
        cycles = [name for name in others if name in self.reach(self._flows.get(name, set()) - {name})]
        # What is changed only in parts may be a store of the clients' last updates.
        return named + ([name for name in cycles if name in self._rebound] or cycles)

    def _add(self, statement: ast.stmt, depth: int) -> None:
        nodes = [each for part in syntax.header_of(statement) for each in ast.walk(part)]
        targets = syntax.targets_of(statement)
        written = {syntax.root_of(each) for each in targets} - {""}
        read = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        bound = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        read -= bound - written  # a comprehension's own
        self._names |= read | written
        in_place = isinstance(statement, ast.AugAssign)
        for name in read | (written if in_place else set()):
            self._born.setdefault(name, 0)  # a global, an argument, or from an earlier cell of a notebook
        for name in written:
            self._born.setdefault(name, depth)
            self._changed[name] = max(depth, self._changed.get(name, 0))
        if depth:
            self._updated |= written if in_place else written & _given_to(statement)
        if depth and any("best" in syntax.words(syntax.name_of(each)) for each in targets):
            self._backed_up |= read
        if depth and not isinstance(statement, ast.For | ast.Expr):
            self._rebound |= {each.id for each in targets if isinstance(each, ast.Name)}
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        if not isinstance(statement, ast.Expr):
            self._used |= read
        elif depth and syntax.name_of(statement.value) in ("append", "extend"):
            self._appended |= {each.id for each in targets if isinstance(each, ast.Name)}
        repairs = [each for each in calls if (name := syntax.name_of(each)) in REPAIRS or name.startswith("nan")]
        for call in repairs:
            given = call.args if syntax.name_of(call) != "where" else ()
            self._tolerated |= {each.id for each in given if isinstance(each, ast.Name)} - written
        if not repairs and TESTS.isdisjoint(map(syntax.name_of, calls)):
            for name in read:
                self._flows.setdefault(name, set()).update(written)


variables_of = functools.lru_cache(maxsize=256)(Variables)


def _given_to(statement: ast.stmt) -> set[str]:
    return _names_in(value) if (value := getattr(statement, "value", None)) else set()


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _filtered_by(script: Script, statement: ast.stmt) -> set[str]:
    """As by `x[np.isfinite(x)]`: the program expects some of their values to be bad, and picks the others."""
    found: set[str] = set()
    for call in (each for part in syntax.header_of(statement) for each in ast.walk(part)):
        if isinstance(call, ast.Call) and syntax.name_of(call.func) in TESTS:
            user = script.parents[call]
            while isinstance(user, ast.UnaryOp | ast.BinOp | ast.Tuple):
                user = script.parents[user]
            if isinstance(user, ast.Subscript | ast.Assign):
                found |= {each.id for each in call.args if isinstance(each, ast.Name)}
    return found.difference(map(syntax.root_of, syntax.targets_of(statement)))


def _parts(label: str, value: Any, is_model: bool, depth: int) -> Iterator[tuple[str, Any]]:
    """A server holds its model beside other things, and a model may hold its own history."""
    if type(value) is dict and depth:
        children = {f"{label}[{key!r}]": (str(key), each) for key, each in list(value.items())[:256]}
    elif depth and not isinstance(value, type) and type(value).__name__ not in ("module", "function", "Tensor"):
        children = {f"{label}.{key}": (key, each) for key, each in list(attributes_of(value).items())}
    else:
        children = {}
    if type(value) is not dict or not is_model_name(label.rpartition(".")[2]):
        children = {inner: child for inner, child in children.items() if is_model_name(child[0])} or children
    if not children and is_model:
        yield label, value
    for inner, (key, each) in children.items():
        if not is_metric_name(key):
            is_part = is_model or (is_model_name(key) and (type(value) is not dict or "server" in label))
            yield from _parts(inner, each, is_part, depth - 1)
