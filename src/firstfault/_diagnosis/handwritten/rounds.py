"""Finds the round of a hand-written federation that a line runs in, and whether it is a client's or the server's.

This reads names, so it only labels a report. Nothing here may decide a stop or a fault.
"""

from __future__ import annotations

import ast
import enum
import re
from dataclasses import dataclass

from firstfault._base import notes, source
from firstfault._base.findings import Context, Finding, Frame, Phase
from firstfault._diagnosis.handwritten import indexed_clients, shapes, syntax
from firstfault._diagnosis.handwritten.loop_values import Link, LoopValues
from firstfault._diagnosis.handwritten.shapes import CLIENTS, MANY_CLIENTS
from firstfault._diagnosis.handwritten.syntax import Function, Loop, Script

_AGGREGATES = re.compile(r"aggregat\w*|agg|averag\w*|avg|fed(avg\w*|adam|yogi|adagrad|opt|nova)|merge|combine|server")
_FILLERS = {"id", "idx", "index", "i", "num", "no", "number", "name", "n", "current", "cur"}
_KINDS_OF_ROUND = {"fl", "fed", "comm", "communication", "server", "global", "total", "max"}
_SHARES = {"weights", "weight", "mix", "share", "shares", "sim", "sims", "similarity", "trust", "score", "scores"}
_CLIPS = {"norm", "vector_norm", "clip", "clip_", "clamp", "clamp_", "abs", "min", "max", "minimum", "maximum", "sqrt"}
_WRITTEN_BY_HAND = "FF0504"


class Part(enum.Enum):
    """Names whose work a line is."""

    SETUP = "setup"  # before the first round
    CLIENT = "client"
    SERVER = "server"


@dataclass
class Position:
    """Locates a line in a federation. `part` is None where the program is not evidently one."""

    part: Part | None = None
    round: int | None = None
    client: str | None = None


def position_of(stack: list[Frame], context: Context) -> Position:
    """Return the part, the round and the client of the line with this stack and these loop variables."""
    chain = _chain(stack)
    loops = [at for at, (script, node) in enumerate(chain) if shapes.is_round_loop(script, node)]
    start = next((at for at in loops if shapes.counts_rounds(chain[at][1])), loops[0] if loops else -1)
    if not any(map(shapes.is_federation, {script for script, _ in chain})):
        return Position()
    part = _part(chain[start + 1 :], in_round=start >= 0)
    position = Position(Part.SERVER if part is Part.SETUP and _makes_shares(chain[-1][1]) else part)
    clients = {str(value) for name, value in context.items() if _is_named(name, CLIENTS)}
    values = LoopValues(chain, context)
    for _, node in chain:
        if isinstance(node, ast.For):
            # Inside a round, `for i in range(2 * rnd, 2 * rnd + 2)` counts something else.
            value = _counter(node, values, shapes.ROUNDS, shapes.ROUNDS if position.round is None else set())
            # As in `for client in range(start, start + PER_ROUND)`, which counts no rounds.
            is_round = type(value) is int and not _is_named(syntax.name_of(node.target), CLIENTS)
            position.round = value if is_round and isinstance(value, int) else position.round
            value = _counter(node, values, CLIENTS, MANY_CLIENTS)
            is_named = any(_is_named(syntax.name_of(target), CLIENTS) for target in syntax.targets_of(node))
            if value is not None and (is_named or not indexed_clients.is_position(node)):
                clients.add(str(value))
    if not clients and (index := indexed_clients.index_of_client(chain, start, values)) is not None:
        clients.add(str(index))
    position.client = clients.pop() if len(clients) == 1 else None  # a loop over pairs of clients names neither
    return position


def identify(finding: Finding) -> None:
    """Fill in the round and the client. State that is loaded for a client to train on is not that client's doing."""
    position = position_of(finding.stack, finding.context)
    if finding.round is None and "round" not in notes.current:
        finding.round = position.round
    if finding.client is None and "client" not in notes.current and finding.phase != "state":
        finding.client = position.client


