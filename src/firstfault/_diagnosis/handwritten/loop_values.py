"""Tells which of the loops around a line each value of a finding's context belongs to. Loops may share a name."""

from __future__ import annotations

import ast
import sys

from firstfault._base import source
from firstfault._base.findings import Context
from firstfault._diagnosis.handwritten import shapes, syntax
from firstfault._diagnosis.handwritten.syntax import Comprehension, Function, Scope, Script

Link = tuple[Script, ast.AST]
AnyFor = ast.For | ast.comprehension
_TRACERS = ("function", "jit")  # under these decorators, a loop leaves no value


class LoopValues:
    """Holds the `for` loops around a line, outermost first, with the values of their variables."""

    def __init__(self, chain: list[Link], context: Context) -> None:
        self.loops: list[tuple[int, AnyFor, ast.AST]] = []  # position in the chain, loop, and the node that it repeats
        self._frames: dict[AnyFor, int] = {}
        self._traced: set[AnyFor] = set()
        self._chain, self._context = chain, context
        frame, is_traced = 0, False
        for at, (script, node) in enumerate(chain):
            frame += isinstance(node, Scope)
            is_traced |= isinstance(node, Function) and any(syntax.name_of(d) in _TRACERS for d in node.decorator_list)
            for loop, body in _loops_at(script, node, chain[at + 1 : at + 2]):
                has_frame = isinstance(body, ast.GeneratorExp) or (body is not loop and sys.version_info < (3, 12))
                frame += has_frame and loop is getattr(body, "generators", [None])[0]
                self.loops.append((at, loop, body))
                self._frames[loop] = frame
                self._traced |= {loop} if is_traced else set()

    def get(self, loop: AnyFor, name: str) -> object:
        """Return the value that this loop gave the variable, or None if that is not certain."""
        binding = [other for _, other, _ in self.loops if name in syntax.names_in(other.target)]
        if loop not in binding or self._is_overwritten(loop, name):
            return None
        # A variable that held an object has no value, and then nothing tells whose the remaining ones are.
        frames = sorted({self._frames[other] for other in binding if other is loop or other not in self._traced})
        if source.depths(self._context).get(name, 0) < len(frames):
            return None
        key = source.levels(self._context).get((name, frames.index(self._frames[loop])))
        return None if key is None else self._context[key]

    def _is_overwritten(self, loop: AnyFor, name: str) -> bool:
        """Return whether the loop's own body has given the variable another value by the time of the line."""
        if not isinstance(loop, ast.For):
            return False
        start = next(at for at, other, _ in self.loops if other is loop)
        line = getattr(statement_below(self._chain, start), "lineno", 0)
        inner = [other for at, other, _ in self.loops if at > start and self._frames[other] == self._frames[loop]]
        written = [node for top in loop.body for node in (top, *syntax.inside(top)) if isinstance(node, ast.stmt)]
        targets = [other.target for other in inner]
        targets += [target for node in written if node.lineno < line for target in assigned_by(node)]
        return any(isinstance(part, ast.Name) and part.id == name for target in targets for part in _parts(target))


def statement_below(chain: list[Link], start: int) -> ast.AST:
    """Return the innermost statement of the chain that is in the same function as the node at `start`."""
    end = next((at for at in range(start + 1, len(chain)) if isinstance(chain[at][1], Scope)), len(chain))
    return chain[end - 1][1]


def assigned_by(node: ast.AST) -> list[ast.expr]:
    """Return the targets of an assignment or a `for` loop."""
    return [] if isinstance(node, ast.Expr) else syntax.targets_of(node)


def _parts(target: ast.expr) -> list[ast.expr]:
    return [part for item in target.elts for part in _parts(item)] if isinstance(target, ast.Tuple) else [target]


def _loops_at(script: Script, node: ast.AST, following: list[Link]) -> list[tuple[AnyFor, ast.AST]]:
    """Return the loop whose body the chain goes on into, or else the comprehensions in which a statement trains."""
    if following and not isinstance(following[0][1], Scope):
        return [(node, node)] if isinstance(node, ast.For) and following[0][1] in node.body else []
    if not isinstance(node, ast.stmt) or isinstance(node, Function):
        return []
    inline: list[tuple[AnyFor, ast.AST]] = []
    if isinstance(node, ast.For) and node.body[0].lineno == node.lineno:
        inline.append((node, node))
    parts = (part for header in script.parts.get(node, ()) for part in ast.walk(header))
    training = [part for part in parts if isinstance(part, Comprehension) and shapes.trains(script, part)]
    return inline + [(loop, part) for part in training for loop in part.generators]
