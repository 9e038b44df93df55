"""Recognises names of models and metrics, and source that trains, has several clients trained, or runs rounds.

This reads names and comments, so it only labels a report. What decides a fault is in `learning`.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable

from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.handwritten.syntax import Comprehension, Function, Loop, Script

ROUNDS = {"round", "rounds", "rnd", "rnds"}
CLIENTS = {"client", "cid", "site", "silo", "party", "participant", "hospital", "collaborator"}
MANY_CLIENTS = {"clients", "sites", "silos", "parties", "participants", "hospitals", "collaborators"}
_FEDERATED = re.compile(r"federat\w*|fed(avg\w*|prox|sgd|adam|yogi|adagrad|opt|nova|dyn|bn)|clients|cohorts?")
_ROLES = {"client", "cid", "site", "silo", "party", "participant", "aggregate", "server"}
_REPEATS = {"seed", "seeds", "trial", "trials", "run", "runs", "config", "configs", "method", "methods", "strategies"}
_STEPS = {"epoch", "epochs", "batch", "batches", "step", "steps", "loader"}
_RATES = {"lr", "eta", "grad", "grads", "gradient", "learning"}
_TRAINERS = {"train", "fit", "sgd", "backward", "step", "solve", "lstsq"}
_UPDATES = ("GradientTape", "apply_gradients", "apply_updates", "value_and_grad", "stateless_apply")
_MODELS = """w weight weights theta param params parameters model net network coef coefs coefficients beta b bias biases
    intercept layers centroids centers centres prototypes embeddings global shared consensus"""
_QUALIFIERS = "server central final current cur state vector vec flat hat g fed avg my the out hidden"
_METRICS = """loss losses acc accs accuracy accuracies metric metrics score scores history hist log logs err error
    errors stats recall precision auc rmse mse mae curve report trace norm norms sim sims best ema smoothed mean"""

_Test = Callable[[Script, ast.AST], bool]
_remembered = functools.lru_cache(maxsize=8192)


def is_model_name(name: str) -> bool:
    """Return whether the name suggests a model's weights, as `w_global` does."""
    parts, models = set(syntax.words(name)), set(_MODELS.split())
    return bool(parts & models) and parts <= models | set(_QUALIFIERS.split())


def is_metric_name(name: str) -> bool:
    """Return whether the name suggests a metric or a log, as `val_losses` does."""
    return not set(_METRICS.split()).isdisjoint(syntax.words(name))


@functools.lru_cache(maxsize=32)
def is_federation(script: Script) -> bool:
    """Return whether a file says that it is one, counts rounds, or collects several trained models in a loop."""
    loops = [node for node in script.parts if isinstance(node, Loop)]
    # A word such as "client" has other uses, so it counts only as the name of a loop's variable or of a function.
    names = {word for name in script.functions for word in syntax.words(name)}.union(*map(_header_words, loops))
    says_so = any(map(_FEDERATED.fullmatch, script.words)) or not _ROLES.isdisjoint(names)
    if says_so and any(counts_rounds(n) or gathers(script, n) for n in loops):
        return True
    rounds = (node for node in loops if is_round_loop(script, node))
    return any(counts_rounds(node) or any(_anywhere(_collects, script, line) for line in node.body) for node in rounds)


def is_round_loop(script: Script, node: ast.AST) -> bool:
    """Return whether a node is a loop whose iterations each have several clients trained."""
    if not isinstance(node, Loop) or (_header_words(node) & _REPEATS and not counts_rounds(node)):
        return False
    return any(gathers(script, statement) for statement in node.body)


def counts_rounds(node: ast.AST) -> bool:
    """Return whether a node is a loop whose header speaks of rounds."""
    return isinstance(node, Loop) and not ROUNDS.isdisjoint(_header_words(node))


def counts_steps(loop: ast.AST) -> bool:
    """Return whether a loop's header speaks of epochs, batches or steps."""
    header = syntax.header_of(loop) if isinstance(loop, ast.stmt) else [loop]
    return any(not _STEPS.isdisjoint(syntax.words_in(part)) for part in header)


def gathers(script: Script, node: ast.AST) -> bool:
    """Return whether a node has something trained several times over, other than for epochs or batches."""
    return not isinstance(node, Function | ast.ClassDef) and _anywhere(_is_gathering, script, node)