def set_phase(finding: Finding, *, has_clients: bool = False) -> None:
    """Set the phase of a bad value that was made outside any step. `has_clients` if clients were seen to train."""
    if finding.module or finding.phase == "backward" or any(frame.function == "forward" for frame in finding.stack):
        return
    part = position_of(finding.stack, finding.context).part
    if part is Part.SERVER:
        finding.phase = "aggregate"
    elif finding.phase == "state" and finding.op is not None and (part is Part.CLIENT or has_clients):
        is_arithmetic = finding.code != _WRITTEN_BY_HAND and bool(finding.step)
        if is_arithmetic and not _is_in_training(_chain(finding.stack)):
            finding.phase = _phase_of_update(_chain(finding.stack))
        elif part is Part.CLIENT:
            finding.phase = "optimizer"


def phase_after_training(stack: list[Frame]) -> Phase | None:
    """Return `clip` or `aggregate` for a client's line that comes after its training, and None for any other."""
    chain = _chain(stack)
    first = max((at for at, link in enumerate(chain) if shapes.gathers(*link)), default=0)
    for script, node in chain[first:]:
        block = script.block_of(node) if isinstance(node, ast.stmt) and not isinstance(node, Function) else [node]
        earlier = block[: block.index(node)]
        if any(shapes.runs_training(script, statement) for statement in earlier):
            made = {syntax.root_of(target) for statement in earlier for target in syntax.targets_of(statement)}
            is_of_update = not made.isdisjoint(syntax.names_read(node)) and not _is_in_training(chain)
            return _phase_of_update(chain) if is_of_update else None
    return None


def move_to_aggregation(finding: Finding) -> None:
    """Point a finding at the server's line, if it stands where a client was handed that line's result."""
    if position_of(finding.stack, finding.context).part is Part.SERVER:
        return
    for at, frame in enumerate(finding.stack):
        chain = _chain([frame])
        for script, loop in reversed([link for link in chain if shapes.is_round_loop(*link)]):
            assert isinstance(loop, Loop)
            if (statement := _last_write_for_clients(script, loop)) is not None:
                finding.location = Frame(frame.function, frame.file, statement.lineno)
                finding.stack = [finding.location, *finding.stack[at + 1 :]]
                return


def _last_write_for_clients(script: Script, loop: Loop) -> ast.stmt | None:
    """Find the last statement of a round that changes something which the next round's clients read."""
    at = next(at for at, statement in enumerate(loop.body) if shapes.gathers(script, statement))
    before = {syntax.root_of(target) for earlier in loop.body[:at] for target in syntax.targets_of(earlier)}
    handed = syntax.names_read(loop.body[at]) - before - set(map(syntax.root_of, syntax.targets_of(loop.body[at])))
    later = [node for top in loop.body[at + 1 :] for node in (top, *syntax.inside(top)) if isinstance(node, ast.stmt)]
    writes = []
    for statement in later:
        written = set(map(syntax.root_of, syntax.targets_of(statement)))
        if isinstance(statement, ast.For):  # as in `for p in model.parameters()`
            handed |= written if syntax.names_read(statement.iter) & handed else set()
        elif written & handed and (not isinstance(statement, ast.Expr) or getattr(statement.value, "args", None)):
            writes.append(statement)
    return writes[-1] if writes else None


def _is_in_training(chain: list[Link]) -> bool:
    """Tell whether the innermost loop around a line is one over a training's steps."""
    script, loop = next((link for link in reversed(chain) if isinstance(link[1], Loop)), (None, None))
    if script is None or not isinstance(loop, Loop):
        return False
    return shapes.trains(script, loop) and not any(shapes.runs_training(script, inner) for inner in loop.body)


def _phase_of_update(chain: list[Link]) -> Phase:
    """Arithmetic on an update is a clip if it, or a line that it reads from, measures or bounds that update."""
    if not chain:
        return "aggregate"
    script, statement = chain[-1]
    scope = [node for node in syntax.inside(script.around(statement)[0]) if isinstance(node, ast.Assign)]
    read = syntax.names_read(statement)
    sources = [node for node in scope if not read.isdisjoint(map(syntax.root_of, syntax.targets_of(node)))]
    calls = (node for line in (statement, *sources) for node in ast.walk(line) if isinstance(node, ast.Call))
    return "aggregate" if _CLIPS.isdisjoint(map(syntax.name_of, calls)) else "clip"


def _makes_shares(statement: ast.AST) -> bool:
    return any(not _SHARES.isdisjoint(syntax.words(syntax.name_of(target))) for target in syntax.targets_of(statement))


