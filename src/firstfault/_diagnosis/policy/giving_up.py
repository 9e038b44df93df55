"""Tells a program that leaves its training loop at a bad value from one that skips the batch."""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Iterable, Iterator

from firstfault._base.findings import Frame
from firstfault._diagnosis.handwritten.syntax import inside, targets_of
from firstfault._diagnosis.policy import nan_tests
from firstfault._diagnosis.policy.program import Program, Site, imported_name, loops_around, loops_of, sites_of

_EXITS = ("sys.exit", "os._exit", "exit", "quit")
_Stack = tuple[Frame, ...]


class _Effect(enum.Enum):
    """Says what a branch does to the training loop."""

    NONE = enum.auto()
    SKIPS = enum.auto()
    RETURNS = enum.auto()  # from a function that the training loop has called
    LEAVES = enum.auto()


def gives_up(
    seen_at: list[Frame], trained_at: list[Frame], repeats: int = 1, built_at: list[Frame] | None = None
) -> bool:
    """Return whether the program leaves the loop around `trained_at` once it has the bad value of `seen_at`.

    `repeats` counts the bad values since the last update. Leaving on a further condition, such as a count of bad
    batches, is believed only from the second on. `built_at` is where the optimizer was made: with it, a loop over
    epochs is told from one over trials, and leaving one epoch is not giving up.
    """
    made = None if built_at is None else tuple(built_at)
    return _gives_up(tuple(seen_at), tuple(trained_at), made, patient=repeats < 2)


@functools.lru_cache(maxsize=64)  # a program may skip a bad batch thousands of times
def _gives_up(seen_at: _Stack, trained_at: _Stack, built_at: _Stack | None, *, patient: bool) -> bool:
    sites, loops = sites_of(seen_at), loops_of(trained_at)
    if built_at is not None:
        trials = loops_of(built_at)
        loops = [loop for loop in loops if loop not in trials][-1:] or loops[:1]
    program, returned = Program.loaded(sites), False
    for position, site in enumerate(sites):
        if not any(loop in outer.loops for outer in sites[position:] for loop in loops):
            break
        effect = _Scan(program, site, set(loops), patient=patient).run(returned)
        if effect in (_Effect.LEAVES, _Effect.SKIPS):
            return effect is _Effect.LEAVES
        returned = effect is _Effect.RETURNS
    return False


class _Scan:
    """Follows one function from its running statement, along the branches that a bad value takes."""

    def __init__(self, program: Program, site: Site, loops: set[ast.AST], *, patient: bool) -> None:
        self._program, self._site, self._loops, self._patient = program, site, loops, patient
        self._flags: dict[str, bool] = {}  # variables whose truth the bad value decides
        self._marked: set[str] = set()  # those that it changes in some other way

    def run(self, returned: bool) -> _Effect:
        statement = self._site.statement
        if returned:
            self._marked.update(map(ast.unparse, targets_of(statement)))
        effect = _Effect.NONE
        for node in self._later():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                if (value := self._outcome(node.value)) is not None:
                    self._flags.update(dict.fromkeys(map(ast.unparse, targets_of(node)), value))
            elif isinstance(node, ast.Return) and node.value is not None and self._outcome(node.value) is not None:
                return _Effect.RETURNS
            elif isinstance(node, ast.Assert) and self._outcome(node.test) is False:
                return _Effect.LEAVES
            elif isinstance(node, ast.If):
                effect = self._follow(self._taken(node, returned and node is statement))
                if effect is not _Effect.NONE:
                    break
        ended = (loop for loop in self._site.loops if isinstance(loop, ast.While) and loop in self._loops)
        return _Effect.LEAVES if any(self._outcome(loop.test) is False for loop in ended) else effect

    def _later(self) -> Iterator[ast.AST]:
        """Yield the statements from the running one to the end of the training loop, or of the function."""
        own = [loop for loop in self._site.loops if loop in self._loops]
        for node in inside(own[-1] if own else self._site.scope):
            if isinstance(node, ast.stmt) and node.lineno >= self._site.statement.lineno:
                yield node

    def _outcome(self, condition: ast.AST) -> bool | None:
        return nan_tests.outcome(self._program, self._site.script, condition, self._flags)

    def _taken(self, branch: ast.If, is_marked: bool) -> list[ast.stmt]:
        if (value := self._outcome(branch.test)) is not None:
            return branch.body if value else branch.orelse
        used = (node for node in ast.walk(branch.test) if isinstance(node, ast.Name | ast.Attribute))
        if is_marked or not self._marked.isdisjoint(map(ast.unparse, used)):
            return [*branch.body, *branch.orelse]
        return []

    def _follow(self, statements: Iterable[ast.stmt]) -> _Effect:
        for node in statements:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value is not None:
                self._flags.update(dict.fromkeys(map(ast.unparse, targets_of(node)), bool(node.value.value)))
            elif isinstance(node, ast.Assign | ast.AugAssign) and not self._patient:
                self._marked.update(map(ast.unparse, targets_of(node)))
            elif isinstance(node, ast.If) and not self._patient and self._follow(node.body) is _Effect.LEAVES:
                return _Effect.LEAVES
            elif (effect := self._effect(node)) is not _Effect.NONE:
                return effect
        return _Effect.NONE

    def _effect(self, node: ast.stmt) -> _Effect:
        around = loops_around(self._site.script, node)
        match node:
            case ast.Continue():
                return _Effect.SKIPS
            case ast.Break():
                return _Effect.LEAVES if around[0] in self._loops else _Effect.NONE
            case ast.Return():
                return _Effect.RETURNS if self._loops.isdisjoint(around) else _Effect.LEAVES
            case ast.Raise():
                return _Effect.SKIPS if self._is_caught_in_loop(node) else _Effect.LEAVES
            case ast.Expr(value=ast.Call(func=function)):
                name = imported_name(self._site.script, function) or getattr(function, "id", "")
                return _Effect.LEAVES if name in _EXITS else _Effect.NONE
        return _Effect.NONE

    def _is_caught_in_loop(self, node: ast.stmt) -> bool:
        """Return whether a `try` inside the loop catches this `raise`.

        An exception that a caller catches is taken to end the training: if it goes on, its next update says so.
        """
        for outer in reversed(self._site.script.around(node)):
            if outer in self._loops:
                return False
            if isinstance(outer, ast.Try) and outer.handlers:
                return True
        return False
