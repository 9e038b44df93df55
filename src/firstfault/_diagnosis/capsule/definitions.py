"""Runs the part of a source file that only defines things, which trains nothing and loads no data."""

from __future__ import annotations
import __future__

import ast
import builtins
import dis
import enum
import functools
import logging
import pathlib
import re
import types
from collections.abc import Iterator
from typing import Any

from firstfault._base import debug

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_PURE = re.compile(
    r"bool|int|float|complex|str|tuple|list|dict|set|frozenset|len|min|max|abs|round|sum|pow|range|sorted|slice"
    r"|math\.\w+|(np|numpy)\.(log|log2|log10|exp|sqrt|finfo|float\d+)|(os\.)?(environ\.get|getenv)"
    r"|os\.path\.(join|dirname|abspath|expanduser)|(pathlib\.)?Path|(logging\.)?getLogger|re\.compile"
    r"|(collections\.)?namedtuple|(typing\.)?(TypeVar|NewType)|(functools\.)?partial"
    r"|torch\.(device|finfo|iinfo|[\w.]+\.is_available)|.+\)\.(lower|upper|strip|split|resolve)"
    r"|(jax\.)?(jit|vmap|grad|value_and_grad|checkpoint|remat|custom_[jv][vj]p)"
)
# Statements that complete a definition.
_REGISTERS = re.compile(r"\w+\.def(vjp|jvps?)|((jax\.)?tree_util\.)?register_(pytree\w*|dataclass|static)")
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath, re.Pattern)
_SETTINGS = ("dtype", "device", "DType")  # of any framework


class Source:
    """One Python file, parsed."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text
        self.tree = ast.parse(text, file)
        futures = [node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        postponed = any(alias.name == "annotations" for node in futures for alias in node.names)
        self._flags = __future__.annotations.compiler_flag if postponed else 0

    @functools.cached_property
    def code(self) -> types.CodeType:
        """The whole file, compiled."""
        return compile(self.tree, self.file, "exec", dont_inherit=True)

    def compiled(self, statement: ast.stmt) -> types.CodeType:
        """Compile one of the file's statements alone."""
        code: types.CodeType = compile(ast.Module([statement], []), self.file, "exec", self._flags, dont_inherit=True)
        return code

    def definitions(self) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
        """Yield the functions and classes at the file's top level, in any branch."""
        return (node for node in flattened(self.tree.body) if isinstance(node, DEFINITIONS))


class TopLevelWalk:
    """Goes through a file's top level, and runs its imports, its definitions and its assignments of constants."""

    def __init__(self, source: Source, name: str, namespace: dict[str, Any]) -> None:
        self.source, self.name, self.namespace = source, name, namespace
        self.failures: dict[str, Exception] = {}  # by the name that was not bound
        self.computed: set[str] = set()  # names whose values come from statements that are not run
        self.assigned: set[str] = set()
        self._failed = 0

    def run(self) -> None:
        """Go through the file."""
        self._block(self.source.tree.body, certain=True)

    def define(self, statement: ast.stmt) -> None:
        """Run an import, a definition or a registration."""
        exec(self.source.compiled(statement), self.namespace)

    def can_evaluate(self, expression: ast.expr) -> bool:
        """Return whether an expression is pure, and needs no value from a statement that was skipped."""
        return is_pure(expression) and self.computed.isdisjoint(names_in(expression))

    def bound(self, names: list[str], fresh: bool) -> None:
        """Take note of a statement's names. `fresh` says that it ran and gave them their values."""

    def _block(self, statements: list[ast.stmt], certain: bool) -> None:
        for statement in statements:
            if isinstance(statement, IMPORTS):
                for single in one_by_one(statement):
                    self._attempt(single)
            elif isinstance(statement, DEFINITIONS) or _registers(statement):
                self._attempt(statement)
            elif isinstance(statement, ast.If) and (truth := self._truth(statement.test)) is not None:
                self._block(statement.body if truth else statement.orelse, certain)
            elif isinstance(statement, ast.Try):
                before = self._failed
                self._block(statement.body, certain)
                handler = statement.handlers[0].body if statement.handlers else []
                self._block([*(handler if self._failed > before else statement.orelse), *statement.finalbody], certain)
            elif blocks := blocks_of(statement):
                self._skip(stored_in(statement.target) if isinstance(statement, ast.For) else [])
                for block in reversed(blocks):
                    self._block(block, certain=False)
            elif certain and (value := assigned_value(statement)) is not None and self.can_evaluate(value):
                self._attempt(statement)
            else:
                self._skip(stored_in(statement))

    def _attempt(self, statement: ast.stmt) -> None:
        names, assigns = names_bound(statement), assigned_value(statement) is not None
        try:
            if assigns:
                exec(self.source.compiled(statement), self.namespace)
            else:
                self.define(statement)
        except Exception as error:  # it matters only if the step needs the name
            self.failures.update(dict.fromkeys(names, error))
            self._failed += 1
            self._skip(names)
        else:
            self.computed.difference_update(names)
            (self.assigned.update if assigns else self.assigned.difference_update)(names)
            self.bound(names, True)

    def _skip(self, names: list[str]) -> None:
        self.computed.update(names)
        self.bound(names, False)

    def _truth(self, test: ast.expr) -> bool | None:
        if self.can_evaluate(test):
            with debug.tolerate():
                code = compile(ast.Expression(test), self.source.file, "eval", dont_inherit=True)
                return bool(eval(code, self.namespace, {"__name__": self.name}))
        return None


