"""Names a client that a loop takes from a collection by an index or a key, as in `clients[i].train(round)`.

This reads names, so it only labels a report.
"""

from __future__ import annotations

import ast

from firstfault._diagnosis.handwritten import shapes, syntax
from firstfault._diagnosis.handwritten.loop_values import AnyFor, Link, LoopValues, assigned_by, statement_below
from firstfault._diagnosis.handwritten.syntax import Function, Scope, Script

_CLIENT_WORDS = shapes.CLIENTS | shapes.MANY_CLIENTS
_SUBSETS = {"selected", "chosen", "sampled", "active", "picked", "participating", "available", "round", "cohort"}
_REORDERS = {"shuffle", "sort", "reverse", "pop", "remove"}
_SELECTS = {"sample", "choice", "choices", "sorted", "reversed", "permutation", "filter"}


def index_of_client(chain: list[Link], start: int, values: LoopValues) -> object:
    """Return the index or the key of the client that is training, or None. The loop over rounds is at `start`."""
    is_of_rounds = start >= 0 and shapes.counts_rounds(chain[start][1])
    for at, loop, body in values.loops:
        script = chain[at][0]
        if at < start + is_of_rounds or shapes.counts_steps(loop) or not shapes.trains(script, body):
            continue
        if picks := _picks(chain, at, loop, body):
            names = {name for name, _ in picks}
            is_fixed = all(_is_fixed(chain, at, start, held) for _, held in picks) or _is_by_key(loop)
            return values.get(loop, names.pop()) if len(names) == 1 and is_fixed else None
        if at != start:  # as over groups of clients, in each of which the indices begin again
            return None
    return None


def is_position(loop: ast.For) -> bool:
    """Return whether a counter only looks the client's index up, as in `clients[order[i]]`."""
    subscripts = [node for node in syntax.inside(loop) if isinstance(node, ast.Subscript)]
    counter = syntax.name_of(loop.target)
    lookups = [node for node in subscripts if isinstance(node.slice, ast.Name) and node.slice.id == counter]
    assignments = (node for node in syntax.inside(loop) if isinstance(node, ast.Assign) and node.value in lookups)
    found = {target.id for node in assignments for target in node.targets if isinstance(target, ast.Name)}
    return any(
        _is_of_clients(node.value) and (node.slice in lookups or getattr(node.slice, "id", None) in found)
        for node in subscripts
    )