def _chain(stack: list[Frame]) -> list[Link]:
    """Return the functions and statements around a place, through all the user's frames, outermost first."""
    chain: list[Link] = []
    for frame in reversed(stack):
        script = syntax.script_of(frame.file) if source.is_users(frame.file) else None
        statement = script and script.statement_at(frame.line)
        if script and statement and chain[-1:] != [(script, statement)]:
            chain += [(script, node) for node in script.around(statement)]
    return chain


def _part(chain: list[Link], *, in_round: bool) -> Part:
    """Return whose line it is. The first statement of a block that trains several clients is theirs."""
    for at, (script, node) in enumerate(chain):
        block = script.block_of(node) if isinstance(node, ast.stmt) and not isinstance(node, Function) else []
        if (first := next((line for line in block if shapes.gathers(script, line)), None)) is None:
            continue
        if first is not node:
            return Part.SERVER if in_round or block.index(first) < block.index(node) else Part.SETUP
        if isinstance(node, Loop) or shapes.fans_out(script, node):
            return Part.SERVER if _accumulates(chain[at:]) else Part.CLIENT
    if any(shapes.trains(script, node) for script, node in chain[-1:]) or not any(map(_is_aggregator, chain)):
        in_training = any(shapes.trains(script, node) for script, node in chain if isinstance(node, Function | Loop))
        return Part.CLIENT if in_round or in_training else Part.SETUP
    return Part.SERVER


def _accumulates(chain: list[Link]) -> bool:
    """Return whether a line inside the loop over clients weighs an update, or adds it to the others."""
    end = next((at for at, (_, node) in enumerate(chain) if isinstance(node, Function)), len(chain))
    (script, statement), loop = chain[end - 1], chain[0][1]
    if any(shapes.trains(*link) for link in chain[end:] if isinstance(link[1], Function)):
        return False
    if end < len(chain) and _is_aggregator(chain[end]):
        return True
    if statement is loop:  # a comprehension that trains, with arithmetic of its own around that
        return end == len(chain) and not isinstance(loop, Loop)
    own = {syntax.root_of(node) for node in syntax.inside(loop) if _is_bound_afresh(script, node)}
    roots = {syntax.root_of(target) for target in syntax.targets_of(statement)}
    if _makes_shares(statement) and (not roots <= own or not shapes.trains(script, statement)):
        return True
    reads = {node.id for node in syntax.inside(getattr(statement, "value", statement)) if isinstance(node, ast.Name)}
    adds = isinstance(statement, ast.AugAssign) or syntax.name_of(getattr(statement, "value", loop)) == "add_"
    return bool(roots) and roots.isdisjoint(own) and (adds or (isinstance(statement, ast.Assign) and roots <= reads))


def _is_bound_afresh(script: Script, node: ast.AST) -> bool:
    if not isinstance(node, ast.Name) or not isinstance(node.ctx, ast.Store):
        return False
    parent = script.parents[node]
    if isinstance(parent, ast.Assign):
        return node.id not in syntax.names_in(parent.value)
    return not isinstance(parent, ast.AugAssign)


def _is_aggregator(link: Link) -> bool:
    script, node = link
    if not isinstance(node, Function):
        return False
    names = [node.name, getattr(script.parents[node], "name", "")]
    return any(_AGGREGATES.fullmatch(word) for name in names for word in syntax.words(name))


def _is_named(name: str, wanted: set[str]) -> bool:
    rest = set(syntax.words(name)) - _FILLERS - _KINDS_OF_ROUND
    return len(rest) == 1 and rest <= wanted


def _counter(loop: ast.For, values: LoopValues, one: set[str], many: set[str]) -> object:
    """Return the value of `rnd` in `for rnd in ...`, or of `t` in `for t in range(ROUNDS)`."""
    names = [target.id for target in syntax.targets_of(loop) if isinstance(target, ast.Name)]
    named = [name for name in names if _is_named(name, one)]
    if not named and isinstance(loop.target, ast.Name):
        counted = isinstance(loop.iter, ast.Call) and syntax.name_of(loop.iter) == "range"
        limits = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Name | ast.Attribute)]
        named = names if counted and any(_is_named(syntax.name_of(limit), many) for limit in limits) else []
    return next((value for name in named if (value := values.get(loop, name)) is not None), None)
