"""Finds the variables, attributes and dictionary keys that the user's functions read.

It goes by names. An expression has a *label*: its variable, attribute or constant key, `name[]` for an element of
`name`, or `(1)` for whatever is passed as a second argument. Assignments and calls pass a value from label to label.
"""

from __future__ import annotations

import ast
import collections
import inspect
import linecache
import os
import re
import types
from collections.abc import Iterable, Iterator

from firstfault._diagnosis.capsule.definitions import Source

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LOOKUPS = ("get", "pop", "setdefault")
_ELEMENTS = ("items", "values", "keys", "copy", "to_dict")
_ITERATING = "all any dict enumerate iter len list map max min set sorted sum tuple zip".split()  # noqa: SIM905
_OF_DATACLASS = ("__init__", "__eq__", "__hash__", "__repr__")  # generated, and naming every field
_OPENING = ("vars", "asdict", "astuple", "_asdict")


class Functions:
    """The user's functions as syntax trees, by their code objects and by their names."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.plain: dict[str, list[Function]] = collections.defaultdict(list)
        self.methods: dict[str, list[Function]] = collections.defaultdict(list)
        self.imported: set[str] = set()
        self.attributes: set[str] = set()  # those that the user's code sets or declares
        self.words: set[str] = set()  # every name, and every key of a dictionary literal
        self.numbers: set[object] = set()
        self._starts: dict[tuple[str, str, int], list[Function]] = collections.defaultdict(list)
        self._files: set[str] = set()
        for text in sources:
            self._index(text.file, text.tree)

    def of(self, code: types.CodeType) -> list[Function]:
        """Return the functions in the source that may be this code."""
        if (file := os.path.abspath(code.co_filename)) not in self._files:  # such as a notebook's cell
            try:
                self._index(file, ast.parse("".join(linecache.getlines(code.co_filename))))
            except (SyntaxError, ValueError):
                self._files.add(file)
        return self._starts[file, code.co_name, code.co_firstlineno]

    def _index(self, file: str, tree: ast.AST) -> None:
        self._files.add(file)
        members: set[ast.AST] = set()
        for node in ast.walk(tree):
            match node:
                case ast.ClassDef(body=body):
                    members.update(body)
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    self._starts[file, name, min(part.lineno for part in (node, *node.decorator_list))].append(node)
                    (self.methods if node in members else self.plain)[name].append(node)
                case ast.Lambda():
                    self._starts[file, "<lambda>", node.lineno].append(node)
                case ast.alias(name=name, asname=alias):
                    self.imported.add(alias or name.partition(".")[0])
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    self.attributes.add(name)
                case ast.AnnAssign(target=ast.Name(id=name)) if node in members:
                    self.attributes.add(name)
                case ast.Name(id=name) | ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                    self.words.add(name)
                case ast.Dict(keys=keys):
                    self.words.update(filter(None, map(_constant_key, keys)))
                case ast.Constant(value=int(number) | float(number)):
                    self.numbers.add(number)


class Reads:
    """Collects what some functions read. With `follow_calls`, it adds the functions that they name."""

    def __init__(self, functions: Functions, *, follow_calls: bool) -> None:
        self.nodes: set[Function] = set()
        self.codes: set[types.CodeType] = set()
        self.variables: set[str] = set()
        self.fields: set[str] = set()  # attributes and string constants
        self.compared: set[str] = set()  # string constants that something is compared with or looked up in
        self.keyed: set[str] = set()  # labels that get a computed key, or are handed to code that is not known
        self.iterated: set[str] = set()
        self.opened: set[str] = set()  # labels of objects whose attributes are all read, as by `vars`
        self._patterns: set[str] = set()  # of the keys that f-strings make
        self._flows: dict[str, set[str]] = collections.defaultdict(set)
        self._functions, self._follow_calls = functions, follow_calls

    def add(self, code: types.CodeType) -> None:
        """Add what this code reads."""
        if code in self.codes or (code.co_filename == "<string>" and code.co_name in _OF_DATACLASS):
            return
        self.codes.add(code)
        waiting = list(self._functions.of(code))
        if not waiting and (code.co_name == "<lambda>" or not code.co_name.startswith("<")):
            self._add_compiled(code)
        while waiting:
            if (function := waiting.pop()) not in self.nodes:
                self.nodes.add(function)
                named = self._add_function(function)
                waiting += named if self._follow_calls else []

    def has_field(self, key: object) -> bool:
        """Return whether the code names this attribute or key, or can make it with an f-string."""
        return key in self.fields or (isinstance(key, str) and any(re.fullmatch(form, key) for form in self._patterns))

    def takes_any_entry(self, labels: Iterable[str]) -> bool:
        """Return whether the code may take an entry of this dictionary without naming its key."""
        return not self.aliases(labels).isdisjoint(self.keyed | self.iterated | self.opened)

    def aliases(self, labels: Iterable[str]) -> set[str]:
        """Return these labels, and all that their values are passed to."""
        found, waiting = set(), list(labels)
        while waiting:
            if (label := waiting.pop()) not in found:
                found.add(label)
                waiting += self._flows.get(label, ())
        return found

    def _add_compiled(self, code: types.CodeType) -> None:
        """Without its source, assume that the code may take anything from whatever it names."""
        names = {*code.co_names, *code.co_freevars, *(f"({position})" for position in range(code.co_argcount))}
        self.variables |= names
        self.fields |= (words := words_in(code))
        (self.keyed if words.isdisjoint(_ELEMENTS) else self.iterated).update(names | words)
        for inner in filter(inspect.iscode, code.co_consts):
            self._add_compiled(inner)

    def _add_function(self, function: Function) -> list[Function]:
        """Note what it reads, and return the functions that it names."""
        name, known, named = getattr(function, "name", ""), self._functions, list[Function]()
        for position, parameter in enumerate(_parameters(function)):
            self._flows[f"({position})"].add(parameter)
        for node in _walk(function, constructs=name == "__init__"):
            match node:
                case ast.Name(id=variable, ctx=ast.Load()):
                    self.variables.add(variable)
                    named += known.plain.get(variable, ())
                case ast.Attribute(value=base, attr=attribute, ctx=ast.Load()):
                    if name != "__init__" or _label(base) != "self":  # a constructor reads what it has just set
                        self.fields.add(attribute)
                    named += known.methods.get(attribute, ()) if attribute != "__init__" else ()
                    named += known.plain.get(attribute, ()) if _label(base) in known.imported else ()
                    if attribute == "__dict__":
                        self._mark(self.opened, base)
                case ast.AugAssign(target=ast.Attribute(attr=attribute)):
                    self.fields.add(attribute)
                case ast.AugAssign(target=ast.Name(id=variable)):
                    self.variables.add(variable)
                case ast.Constant(value=str(text)):
                    self.fields.add(text)
                case ast.MatchClass(kwd_attrs=attributes):
                    self.fields.update(attributes)
                case ast.Call():
                    self._call(node)
                case _:
                    self._use(node, name)
        return named

    def _use(self, node: ast.AST, function: str) -> None:
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Dict):
            parts = node.keys if isinstance(node, ast.Dict) else list(ast.walk(node))
            self.compared.update(filter(None, map(_constant_key, parts)))
        match node:
            case ast.Subscript(value=base, slice=key):
                self._lookup(base, key)
            case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[base]):
                self._lookup(base, key)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                self._assign(target, value)
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                self._unpack(target, value)
            case ast.Return(value=ast.expr() as value):
                self._flow(value, function)
            case ast.Starred(value=value) | ast.keyword(arg=None, value=value):
                self._mark(self.iterated, value)
            case ast.Dict(keys=keys, values=values):
                for given, value in zip(keys, values, strict=True):
                    self._mark(self.keyed if given else self.iterated, value)
            case ast.Tuple(elts=values) | ast.List(elts=values) | ast.BoolOp(values=values):
                self._mark(self.keyed, *values)
            case ast.IfExp(body=one, orelse=other) | ast.BinOp(left=one, op=ast.BitOr(), right=other):
                self._mark(self.keyed, one, other)
            case ast.Lambda(body=value) | ast.Yield(value=ast.expr() as value) | ast.Match(subject=value):
                self._mark(self.keyed, value)

    def _call(self, call: ast.Call) -> None:
        name, arguments = _label(call.func) or "", call.args
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        if name in ("getattr", "hasattr") and len(arguments) > 1:
            self._lookup(arguments[0], arguments[1])
        elif owner and name in _LOOKUPS and arguments:
            self._lookup(owner, arguments[0])
        elif owner and name in _ELEMENTS:
            self._mark(self.iterated, owner)
        elif name in _OPENING:
            self._mark(self.opened, *(arguments or filter(None, [owner])))
        elif not owner and name in _ITERATING:
            self._mark(self.iterated, *arguments)
        elif name != "isinstance":
            callees = [*self._functions.plain.get(name, ()), *self._functions.methods.get(name, ())]
            callees = [f for f in callees if not f.args.vararg and not f.args.kwarg and name != "__init__"]
            for position, value in enumerate(arguments):
                parameters = [label for callee in callees for label in _parameters(callee)[position : position + 1]]
                self._flow(value, *(parameters or [f"({position})"]))
            for keyword in call.keywords:
                self._flow(keyword.value, keyword.arg)
            if not callees:
                self._mark(self.keyed, *arguments, *(keyword.value for keyword in call.keywords))

    def _lookup(self, base: ast.expr, key: ast.expr) -> None:
        if _constant_key(key) is None:
            self._mark(self.keyed, base)
        if isinstance(key, ast.JoinedStr) and any(parts := list(map(_constant_key, key.values))):
            self._patterns.add("".join(re.escape(part) if part else ".*" for part in parts))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value)
        else:
            self._flow(value, _label(target))

    def _unpack(self, target: ast.expr, value: ast.expr) -> None:
        for node in ast.walk(value):  # through `enumerate`, `zip` and `items`
            if (label := _label(node)) and label != "self":
                self._flows[f"{label}[]"].update(filter(None, map(_label, ast.walk(target))))
        self._mark(self.iterated, value)

    def _flow(self, value: ast.expr, *targets: str | None) -> None:
        if label := _label(value):
            self._flows[label].update(filter(None, targets))

    def _mark(self, labels: set[str], *values: ast.expr) -> None:
        labels.update(filter(None, map(_label, values)))


def words_in(code: types.CodeType) -> set[str]:
    """Return the attributes, globals and string constants that compiled code names."""
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}


def _walk(function: Function, *, constructs: bool) -> Iterator[ast.AST]:
    """Yield its nodes. A constructor does not read an argument that it only stores under the argument's own name."""
    waiting: list[ast.AST] = [function]
    while waiting:
        match node := waiting.pop():
            case ast.Assign([ast.Attribute(attr=name)], ast.Name(id=given)) if constructs and name == given:
                continue
        yield node
        waiting += ast.iter_child_nodes(node)


def _parameters(function: Function) -> list[str]:
    return [
        given.arg for given in (*function.args.posonlyargs, *function.args.args) if given.arg not in ("self", "cls")
    ]


def _constant_key(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _label(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=base, slice=key) | ast.Call(func=ast.Name(id="getattr"), args=[base, key, *_]):
            return _constant_key(key) or f"{_label(base)}[]"
        case ast.Call(func=ast.Attribute(value=base, attr=method), args=[key, *_]) if method in _LOOKUPS:
            return _constant_key(key) or f"{_label(base)}[]"
        case ast.Call(func=function):
            return _label(function)
    return None
