"""Finds what the user has changed since the fault, by function, and where the old lines are now."""

from __future__ import annotations

import ast
import copy
import difflib
import inspect
import os
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from firstfault._base.findings import Frame
from firstfault._diagnosis.capsule import definitions
from firstfault._diagnosis.capsule.collector import digest
from firstfault._diagnosis.capsule.definitions import DEFINITIONS, IMPORTS, Source
from firstfault._diagnosis.capsule.program import Program

Key = tuple[str, str]  # a file, and a qualified name in it; "" is the code at its top level


@dataclass
class _Unit:
    """A function, a method, the rest of a class, or the rest of a file."""

    text: str
    reads: set[str]  # globals, and their attributes
    mentions: set[str]  # every name
    lines: range
    is_class: bool = False


class Edits:
    """The differences between a capsule's sources and the files. With `nested`, an inner function is a unit too."""

    def __init__(self, program: Program, *, nested: bool = False) -> None:
        self._old: dict[Key, _Unit] = {}
        self._new: dict[Key, _Unit] = {}
        self.moves: dict[str, list[tuple[str, int, int, int, int]]] = {}  # difflib's opcodes, by changed file
        self.constants = _changed_constants(program)
        for name, old in program.recorded.items():
            new = program.sources[name]
            if old.text != new.text:
                matcher = difflib.SequenceMatcher(None, old.text.split("\n"), new.text.split("\n"), autojunk=False)
                self.moves[old.file] = list(matcher.get_opcodes())
            # A constant that can no longer be worked out has its old value, so its edit is one of the top level.
            computed = program.walks[name].computed if name in program.walks else set()
            constants = set(program.facts["modules"][name]["constants"]) - (computed & self.constants)
            self._old |= _units(old, constants, nested)
            self._new |= _units(new, constants | (_assigned(new).keys() - _assigned(old).keys()), nested)
        kept = {key: unit for key, unit in self._new.items() if key in self._old}
        self.changed = {
            key for key, new in kept.items() if new.text != self._old[key].text or new.reads & self.constants
        }
        # A method that comes or goes changes its class, though nothing else need mention it.
        for file, name in self._new.keys() ^ self._old.keys():
            if "." in name and (file, name.rpartition(".")[0]) in self._old:
                self.changed.add((file, name))

    def ran(self, codes: Iterable[types.CodeType]) -> set[Key]:
        """Return the units that have this code. A function stored by value is not taken for the one around it."""
        starts = {(code.co_filename, code.co_name, code.co_firstlineno) for code in codes}
        return {
            (file, name)
            for (file, name), unit in self._new.items()
            if (file, name.rpartition(".")[2], unit.lines.start) in starts
        }

    def holding(self, frames: Iterable[Frame]) -> set[Key]:
        """Return the functions that had these lines at the fault."""
        lines = {(os.path.abspath(frame.file), frame.line) for frame in frames}
        return {key for key, unit in self._old.items() for file, line in lines if file == key[0] and line in unit.lines}

    def behind(self, constructors: Iterable[Key]) -> set[Key]:
        """Return the changes that these constructors can reach, going by names."""
        reached, waiting = set(), [key for key in constructors if key in self._new]
        while waiting:
            if (key := waiting.pop()) not in reached:
                reached.add(key)
                mentions = self._new[key].mentions - {"__init__"}
                for other, unit in self._new.items():
                    if other[1].rpartition(".")[2] in mentions:
                        inner = (other[0], f"{other[1]}.__init__")
                        waiting += [other, inner] if unit.is_class and inner in self._new else [other]
        return reached & self.changed

    def lines_for(self, frame: Frame) -> range:
        """Return where a line of the stored source is now, or the lines that have replaced it."""
        for tag, start, end, new_start, new_end in self.moves.get(os.path.abspath(frame.file), ()):
            if start < frame.line <= end:
                line = frame.line - start + new_start
                first, last = (line, line) if tag == "equal" else (new_start + 1, max(new_end, new_start + 1))
                return range(first, last + 1)
        return range(frame.line, frame.line + 1)


def constructors_of(cls: type) -> list[Key]:
    """Return the `__init__` methods of a class and its bases."""
    functions = [inspect.unwrap(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base)]
    return [(init.__code__.co_filename, init.__qualname__) for init in functions if hasattr(init, "__code__")]


def listed(keys: Iterable[Key]) -> str:
    """Return the names of some units, for a message."""
    names = sorted({name or f"the top level of {os.path.basename(file)}" for file, name in keys})
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def _assigned(text: Source) -> dict[str, list[ast.stmt]]:
    found: dict[str, list[ast.stmt]] = {}
    for statement in definitions.flattened(text.tree.body):
        singles = definitions.one_by_one(statement) if isinstance(statement, IMPORTS) else [statement]
        for single in singles:
            value = definitions.assigned_value(single)
            if isinstance(single, IMPORTS) or (value and definitions.is_pure(value)):
                for name in definitions.names_bound(single):
                    found.setdefault(name, []).append(single)
    return found


