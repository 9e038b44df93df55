"""Runs the body of the program's loop again as far as an exception, with another batch in its variables.

This reaches what a tape cannot: a batch of texts or records, a list of lengths, or a batch that is put together by
hand. The statements have their usual effects, so they may be run only in an isolated child.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from firstfault._base import source
from firstfault._diagnosis.exceptions.syntax import Syntax, lines_of, names_in

_GIVEN = "_firstfault_batch"


@dataclass
class Rerun:
    """Statements of a frame, and the target or the expression through which they get their batch."""

    frame: FrameType
    statements: list[ast.stmt]
    node: ast.expr

    def value_of(self, node: ast.expr) -> Any:
        """Evaluate an expression in the frame as it was left."""
        return eval(compile(ast.Expression(node), self.frame.f_code.co_filename, "eval"), self._namespace())

    def run(self, batch: object) -> None:
        """Run the statements with this batch, on a copy of the frame's variables."""
        is_target = isinstance(getattr(self.node, "ctx", None), ast.Store)
        rewriter = _Rewriter(None if is_target else ast.dump(self.node))
        body = [rewriter.visit(copy.deepcopy(statement)) for statement in self.statements]
        # The loop binds the target, and gives a `continue` or a `break` something to leave.
        module = ast.parse(f"for _ in [{_GIVEN}]: pass")
        loop: Any = module.body[0]
        loop.target, loop.body = self.node if is_target else loop.target, body
        code = compile(ast.fix_missing_locations(module), self.frame.f_code.co_filename, "exec")
        exec(code.replace(co_name=self.frame.f_code.co_name), self._namespace() | {_GIVEN: batch})

    def subscripted(self) -> list[ast.expr]:
        """Return the variables and attributes of which the statements take an item."""
        nodes = (node for statement in self.statements for node in ast.walk(statement))
        return [_container_of(node) for node in nodes if isinstance(node, ast.Subscript) and _is_path(node.value)]

    def sliced(self) -> tuple[ast.expr, slice] | None:
        """Return the container and the slice, if the batch is one."""
        if not isinstance(node := self.node, ast.Subscript) or not isinstance(cut := node.slice, ast.Slice):
            return None
        return _container_of(node), slice(*(part and self.value_of(part) for part in (cut.lower, cut.upper, cut.step)))

    def _namespace(self) -> dict[str, Any]:
        return {**self.frame.f_globals, **self.frame.f_locals}


@dataclass
class Body:
    """The statements of a loop or a function, up to the one in which the exception was raised."""

    frame: FrameType
    owner: ast.AST
    statements: list[ast.stmt]
    trains: bool  # it is a loop that calls a model, so whatever encloses it is more than one step

    def from_iterator(self) -> Iterator[Rerun]:
        """Yield a rerun for each target that an iterator may have put a batch in."""
        for at, statement in reversed(list(enumerate(self.statements[:-1]))):
            if isinstance(statement, ast.Assign) and _called(statement.value) == "next":
                yield Rerun(self.frame, self.statements[at + 1 :], statement.targets[0])
        for target in _targets(self.owner.target, self.owner.iter) if isinstance(self.owner, ast.For) else ():
            is_counter = isinstance(target, ast.Name) and type(self.frame.f_locals.get(target.id)) is int
            if not is_counter:
                yield Rerun(self.frame, self.statements, target)
        # A trainer calls such a function, as Lightning does `training_step`, from a loop that is not the program's.
        if isinstance(self.owner, ast.FunctionDef) and (caller := self.frame.f_back) is not None:
            names = [] if source.is_users(caller.f_code.co_filename) else [it.arg for it in self.owner.args.args]
            given = [name for name in names if isinstance(self.frame.f_locals.get(name), Mapping | list | tuple)]
            yield from (Rerun(self.frame, self.statements, ast.Name(name, ast.Store())) for name in given)

    def from_sequences(self) -> Iterator[Rerun]:
        """Yield a rerun for each slice and each variable that the statements read, which may be a batch."""
        seen = set[str]()
        for at, statement in enumerate(self.statements):
            assigned = set[str]().union(*(names_in(later, ast.Store) for later in self.statements[at:]))
            for node in ast.walk(statement):
                is_slice = (
                    isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and _is_path(node.value)
                )
                if not isinstance(node, ast.Subscript | ast.Name) or not isinstance(node.ctx, ast.Load):
                    continue
                is_as_it_was = assigned.isdisjoint(names_in(node, ast.Load))
                if (is_slice or isinstance(node, ast.Name)) and is_as_it_was and ast.dump(node) not in seen:
                    seen.add(ast.dump(node))
                    yield Rerun(self.frame, self.statements[at:], node)


def bodies_around(frame: FrameType, line: int, training: Collection[int]) -> Iterator[Body]:
    """Yield the loops and the function around a line, innermost first. A model is called on the `training` lines."""
    syntax = Syntax(frame)
    for inner, outer in syntax.enclosing(syntax.statement_on(line)):
        if isinstance(outer, ast.For | ast.While | ast.FunctionDef) and inner in outer.body:
            statements = outer.body[: outer.body.index(inner) + 1]
            calls_model = any(number in training for statement in outer.body for number in lines_of(statement))
            is_step = not isinstance(outer, ast.FunctionDef) and calls_model and not _is_within_batch(outer, syntax)
            yield Body(frame, outer, statements, is_step)


def _is_within_batch(loop: ast.stmt, syntax: Syntax) -> bool:
    """Return whether a loop goes over what a loop around it was given, such as the samples of a batch."""
    around = [outer for _, outer in syntax.enclosing(loop) if isinstance(outer, ast.For)]
    given = [names_in(target, ast.Store) for outer in around for target in _targets(outer.target, outer.iter)]
    return isinstance(loop, ast.For) and any(names & names_in(loop.iter, ast.Load) for names in given)


class _Rewriter(ast.NodeTransformer):
    """Puts the given batch in place of an expression, and makes a function's statements run outside it."""

    def __init__(self, replaced: str | None) -> None:
        self._replaced = replaced

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Subscript) and ast.dump(node) == self._replaced:
            return ast.copy_location(ast.Name(_GIVEN, ast.Load()), node)
        if isinstance(node, ast.FunctionDef):
            return node
        made: Any = self.generic_visit(node)
        if isinstance(made, ast.Return | ast.Yield):
            value = made.value or ast.Constant(None)
            return ast.copy_location(ast.Expr(value), node) if isinstance(made, ast.Return) else value
        return made


def _targets(target: ast.expr, iterated: ast.expr) -> Iterator[ast.expr]:
    name, parts, given = _called(iterated), getattr(target, "elts", []), getattr(iterated, "args", [])
    if name == "enumerate" and len(parts) == 2:
        yield from _targets(parts[1], given[0])
    elif name == "zip" and len(parts) == len(given):
        yield from (found for pair in zip(parts, given, strict=True) for found in _targets(*pair))
    elif name == "tqdm" and given:
        yield from _targets(target, given[0])
    elif name != "range":
        yield target


def _called(node: ast.expr) -> str | None:
    return getattr(node.func, "id", getattr(node.func, "attr", None)) if isinstance(node, ast.Call) else None


def _is_path(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def _container_of(node: ast.Subscript) -> ast.expr:
    return node.value.value if isinstance(node.value, ast.Attribute) and node.value.attr == "iloc" else node.value
