"""Finds the variables of a file that are trained, from how they are computed and never from what they are called.

A trained variable is computed from itself again and again, in one of two ways: a step subtracts a product from it, or
it is handed to a function for each of several clients whose results are combined.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.flows import SEED, Effect, Flows, Variable, reach
from firstfault._diagnosis.handwritten.syntax import Comprehension, Loop, Script, names_in, subtracts_product

_PRODUCTS = {"dot", "matmul", "einsum", "tensordot", "inner", "outer", "solve", "lstsq", "fit", "partial_fit"}
_SOLVERS = {"solve", "lstsq"}
_REDUCTIONS = {"sum", "mean", "average", "median", "nansum", "nanmean", "nanmedian"}
_SAVERS = {"save", "savez", "savez_compressed", "savetxt", "dump"}
_DRAWS = {"uniform", "loguniform", "choice"}


class Learning:
    """Holds the variables that one file trains, by the way in which it trains them."""

    def __init__(self, script: Script) -> None:
        self.script, self.flows = script, Flows(script)
        self.stepped: set[Variable] = set()  # by a step, or copied to a variable that is
        self.fitted: set[Variable] = set()  # those of them whose step comes from a product with data
        self.handed_out: set[Variable] = set()  # to clients, whose results are combined into it
        self.federated: set[Variable] = set()  # all that lies on the way from such a variable back to itself
        self.stepping_scopes: set[ast.AST] = set()  # the functions that hold a step
        self._cycles: set[Variable] = set()
        for effect in self.flows.effects:
            for variable in self._stepped_by(effect):
                self._add_step(effect, variable)
            self._add_clients(effect)
        self._cycles |= self.federated
        self.rolled_back = set(filter(self._can_roll_back, self.stepped | self.handed_out))
        self.backed_up = {variable for effect in self.flows.effects for variable in self._backed_up_by(effect)}

    @property
    def trains(self) -> bool:
        """Return whether the file trains anything."""
        return bool(self.stepped or self.handed_out)

    def is_trained(self, variable: Variable | None) -> bool:
        """Return whether a variable is stepped, or handed to clients."""
        return variable in self.stepped or variable in self.handed_out

    def is_part_of_training(self, function: ast.AST) -> bool:
        """Tell whether a loop elsewhere goes on training what this function returns, as a server does a client's."""
        callers = self.flows.callers[function]
        is_repeated = any(loop is not None for caller in callers for loop in self.flows.loops_around(caller))
        return is_repeated and Variable(function, "") in self._cycles

    def _can_roll_back(self, variable: Variable) -> bool:
        """Tell whether the program, on some condition, gives this variable an earlier copy of itself."""
        flows = self.flows
        for effect in (effect for effect in flows.effects if variable in effect.writes):
            around = self.script.around(statement := effect.statement)
            if isinstance(statement, ast.Assign) and any(isinstance(node, ast.If | ast.Try) for node in around):
                values = getattr(statement.value, "elts", [statement.value])
                sources = {kept for value in values for kept in flows.originals(value)} - {variable}
                if not sources.isdisjoint(flows.cycle_of(variable)):
                    return True
        return False

    def is_repetition(self, loop: ast.AST) -> bool:
        """Tell whether a loop runs one experiment with several seeds, as opposed to searching over settings."""
        if not isinstance(loop, ast.For | ast.comprehension) or not isinstance(loop.target, ast.Name):
            return False
        affected = reach(self.flows.feeds, [self.flows.variable(loop.target.id, loop.target)])
        if not affected.isdisjoint(self._cycles):
            return False
        body = loop.body if isinstance(loop, ast.For) else [self.script.parents[loop]]
        parts = (part for top in body for part in (syntax.header_of(top) if isinstance(top, ast.stmt) else [top]))
        calls = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]
        if SEED in affected:
            return not any(self.script.library_name(call) in _DRAWS and len(call.args) < 3 for call in calls)
        own = [call for call in calls if self.script.library_name(call) not in ("print", "range", "append")]
        return bool(own) and all(isinstance(c.func, ast.Name) and self.script.functions_meant_by(c.func) for c in own)

    def _stepped_by(self, effect: Effect) -> Iterator[Variable]:
        flows = self.flows
        for node in effect.nodes:
            if isinstance(node, ast.AugAssign) and (
                isinstance(node.op, ast.Sub) or self._adds_step(node.op, node.value)
            ):
                yield from flows.originals(node.target)
            elif isinstance(node, ast.BinOp) and (subtracts_product(node) or self._adds_step(node.op, node.right)):
                yield from flows.originals(node.left)
            elif isinstance(node, ast.Call) and self.script.library_name(node) in _SOLVERS:
                yield from effect.writes
            elif isinstance(node, ast.Call) and self._is_imported_trainer(node):
                yield from (variable for argument in node.args for variable in flows.originals(argument))

    def _adds_step(self, operator: ast.operator, value: ast.expr) -> bool:
        """Return whether this adds a velocity, as in `w += v` after `v = 0.9 * v - rate * g`."""
        return isinstance(operator, ast.Add) and self.flows.place(value) in self._velocities

    @functools.cached_property
    def _velocities(self) -> set[Variable]:
        assigned = ((effect, getattr(effect.statement, "value", None)) for effect in self.flows.effects)
        steps = (effect for effect, value in assigned if isinstance(value, ast.BinOp) and subtracts_product(value))
        return {variable for effect in steps for variable in effect.writes & effect.reads}

    def _add_step(self, effect: Effect, variable: Variable) -> None:
        if not self._is_repeated(effect) or effect.writes.isdisjoint(cycle := self.flows.cycle_of(variable)):
            return
        trained = ({variable} | reach(self.flows.copy_of, [variable])) & cycle
        self.stepped |= trained
        self._cycles |= cycle
        self.stepping_scopes.add(self.script.around(effect.statement)[0])
        if any(self._multiplies_data(node) for effect in self._effects_on(cycle) for node in effect.nodes):
            self.fitted |= trained

    def _is_repeated(self, effect: Effect) -> bool:
        """Return whether a loop repeats a statement. One that only picks the column to work on does not."""
        targets = syntax.targets_of(effect.statement)
        indices = {name for target in targets if isinstance(target, ast.Subscript) for name in names_in(target.slice)}
        loops = self.flows.loops_around(effect.statement)
        return any(not isinstance(loop, ast.For) or indices.isdisjoint(names_in(loop.target)) for loop in loops)

    def _add_clients(self, effect: Effect) -> None:
        """Look for a statement that gathers, several times in each round, what is made of a trained variable."""
        statement, flows = effect.statement, self.flows
        calls = [node for node in effect.nodes if isinstance(node, ast.Call) and self._is_users_call(node)]
        is_collecting = isinstance(statement, ast.Expr | ast.AugAssign) or any(
            isinstance(target, ast.Subscript) for target in syntax.targets_of(statement)
        )
        sites: list[ast.AST] = [*calls] or ([statement] if is_collecting else [])
        for node in sites:
            around = self.script.around(node)
            fans_out = any(isinstance(outer, Comprehension) or flows.is_map(outer) for outer in around)
            if len(set(flows.loops_around(node))) < 2 or not (fans_out or isinstance(around[-2], Loop) or calls):
                continue
            given = [*node.args, *(word.value for word in node.keywords)] if isinstance(node, ast.Call) else []
            handed = {variable for argument in given for variable in flows.originals(argument)}
            for variable in handed or effect.writes - self.stepped:
                if variable not in self.federated and self._is_gathered(cycle := flows.cycle_of(variable)):
                    self.federated |= cycle
            self.handed_out |= (handed | reach(flows.copy_of, handed)) & self.federated

    def _is_gathered(self, cycle: set[Variable]) -> bool:
        """Tell whether several results on this cycle are collected, or added up, and then combined."""
        collects = combines = False
        for effect in self._effects_on(cycle):
            calls = [self.script.library_name(node) for node in effect.nodes if isinstance(node, ast.Call)]
            adds = isinstance(getattr(effect.statement, "op", None), ast.Add) and effect.writes.isdisjoint(self.stepped)
            fans_out = (node for node in effect.nodes if isinstance(node, Comprehension) or self.flows.is_map(node))
            calls_each = any(self._is_users_call(inner) for node in fans_out for inner in ast.walk(node))
            collects |= adds or calls_each or "append" in calls
            combines |= adds or not _REDUCTIONS.isdisjoint(calls) or any(map(self._multiplies_data, effect.nodes))
        return collects and combines

    def _backed_up_by(self, effect: Effect) -> set[Variable]:
        """Return the variables that a statement copies or saves if their results are good, as the best so far."""
        flows, statement = self.flows, effect.statement
        tests = [node.test for node in self.script.around(statement)[:-1] if isinstance(node, ast.If)]
        kept: set[Variable] = set()
        if tests and isinstance(statement, ast.Assign):
            values = getattr(statement.value, "elts", [statement.value])
            kept = {variable for value in values for variable in flows.originals(value)}
        elif tests and isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            kept = flows.reads(call) if self.script.library_name(call) in _SAVERS else set()
        tested = set().union(*map(flows.reads, tests)) if kept else set()
        trained = filter(self.is_trained, kept - effect.writes)
        return {variable for variable in trained if not tested.isdisjoint(reach(flows.feeds, [variable]))}

    def _effects_on(self, cycle: set[Variable]) -> Iterator[Effect]:
        return (effect for effect in self.flows.effects if effect.reads & cycle and effect.writes & cycle)

    def _multiplies_data(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.MatMult)
        name = self.script.library_name(node)
        sums_products = name in _REDUCTIONS and any(isinstance(inner, ast.Mult) for inner in ast.walk(node))
        return name in _PRODUCTS or sums_products or self._is_imported_trainer(node)

    def _is_users_call(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        own = any(map(self.script.functions_meant_by, (node.func, *node.args[:1])))
        return own or self._script_behind(node) is not None

    def _is_imported_trainer(self, call: ast.Call) -> bool:
        """Tell whether a function from another file of the user's takes steps, and multiplies matrices."""
        if (script := self._script_behind(call)) is None:
            return False
        name = self.script.library_name(call)
        nodes = [node for function in script.functions.get(name, ()) for node in ast.walk(function)]
        steps = (node for node in nodes if isinstance(node, ast.AugAssign | ast.BinOp))
        return any(map(subtracts_product, steps)) and any(isinstance(n, ast.MatMult) for n in ast.walk(script.tree))

    def _script_behind(self, call: ast.Call) -> Script | None:
        module, name = self.script.imports.get(syntax.root_of(call.func), ("", ""))
        return syntax.script_of_module(f"{module}.{name}") or syntax.script_of_module(module)


learning_in = functools.lru_cache(maxsize=32)(Learning)