def _changed_constants(program: Program) -> set[str]:
    """Return the constants that an edit or the environment has changed, and not just another machine."""
    changed: set[str] = set()
    inputs: dict[str, set[str]] = {}
    for module, old in program.recorded.items():
        before, digests = _assigned(old), program.facts["modules"][module]["constants"]
        walk = program.walks.get(module)
        for name, statements in _assigned(program.sources[module]).items():
            edited = name in before and list(map(ast.dump, statements)) != list(map(ast.dump, before[name]))
            known = walk is not None and name in digests and name in walk.namespace and name not in walk.computed
            differs = walk is not None and known and digest(walk.namespace[name]) != digests[name][:4]
            if edited or (differs and any(map(definitions.reads_environment, statements))):
                changed.add(name)
            elif differs or not known:
                inputs.setdefault(name, set()).update(*map(_mentions, statements))
    while more := {name for name, mentions in inputs.items() if mentions & changed} - changed:
        changed |= more
    return changed


def _units(text: Source, constants: set[str], nested: bool) -> dict[Key, _Unit]:
    units: dict[Key, _Unit] = {}
    for name, node, first, last in _parts(text.tree.body, "", nested):
        try:
            reads = {part for chain in definitions.globals_read(text.compiled(node)) for part in chain}
        except SyntaxError:  # `nonlocal` needs the function around it
            reads = _mentions(node)
        unit = _Unit(ast.dump(node), reads, _mentions(node), range(first, last + 1), isinstance(node, ast.ClassDef))
        if (earlier := units.get((text.file, name))) is not None:  # defined twice, as a property and its setter are
            unit.text, unit.reads = earlier.text + unit.text, earlier.reads | unit.reads
        units[text.file, name] = unit
    rest = _without_definitions(text.tree.body, constants)
    reads = {name for statement in rest for name in _mentions(statement)}
    units[text.file, ""] = _Unit("".join(map(ast.dump, rest)), reads, set(), range(0))
    return units


def _parts(body: list[ast.stmt], prefix: str, nested: bool) -> Iterator[tuple[str, ast.stmt, int, int]]:
    for node in definitions.flattened(body):
        if isinstance(node, DEFINITIONS):
            bare, first = copy.copy(node), min(part.lineno for part in (node, *node.decorator_list))
            if isinstance(node, ast.ClassDef):
                bare.body = _without_definitions(node.body, set()) or [ast.copy_location(ast.Pass(), node)]
                yield prefix + node.name, bare, 0, -1
                yield from _parts(node.body, f"{prefix}{node.name}.", nested)
            else:
                bare.body = [part for part in node.body if not _is_comment(part)] or node.body
                if nested:
                    bare.body = [_InnerFunctionStripper().visit(copy.deepcopy(part)) for part in bare.body]
                    yield from _parts(node.body, f"{prefix}{node.name}.", nested)
                yield prefix + node.name, bare, first, node.end_lineno or first


class _InnerFunctionStripper(ast.NodeTransformer):
    """Leaves of an inner function what the outer one evaluates: its decorators, and the defaults that are computed."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        defaults = [default for default in (*node.args.defaults, *node.args.kw_defaults) if default]
        computed = [ast.Expr(default) for default in defaults if not definitions.is_literal(default)]
        node.args, node.body = ast.arguments([], [], None, [], [], None, []), [*computed, ast.Pass()]
        return ast.fix_missing_locations(node)


def _without_definitions(body: list[ast.stmt], constants: set[str]) -> list[ast.stmt]:
    kept: list[ast.stmt] = []
    for statement in body:
        value = definitions.assigned_value(statement)
        names = definitions.names_bound(statement) if value and definitions.is_pure(value) else None
        if isinstance(statement, (*DEFINITIONS, *IMPORTS)) or _is_comment(statement):
            continue
        if names is None or not constants.issuperset(names):
            kept.append(statement := copy.copy(statement))
            for field in ("body", "orelse"):
                if block := getattr(statement, field, None):
                    filler = ast.copy_location(ast.Pass(), statement)
                    setattr(statement, field, _without_definitions(block, constants) or [filler])
    return kept


def _is_comment(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _mentions(node: ast.AST) -> set[str]:
    attributes = {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    imported = {part.name for part in ast.walk(node) if isinstance(part, ast.alias)}
    return definitions.names_in(node) | attributes | imported