def needed_to_define(tree: ast.Module, live: dict[str, Any], wanted: set[str]) -> Iterator[ast.AST]:
    """Yield the parts of a file, outside its functions, without which the `wanted` names would be defined wrongly."""
    for statement in flattened(tree.body):
        if _registers(statement):
            yield statement
        elif isinstance(statement, ast.If) and is_pure(statement.test):
            yield statement.test
        elif (value := assigned_value(statement)) and is_pure(value):
            made = {name: live.get(name) for name in names_bound(statement)}
            if any(isinstance(item, type) or (callable(item) and name in wanted) for name, item in made.items()):
                yield value
    for node in ast.walk(tree):
        if isinstance(node, DEFINITIONS):
            yield from node.decorator_list
        if isinstance(node, ast.ClassDef):
            yield from (*node.bases, *node.keywords)
            is_enum = isinstance(live.get(node.name), enum.EnumMeta)
            for statement in node.body:
                if isinstance(statement, ast.AnnAssign):
                    yield statement.annotation
                names = names_bound(statement) if (value := assigned_value(statement)) else []
                if value and any(is_enum or name in wanted or name.startswith("__") for name in names):
                    yield from _wanted_entries(value, wanted)


def _wanted_entries(value: ast.expr, wanted: set[str]) -> Iterator[ast.expr]:
    if not isinstance(value, ast.Dict):
        yield value
        return
    yield from filter(None, value.keys)
    for key, entry in zip(value.keys, value.values, strict=True):
        if not isinstance(key, ast.Constant) or not isinstance(key.value, str) or key.value in wanted:
            yield from _wanted_entries(entry, wanted)


def is_pure(node: ast.AST) -> bool:
    """Return whether an expression calls only functions that are known to be quick and to have no effect."""
    if isinstance(node, ast.Lambda):
        return is_pure(node.args)
    if isinstance(node, ast.Call) and not _PURE.fullmatch(ast.unparse(node.func)):
        return False
    return not isinstance(node, ast.comprehension | ast.NamedExpr) and all(map(is_pure, ast.iter_child_nodes(node)))


def is_literal(node: ast.expr) -> bool:
    """Return whether an expression is a constant, perhaps with a sign."""
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _registers(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and _REGISTERS.fullmatch(ast.unparse(call.func)) is not None


def assigned_value(statement: ast.stmt) -> ast.expr | None:
    """Return the right-hand side, if the statement only binds names."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    mutates = any(isinstance(node, ast.Attribute | ast.Subscript) for target in targets for node in ast.walk(target))
    return None if mutates else statement.value


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the blocks of a compound statement that is no definition."""
    if isinstance(statement, DEFINITIONS):
        return []
    clauses = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    own = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return [block for block in (*own, *(clause.body for clause in clauses)) if block]


def flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield these statements and all those in their blocks."""
    for statement in statements:
        yield statement
        for block in blocks_of(statement):
            yield from flattened(block)


def one_by_one(statement: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
    """Split an import into one statement for each name."""
    fields = dict(ast.iter_fields(statement))
    return [ast.copy_location(type(statement)(**{**fields, "names": [alias]}), statement) for alias in statement.names]


def calls_of(tree: ast.AST, cls: type) -> list[ast.Call]:
    """Return the calls in a file that may construct this class, going by its name."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == cls.__name__]


def has_unpacking(call: ast.Call) -> bool:
    """Return whether a call has `*args` or `**kwargs`, and so may give any argument."""
    return any(isinstance(arg, ast.Starred) for arg in call.args) or any(not given.arg for given in call.keywords)


def names_bound(statement: ast.stmt) -> list[str]:
    """Return the names that a statement imports, defines or assigns."""
    if isinstance(statement, IMPORTS):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    return [statement.name] if isinstance(statement, DEFINITIONS) else stored_in(statement)


def stored_in(node: ast.AST) -> list[str]:
    """Return the variables that are assigned anywhere in a node."""
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


def names_in(node: ast.AST) -> set[str]:
    """Return the variables that appear anywhere in a node."""
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def strings_in(node: ast.AST) -> set[str]:
    """Return the string constants in a node."""
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)}


def reads_environment(node: ast.AST) -> bool:
    """Return whether a node mentions `environ` or `getenv`."""
    return re.search(r"\b(environ|getenv)\b", ast.unparse(node)) is not None


def globals_read(code: types.CodeType, *, nested: bool = True) -> Iterator[list[str]]:
    """Yield each global that the code loads, followed by the attributes that it takes from it."""
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            chain = [instruction.argval] if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else []
    for constant in code.co_consts if nested else ():
        if isinstance(constant, types.CodeType):
            yield from globals_read(constant)


def constant_text(value: Any) -> str | None:
    """Return text that is equal for equal constants in any process, or None for anything else."""
    kind = type(value)
    if isinstance(value, _PLAIN) or kind.__module__ in ("typing", "numpy") or kind.__name__ in _SETTINGS:
        return None if getattr(value, "shape", ()) else repr(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return value.__qualname__
    if isinstance(value, logging.Logger):
        return value.name
    if type(value).__name__ not in vars(builtins) or not isinstance(value, tuple | list | set | frozenset | dict):
        return None
    parts = [constant_text(item) for item in (value.items() if isinstance(value, dict) else value)]
    ordered = sorted(map(str, parts)) if isinstance(value, set | frozenset) else parts
    return None if None in parts else f"{type(value).__name__}{ordered}"
