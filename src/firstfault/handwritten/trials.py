"""A training that is one of several attempts. Some settings of a search are expected to diverge."""

from __future__ import annotations

import ast

from firstfault.handwritten import shapes, syntax
from firstfault.handwritten.syntax import Comprehension, Loop, Script


def is_over_seeds(loop: ast.AST) -> bool:
    """Such a loop repeats one experiment, and each repetition is meant to succeed."""
    target = getattr(loop, "target", None)
    return isinstance(target, ast.Name) and "seed" in syntax.words(target.id)


def is_only_attempt(script: Script, statement: ast.stmt, function: str) -> bool:
    """Whether this statement calls the function itself, once, and with nothing to fall back on."""
    around = script.around(statement)
    nodes = [each for part in script.parts[statement] for each in ast.walk(part)]
    loops: list[ast.AST] = [each for each in around if isinstance(each, Loop)]
    loops += [loop for each in nodes if isinstance(each, Comprehension) for loop in each.generators]
    if not all(map(is_over_seeds, loops)) or any(map(_recovers, around)):
        return False
    calls = [each for each in syntax.inside(around[0]) if _is_call(each, function)]
    return function in ("main", "<module>") or (len(calls) == 1 and calls[0] in nodes)


def restarted_in(script: Script, scope: ast.AST) -> set[str]:
    """The variables that a loop over settings makes afresh, and then trains in a loop of their own or in a call."""
    found: set[str] = set()
    federated = shapes.is_federation(script)
    for loop in syntax.inside(scope):
        if not isinstance(loop, Loop) or is_over_seeds(loop) or shapes.counts_rounds(loop):
            continue
        fresh: set[str] = set()
        for statement in loop.body:
            if isinstance(statement, ast.Assign):
                called = script.functions.get(syntax.name_of(statement.value), ())
                if any(shapes.runs_rounds(script, each) for each in called):
                    found.update(map(syntax.root_of, syntax.targets_of(statement)))
                read = {each.id for each in ast.walk(statement.value) if isinstance(each, ast.Name)}
                fresh |= {each.id for each in syntax.targets_of(statement) if isinstance(each, ast.Name)} - read
            elif isinstance(statement, Loop) and (not federated or shapes.counts_rounds(statement)):
                targets = (target for each in syntax.inside(statement) for target in syntax.targets_of(each))
                found |= fresh.intersection(map(syntax.root_of, targets))
    return found


def _is_call(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and syntax.name_of(node.func) == function


def _recovers(node: ast.AST) -> bool:
    handlers = node.handlers if isinstance(node, ast.Try) else []
    return any(
        not isinstance(each.body[-1], ast.Raise) and syntax.name_of(each.type or each) != "KeyboardInterrupt"
        for each in handlers
    )
