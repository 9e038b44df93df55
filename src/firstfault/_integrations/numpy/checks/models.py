"""Finds the variables of a running function that hold the model, in a program with no framework to say so.

A model is trained, as `handwritten.learning` finds, and lasts from one iteration to the next. No name is read.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._diagnosis.handwritten import syntax, trials
from firstfault._diagnosis.handwritten.flows import Variable, reach
from firstfault._diagnosis.handwritten.learning import Learning, learning_in
from firstfault._diagnosis.handwritten.statements import REPAIRS, TESTS, attributes_of
from firstfault._diagnosis.handwritten.syntax import Script

_MOST_DEPTH = 3


@dataclass
class Model:
    """Holds an array or a collection of arrays that the program trains."""

    name: str  # of the variable through which it is reached
    label: str  # such as `server.weights`
    value: Any
    is_federated: bool
    is_fitted: bool  # to data. Otherwise it may be the state of a solver or a simulation
    can_roll_back: bool


class Variables:
    """Holds what the source says of the variables of one function or module."""

    def __init__(self, script: Script, scope: ast.AST) -> None:
        statements = [node for node in syntax.inside(scope) if isinstance(node, ast.stmt)]
        self.has_loop = any(isinstance(node, syntax.Loop) for node in statements)
        self._script, self._scope, self._learning = script, scope, learning_in(script)
        self._flows: dict[str, set[str]] = {}
        self._bound_in: dict[str, int] = {}  # in how many loops it is first bound
        self._changed: dict[str, int] = {}  # in how many, at most, it is changed
        self._rebound: set[str] = set()  # as a whole, in a loop
        self._tolerated: set[str] = set()
        self._appended: set[str] = set()
        for statement in statements:
            self._add(statement, sum(isinstance(node, syntax.Loop) for node in script.around(statement)))
            self._tolerated |= _filtered_by(script, statement)
        self.names = sorted(self._bound_in)  # of every variable that is read or written
        self._lasting = self._first_bound_in(0)
        if not any(map(self._changed.get, self._trained())) and any(map(self._learning.is_repetition, statements)):
            self._lasting += self._first_bound_in(1)
        passed_over = trials.restarted_in(script, scope) | self._tolerated | (self._appended - self._rebound)
        self._lasting = [name for name in self._lasting if name not in passed_over]
        # Beside a model that is replaced as a whole, one that is changed in parts is a store of the clients' own.
        trained = self._trained()
        whole = [name for name in trained if name in self._rebound and self._variable(name) in self._learning.federated]
        self._models = whole or trained

    @property
    def runs_rounds(self) -> bool:
        """Return whether this is the server of a federation."""
        learning, callers = self._learning, self._learning.flows.callers[self._scope]
        fields = any(variable.scope is None for variable in learning.federated if learning.is_trained(variable))
        has_model = any(self._variable(name) in learning.federated for name in self._models)
        is_only_caller = len(callers) < 2 and not any(any(learning.flows.loops_around(call)) for call in callers)
        return self.has_loop and (has_model or (fields and is_only_caller))

    def unchanged_in_loops(self) -> list[str]:
        """Return the variables that no loop changes, such as the data."""
        return [name for name in self.names if not self._changed.get(name) and name not in self._models]

    def reach(self, names: Iterable[str]) -> set[str]:
        """Return the variables that are computed from these, by statements that do not look for NaN."""
        return reach(self._flows, names)

    def models(self, value_of: Callable[[str], Any]) -> Iterator[Model]:
        """Yield the models, with the values that `value_of` gives their variables."""
        for name in self._lasting:
            value = value_of(name)
            parts = list(_trained_parts(self._learning, name, name, value, _MOST_DEPTH))
            yield from parts
            if name in self._models and not parts:
                yield from _model(self._learning, self._variable(name), name, name, value)

    def bad_models(self, value_of: Callable[[str], Any]) -> Iterator[tuple[Model, list[Any]]]:
        """Yield each model that has bad arrays, with those arrays."""
        for model in self.models(value_of):
            # Without data, some values may fail by design, as in Newton's method from many starts.
            is_strict, bad = model.is_fitted or model.is_federated, _native.bad_values_in(model.value)
            if values := [value for value, stats in bad if is_strict or stats.nan == stats.count > 1]:
                yield model, values

    def _variable(self, name: str) -> Variable:
        return self._learning.flows.variable(name, self._scope)

    def _trained(self) -> list[str]:
        """Return the trained variables. Beside a model that clients step, what else they get is bookkeeping."""
        stepped = [name for name in self._lasting if self._variable(name) in self._learning.stepped]
        return stepped or [name for name in self._lasting if self._variable(name) in self._learning.handed_out]

    def _first_bound_in(self, depth: int) -> list[str]:
        return [name for name in self.names if self._bound_in.get(name, 0) == depth]

    def _add(self, statement: ast.stmt, depth: int) -> None:
        nodes = [node for part in syntax.header_of(statement) for node in ast.walk(part)]
        targets = syntax.targets_of(statement)
        written = {syntax.root_of(target) for target in targets} - {""}
        read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        read -= bound - written  # a comprehension's own
        in_place = isinstance(statement, ast.AugAssign)
        for name in read | (written if in_place else set()):
            self._bound_in.setdefault(name, 0)  # a global, an argument, or from an earlier cell of a notebook
        for name in written:
            self._bound_in.setdefault(name, depth)
            self._changed[name] = max(depth, self._changed.get(name, 0))
        if depth and not isinstance(statement, ast.For | ast.Expr):
            self._rebound |= {target.id for target in targets if isinstance(target, ast.Name)}
        calls = {node: self._script.library_name(node) for node in nodes if isinstance(node, ast.Call)}
        if depth and isinstance(statement, ast.Expr) and not {"append", "extend"}.isdisjoint(calls.values()):
            self._appended |= {target.id for target in targets if isinstance(target, ast.Name)}
        for call in (call for call, name in calls.items() if name in REPAIRS and name != "where"):
            self._tolerated |= {arg.id for arg in call.args if isinstance(arg, ast.Name)} - written
        if (TESTS | REPAIRS).isdisjoint(calls.values()):
            for name in read:
                self._flows.setdefault(name, set()).update(written)


variables_of = functools.lru_cache(maxsize=256)(Variables)


def _filtered_by(script: Script, statement: ast.stmt) -> set[str]:
    """Return the variables whose finite values a statement picks, as `x[np.isfinite(x)]` does."""
    found: set[str] = set()
    for call in (node for part in syntax.header_of(statement) for node in ast.walk(part)):
        if isinstance(call, ast.Call) and script.library_name(call) in TESTS:
            user = script.parents[call]
            while isinstance(user, ast.UnaryOp | ast.BinOp | ast.Tuple):
                user = script.parents[user]
            if isinstance(user, ast.Subscript | ast.Assign):
                found |= {arg.id for arg in call.args if isinstance(arg, ast.Name)}
    return found.difference(map(syntax.root_of, syntax.targets_of(statement)))


def _model(learning: Learning, variable: Variable, name: str, label: str, value: Any) -> Iterator[Model]:
    """Yield nothing if the program keeps a good version of it aside."""
    if variable not in learning.backed_up:
        kinds = variable in learning.federated, variable in learning.fitted
        yield Model(name, label, value, *kinds, variable in learning.rolled_back)


def _trained_parts(learning: Learning, name: str, label: str, value: Any, depth: int) -> Iterator[Model]:
    """Yield the trained attributes or keys of a value, as a server holds its model beside other things."""
    if not depth or isinstance(value, type) or type(value).__name__ in ("module", "function", "Tensor"):
        return
    if type(value) is dict:
        children = [(f"{label}[{key!r}]", key, part) for key, part in list(value.items())[:256] if type(key) is str]
    else:
        children = [(f"{label}.{key}", key, part) for key, part in list(attributes_of(value).items())]
    script = syntax.script_of_module(type(value).__module__) if children else None  # a class trains in its own file
    readings = [learning] if script is None else [learning, learning_in(script)]
    for inner, key, part in children:
        field = Variable(None, key)
        parts = list(_trained_parts(readings[-1], name, inner, part, depth - 1))
        yield from parts
        if not parts and (reading := next((known for known in readings if known.is_trained(field)), None)):
            yield from _model(reading, field, name, inner, part)