def _picks(chain: list[Link], at: int, loop: AnyFor, body: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return each variable of the loop by which the training line takes a client, with the collection."""
    line = statement_below(chain, at) if body is loop else body
    header = syntax.header_of(line) if isinstance(line, ast.stmt) and line is not loop else [line]
    inner = [node for _, node in chain[at + 1 :] if isinstance(node, ast.For) and node in ast.walk(body)]
    used = [*header, *(node.iter for node in inner)]
    earlier = [node for node in syntax.inside(body) if isinstance(node, ast.Assign)]
    for assignment in reversed([node for node in earlier if node.lineno < getattr(line, "lineno", 0)]):
        names = {name for target in assignment.targets for name in syntax.names_in(target)}
        if any(not names.isdisjoint(syntax.names_read(part)) for part in used):
            used.append(assignment.value)  # as in `client = clients[i]`
    own, script = syntax.names_in(loop.target), chain[at][0]
    is_method = _enters_client_class(chain, at)
    picks = []
    for node in (node for part in used for node in ast.walk(part) if isinstance(node, ast.Subscript)):
        is_receiver = is_method and isinstance(script.parents[node], ast.Attribute | ast.Assign)
        if isinstance(node.slice, ast.Name) and node.slice.id in own and (is_receiver or _is_of_clients(node.value)):
            picks.append((node.slice.id, node.value))
    if (pair := _pair_of(loop)) is not None and (is_method or _is_of_clients(pair[2])):
        index, item, held = pair
        picks += [(index, held)] if any(not item.isdisjoint(syntax.names_read(part)) for part in used) else []
    return picks


def _pair_of(loop: AnyFor) -> tuple[str, set[str], ast.expr] | None:
    """Return the index, the item's names and the collection of `enumerate(clients)` or `clients.items()`."""
    target, call = loop.target, loop.iter
    if not (isinstance(target, ast.Tuple) and len(target.elts) == 2 and isinstance(target.elts[0], ast.Name)):
        return None
    if not isinstance(call, ast.Call) or call.keywords:
        return None
    if isinstance(call.func, ast.Attribute) and call.func.attr == "items":
        return target.elts[0].id, syntax.names_in(target.elts[1]), call.func.value
    if syntax.name_of(call) == "enumerate" and len(call.args) == 1:
        return target.elts[0].id, syntax.names_in(target.elts[1]), call.args[0]
    return None


def _is_by_key(loop: AnyFor) -> bool:
    """Return whether the loop is over a dictionary's items. A key stays a client's own in any selection."""
    return isinstance(loop.iter, ast.Call) and syntax.name_of(loop.iter) == "items"


def _is_of_clients(held: ast.AST) -> bool:
    return not _CLIENT_WORDS.isdisjoint(syntax.words(syntax.name_of(held)))


def _enters_client_class(chain: list[Link], at: int) -> bool:
    """Return whether the next function of the chain is a method of a class such as `Client`."""
    script, function = next((link for link in chain[at + 1 :] if isinstance(link[1], Scope)), chain[at])
    owner = script.parents.get(function)
    return isinstance(owner, ast.ClassDef) and not shapes.CLIENTS.isdisjoint(syntax.words(owner.name))


def _is_fixed(chain: list[Link], at: int, start: int, held: ast.expr) -> bool:
    """Return whether a client has the same index in this collection in every round."""
    script, name = chain[at][0], syntax.name_of(held)
    is_plain = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(held))
    if not is_plain or not _SUBSETS.isdisjoint(syntax.words(name)) or _is_rearranged(script, name):
        return False
    first = max(position for position in range(at + 1) if isinstance(chain[position][1], Scope))
    function, root = chain[first][1], syntax.root_of(held)
    repeated = chain[start][1] if start >= first else function if start >= 0 else chain[at][1]
    targets = (target for node in syntax.inside(repeated) for target in assigned_by(node))
    if any(ast.unparse(target) in (ast.unparse(held), root) for target in targets):
        return False
    if not isinstance(function, Function) or not isinstance(held, ast.Name) or not first or start >= first:
        return True
    parameters = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
    if root not in (*parameters, *(argument.arg for argument in function.args.kwonlyargs)):
        return True
    given = _argument(chain[first - 1][1], function, parameters, root)
    return given is not None and _is_fixed(chain, first - 1, start, given)


def _argument(statement: ast.AST, function: Function, parameters: list[str], name: str) -> ast.expr | None:
    """Return what a statement's call of this function passes for a parameter."""
    for call in ast.walk(statement):
        if isinstance(call, ast.Call) and syntax.name_of(call) == function.name:
            given = dict(zip(parameters[parameters[:1] == ["self"] :], call.args, strict=False))
            return (given | {keyword.arg or "": keyword.value for keyword in call.keywords}).get(name)
    return None


def _is_rearranged(script: Script, name: str) -> bool:
    """Return whether the file shuffles or shortens this collection, or fills it with a selection from another."""
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Call) and syntax.name_of(node) in _REORDERS:
            if name in map(syntax.name_of, [*node.args[:1], getattr(node.func, "value", node.func)]):
                return True
        elif isinstance(node, ast.Assign) and name in map(syntax.name_of, node.targets):
            is_call = isinstance(node.value, ast.Call) and syntax.name_of(node.value) in _SELECTS
            if is_call or (isinstance(node.value, ast.ListComp) and isinstance(node.value.elt, ast.Subscript)):
                return True
    return False