def trains(script: Script, node: ast.AST) -> bool:
    """Return whether a node, or a function that it leads to, takes a training step."""
    return _anywhere(_is_own_call if _has_no_gradients(script) else _is_training, script, node)


def runs_training(script: Script, node: ast.AST) -> bool:
    """Tell whether it holds or calls a whole training, and not just one step."""
    return not isinstance(node, Function | ast.ClassDef) and _anywhere(_is_whole_training, script, node)


def fans_out(script: Script, statement: ast.AST) -> bool:
    """Return whether a statement trains in a comprehension, or through a pool's `map`."""
    parts = script.parts.get(statement, ()) if isinstance(statement, ast.stmt) else ()
    nodes = (node for part in parts for node in ast.walk(part))
    return any(trains(script, node) for node in nodes if isinstance(node, Comprehension) or _is_map(node))


def _anywhere(test: _Test, script: Script, node: ast.AST) -> bool:
    """Return whether the test holds in the node, or in the functions of this file that it leads to."""
    waiting, seen = [node], {node}
    while waiting:
        if _within(test, script, current := waiting.pop()):
            return True
        fresh = _callees(script, current) - seen
        seen |= fresh
        waiting += fresh
    return False


@_remembered
def _within(test: _Test, script: Script, node: ast.AST) -> bool:
    return any(test(script, part) for part in (node, *syntax.inside(node)))


@_remembered
def _callees(script: Script, node: ast.AST) -> set[ast.AST]:
    names = {syntax.name_of(part) for part in syntax.inside(node) if isinstance(part, ast.Name | ast.Attribute)}
    return {function for name in names for function in script.functions.get(name, ())}


def _is_gathering(script: Script, node: ast.AST) -> bool:
    return (_is_plain_loop(node) and trains(script, node)) or fans_out(script, node)


def _collects(script: Script, node: ast.AST) -> bool:
    kept: list[ast.expr] = []
    if isinstance(node, ast.Assign) and fans_out(script, node):
        kept = node.targets
    elif _is_plain_loop(node) and any(
        _anywhere(_is_training_loop, script, child) for child in ast.iter_child_nodes(node)
    ):
        methods = (call.func for call in syntax.inside(node) if isinstance(call, ast.Call))
        kept = [func.value for func in methods if isinstance(func, ast.Attribute) and func.attr == "append"]
    return not all(is_metric_name(syntax.name_of(name)) for name in kept)


def _is_training_loop(script: Script, node: ast.AST) -> bool:
    return isinstance(node, Loop) and trains(script, node)


def _is_whole_training(script: Script, node: ast.AST) -> bool:
    is_call = isinstance(node, ast.Call) and syntax.name_of(node) not in ("step", "backward")
    return _is_training_loop(script, node) or (is_call and _is_training(script, node))


def _is_plain_loop(node: ast.AST) -> bool:
    return isinstance(node, Loop) and not counts_steps(node)


def _is_map(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.name_of(node) in ("map", "starmap", "imap")


def _header_words(loop: ast.stmt) -> set[str]:
    return {word for part in syntax.header_of(loop) for word in syntax.words_in(part)}


@functools.lru_cache(maxsize=32)
def _has_no_gradients(script: Script) -> bool:
    """Return whether a federation is like k-means, where any call for each client is that client's work."""
    says_so = any(word.startswith("federat") for word in script.words)
    return says_so and not any(_is_training(script, node) for node in ast.walk(script.tree))


def _is_own_call(script: Script, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.name_of(node) in script.functions


def _is_training(script: Script, node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and (name := syntax.name_of(node)) not in script.functions:
        parts = set(syntax.words(name))
        sets_mode = name == "train" and len(node.args) < 2 and isinstance(node.func, ast.Attribute)
        is_update = name in _UPDATES or ("update" in parts and bool(parts & {"local", "client"}))
        return (is_update or bool(parts & _TRAINERS)) and not parts & {"split", "transform", "load"} and not sets_mode
    if isinstance(node, ast.AugAssign):
        return syntax.subtracts_product(node)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and isinstance(step := node.right, ast.BinOp):
        return not _RATES.isdisjoint(syntax.words_in(step)) or any(isinstance(e, ast.MatMult) for e in ast.walk(step))
    return False
