"""Turns the statement in which an exception was raised into a function of the arrays that it reads.

A tape holds a framework's calls. This is how plain Python between them, such as an `assert` or a lookup by a label,
is run again with other samples.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from firstfault._diagnosis.exceptions.syntax import Syntax, lines_of, names_in

_NOT_ALONE = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)


@dataclass
class Statement:
    """A function that runs the statement, and the values that the program's frame had for its parameters."""

    function: Callable[..., object]
    arguments: dict[str, Any]


def statement_at(
    frame: FrameType, line: int, has_arrays: Callable[[Any], bool], training: Collection[int]
) -> Statement | None:
    """Return the statement on this line, with the earlier ones that make its plain values from arrays.

    No other statement is included that is on one of the `training` lines. Return None if it reads no array.
    """
    syntax, known = Syntax(frame), {**frame.f_globals, **frame.f_locals}
    failed = syntax.statement_on(line)
    if hasattr(failed, "body") and any(number in training for number in lines_of(failed)):
        return None

    def is_array(name: str) -> bool:
        return name in known and has_arrays(known[name])

    def may_run(node: ast.stmt) -> bool:
        return all(number not in training or number in lines_of(failed) for number in lines_of(node))

    body: list[ast.stmt] = [failed]
    for inner, outer in syntax.enclosing(failed):
        block = next((part for _, part in ast.iter_fields(outer) if isinstance(part, list) and inner in part), [])
        for earlier in reversed(block[: block.index(inner)]) if isinstance(inner, ast.stmt) else ():
            plain = {name for name in _read_first(body) if not is_array(name)}
            if isinstance(earlier, ast.Assign | ast.AnnAssign) and plain & names_in(earlier, ast.Store):
                body[:0] = [earlier] if may_run(earlier) else []
        is_undecided = body[-1] is failed or not any(map(is_array, _read_first(body)))  # a message may quote an array
        decides = isinstance(outer, ast.If) and isinstance(failed, ast.Raise) and is_undecided
        counts = isinstance(outer, ast.For) and names_in(outer.target, ast.Store) & _read_first(body)
        if (decides or counts) and isinstance(outer, ast.stmt) and may_run(outer):
            body = [outer]
    arguments = {name: known[name] for name in sorted(_read_first(body)) if name in frame.f_locals or is_array(name)}
    if frame.f_locals is frame.f_globals:
        assigned = set().union(*(names_in(node, ast.Store) for node in body))
        arguments = {name: value for name, value in arguments.items() if is_array(name) or name in assigned}
    if not any(map(is_array, arguments)) or any(isinstance(it, _NOT_ALONE) for node in body for it in ast.walk(node)):
        return None
    return Statement(_function_of(body, list(arguments), frame), arguments)


def _function_of(body: list[ast.stmt], parameters: list[str], frame: FrameType) -> FunctionType:
    # The loop gives a `continue` or a `break` in the body something to leave.
    module = ast.parse(f"def statement({', '.join(parameters)}):\n for _ in [0]: pass")
    module.body[0].body[0].body = body  # type: ignore[attr-defined]
    made: dict[str, Any] = {}
    exec(compile(module, frame.f_code.co_filename, "exec"), made)
    return FunctionType(made["statement"].__code__.replace(co_name=frame.f_code.co_name), frame.f_globals, "<lambda>")


def _read_first(body: list[ast.stmt]) -> set[str]:
    """Return the names that these statements read before they have assigned them."""
    read, assigned = set[str](), set[str]()
    for node in body:
        own = {
            it.target.id for it in ast.walk(node) if isinstance(it, ast.AugAssign) and isinstance(it.target, ast.Name)
        }
        loops = (it.target for it in ast.walk(node) if isinstance(it, ast.For | ast.comprehension))
        read |= (names_in(node, ast.Load) | own).difference(assigned, *(names_in(it, ast.Store) for it in loops))
        assigned |= names_in(node, ast.Store)
    return read
