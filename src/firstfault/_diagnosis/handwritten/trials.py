"""Recognises a training that is one of several attempts. Some settings of a search are expected to diverge."""

from __future__ import annotations

import ast

from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.learning import learning_in
from firstfault._diagnosis.handwritten.syntax import Comprehension, Loop, Script


def is_only_attempt(script: Script, statement: ast.stmt, function: str) -> bool:
    """Return whether this statement calls the function itself, once, and with nothing to fall back on."""
    around = script.around(statement)
    nodes = [node for part in script.parts[statement] for node in ast.walk(part)]
    loops: list[ast.AST] = [node for node in around if isinstance(node, Loop)]
    loops += [loop for node in nodes if isinstance(node, Comprehension) for loop in node.generators]
    if not all(map(learning_in(script).is_repetition, loops)) or any(map(_recovers, around)):
        return False
    calls = [node for node in syntax.inside(around[0]) if _is_call(script, node, function)]
    return function == "<module>" or (len(calls) == 1 and calls[0] in nodes)


def restarted_in(script: Script, scope: ast.AST) -> set[str]:
    """Return the variables that a loop over settings makes afresh before it reads them."""
    found: set[str] = set()
    learning = learning_in(script)
    for loop in syntax.inside(scope):
        if not isinstance(loop, Loop) or learning.is_repetition(loop):
            continue
        read: set[str] = set()
        for statement in loop.body:
            read |= syntax.names_read(statement)
            if isinstance(statement, ast.Assign):
                sources = learning.flows.reads(statement.value)
                names = {target.id for target in syntax.targets_of(statement) if isinstance(target, ast.Name)} - read
                cycles = {name: learning.flows.cycle_of(learning.flows.variable(name, scope)) for name in names}
                found |= {name for name, cycle in cycles.items() if cycle.isdisjoint(sources)}
    return found


def _is_call(script: Script, node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and function in (syntax.name_of(node.func), script.library_name(node))


def _recovers(node: ast.AST) -> bool:
    handlers = node.handlers if isinstance(node, ast.Try) else []
    return any(
        not isinstance(handler.body[-1], ast.Raise) and syntax.name_of(handler.type or handler) != "KeyboardInterrupt"
        for handler in handlers
    )
