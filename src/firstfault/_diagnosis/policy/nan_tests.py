"""Finds the places where the user's program tests a value for NaN or Inf."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Mapping
from types import CodeType

from firstfault._base import source
from firstfault._diagnosis.handwritten.syntax import Script, inside
from firstfault._diagnosis.policy.program import Located, Program, imported_name, script_of

# What each library function returns for a bad value.
_TESTS = {
    **dict.fromkeys(("isnan", "isinf", "isposinf", "isneginf", "is_nan", "is_inf", "isna", "isnull"), True),
    **dict.fromkeys(("isfinite", "is_finite", "notna", "notnull"), False),
}
# These leave out or replace bad values.
_TOLERANT = frozenset(
    {"nan_to_num", "nanmean", "nansum", "nanmedian", "nanmax", "nanmin", "nanargmin", "nanargmax", "nanstd"}
    | {"dropna", "fillna", "masked_invalid"}
)
_WRAPPERS = ("any", "all", "item", "bool", "numpy", "cpu", "sum", "reduce_any", "reduce_all")
_DEEPEST = 4


def tests_for_nan(frames: Iterable[source.StackFrame]) -> bool:
    """Return whether a function of the user's on this stack, or one that it calls, looks for NaN."""
    return any(source.is_users(code.co_filename) and _function_tests(code) for code, _, _ in frames)


def file_tests_for_nan(frames: Iterable[source.StackFrame]) -> bool:
    """Return the same of the whole files, since an array that leaves the framework may be dealt with anywhere."""
    codes = [code for code, _, _ in frames if source.is_users(code.co_filename)]
    return any(_file_tests(script) if (script := script_of(c.co_filename)) else _function_tests(c) for c in codes)


def any_test(program: Program, nodes: Iterable[Located]) -> bool:
    """Return whether one of these nodes tests for bad values, leaves them out or replaces them."""
    for script, node in nodes:
        name = _library_function(program, script, node)
        if name in _TESTS or name in _TOLERANT or _comparison(script, node) is not None or _is_not_below(node):
            return True
    return False


def outcome(program: Program, script: Script, node: ast.AST, flags: Mapping[str, bool], depth: int = 0) -> bool | None:
    """Return what a condition gives for a bad value, or None if it is no test for one.

    `flags` has the same for variables, by their source text.
    """

    def of(part: ast.AST) -> bool | None:
        return outcome(program, script, part, flags, depth)

    match node:
        case ast.Name() | ast.Attribute():
            return flags.get(ast.unparse(node))
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return (_is_not_below(node) or None) if (inner := of(operand)) is None else not inner
        case ast.BoolOp(op=op, values=values):
            known = [result for result in map(of, values) if result is not None]
            return (any if isinstance(op, ast.Or) else all)(known) if known else None
        case ast.BinOp(op=ast.BitOr(), left=left, right=right):
            return of(left) or of(right)
        case ast.Compare():
            return _comparison(script, node)
        case ast.GeneratorExp(elt=inner_node) | ast.ListComp(elt=inner_node) | ast.NamedExpr(value=inner_node):
            return of(inner_node)
        case ast.Call(func=function, args=args):
            if (name := _library_function(program, script, node)) in _TESTS:
                return _TESTS[name]
            if name in _WRAPPERS:
                return of(args[0]) if args else of(getattr(function, "value", function))
            return _returned(program, program.definitions(script, function), depth) if depth < _DEEPEST else None
    return None


def _returned(program: Program, functions: list[Located], depth: int) -> bool | None:
    for script, function in functions:
        returns = (node.value for node in inside(function) if isinstance(node, ast.Return) and node.value)
        for value in [function.body] if isinstance(function, ast.Lambda) else returns:
            if (found := outcome(program, script, value, {}, depth + 1)) is not None:
                return found
    return None


def _library_function(program: Program, script: Script, node: ast.AST) -> str:
    """Return the last name of a function that is called or imported, unless the user has defined it."""
    function = node.func if isinstance(node, ast.Call) else node
    name = imported_name(script, function).rpartition(".")[2]
    if not name and isinstance(node, ast.Call):
        name = getattr(function, "attr", None) or getattr(function, "id", "")
    is_known = name in _TESTS or name in _TOLERANT or name in _WRAPPERS
    return name if name and is_known and not program.definitions(script, function) else ""


def _comparison(script: Script, node: ast.AST) -> bool | None:
    """Return what `x != x` or a comparison with infinity gives for a bad value, and None for any other node."""
    if not isinstance(node, ast.Compare) or len(node.ops) != 1:
        return None
    left, op, right = node.left, node.ops[0], node.comparators[0]
    if isinstance(op, ast.Eq | ast.NotEq) and ast.dump(left) == ast.dump(right):
        return isinstance(op, ast.NotEq)
    if _is_infinity(script, right):
        return isinstance(op, ast.Eq | ast.GtE)
    return None


def _is_not_below(node: ast.AST) -> bool:
    """Return whether this is `not x < limit`, which differs from `x >= limit` only for NaN."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Compare(ops=[ast.Lt() | ast.LtE()])):
            return True
    return False


def _is_infinity(script: Script, node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))]):
            return text.lower() in ("inf", "infinity")
    return imported_name(script, node).endswith(".inf")


@functools.lru_cache(maxsize=256)
def _function_tests(code: CodeType) -> bool:
    if (script := script_of(code.co_filename)) is None:  # as under `python -c`
        return any(name in _TESTS or name in _TOLERANT for name in code.co_names)
    first = code.co_firstlineno
    named = script.functions.get(code.co_name, ())
    roots: list[ast.AST] = [
        f for f in named if first in (f.lineno, *(decorator.lineno for decorator in f.decorator_list))
    ]
    roots = roots or [script.tree if code.co_name == "<module>" else script.statement_at(first) or ast.Pass()]
    program = Program([script], located := [(script, root) for root in roots])
    return any_test(program, program.reached(located))


@functools.lru_cache(maxsize=32)
def _file_tests(script: Script) -> bool:
    return any_test(Program([script]), ((script, node) for node in script.parents))
