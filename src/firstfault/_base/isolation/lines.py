"""Finds the objects that a line of Python is about to use, without running any of the program's code."""

import collections
import dis
import functools
import itertools
import types
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

MISSING: Any = object()
_MOST_ITEMS, _MOST_DEPTH = 64, 5
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
_CHANGES = """
    append appendleft extend extendleft insert pop popleft popitem remove discard clear add update setdefault sort
    reverse rotate move_to_end subtract shuffle heappush heappop heapreplace heappushpop insort fill put copyto at
"""
_CHANGING_NAMES = frozenset(_CHANGES.split())
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass
class Line:
    """The names that one line reads and assigns."""

    globals: set[str] = field(default_factory=set)
    locals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stored_globals: set[str] = field(default_factory=set)
    stored_cells: set[str] = field(default_factory=set)
    stored_attributes: set[str] = field(default_factory=set)
    stores_item: bool = False
    may_change: bool = False  # it assigns an item, works in place, or calls a method such as `append`
    opens_block: bool = False  # it is a `with` line, which Python visits again just before it calls __exit__


def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    """Return the names on each line. An attribute counts for the line that names its owner."""
    lines: dict[int | None, Line] = collections.defaultdict(Line)
    starts = dict(dis.findlinestarts(code))
    current = line = lines[code.co_firstlineno]
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        current = lines[starts[instruction.offset]] if instruction.offset in starts else current
        line = line if operation in (*_ATTRIBUTE_LOADS, "EXTENDED_ARG") else current
        if operation in _ATTRIBUTE_LOADS or (operation == "LOAD_CONST" and "getattr" in line.globals):
            line.attributes.add(str(name))
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.globals.add(name)
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            line.locals.update(name if isinstance(name, tuple) else [name])
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.stored_globals.add(name)
        elif operation == "STORE_DEREF" and name in code.co_freevars:
            line.stored_cells.add(name)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            line.stored_attributes.add(name)
        line.stores_item |= operation in ("STORE_SUBSCR", "STORE_SLICE")
        in_place = operation.startswith("INPLACE") or (operation == "BINARY_OP" and instruction.argrepr.endswith("="))
        names_change = isinstance(name, str) and name in _CHANGING_NAMES
        line.may_change |= line.stores_item or in_place or names_change or operation == "DELETE_SUBSCR"
        line.opens_block |= "WITH" in operation or operation == "LOAD_SPECIAL"
    return lines


def objects_used(frame: types.FrameType, line: Line, new: Container[int]) -> Iterator[tuple[Any, bool]]:
    """Yield each object that the line can reach, and whether it is only a local variable.

    A local variable was either made by the replay, or taken from somewhere else on an earlier line. So were the
    attributes of the objects whose ids are in `new`.
    """
    code, variables = frame.f_code, frame.f_locals if line.locals else {}
    is_inline = frame.f_back is not None and any(constant is code for constant in frame.f_back.f_code.co_consts)
    found = [(frame.f_globals.get(name), False) for name in line.globals]
    found += [(variables.get(name), is_inline or name not in code.co_freevars) for name in line.locals]
    seen: dict[int, Any] = {}
    for _ in range(_MOST_DEPTH):
        level, found = found, []
        for value, is_local in level:
            if type(value) not in _PLAIN and value is not MISSING and id(value) not in seen:
                seen[id(value)] = value
                yield value, is_local
                found += [(part, is_local) for part in _parts(value)]
                found += [(attribute_of(value, name), id(value) in new) for name in line.attributes]
                if "type" in line.globals or "__class__" in line.attributes:
                    found.append((type(value), False))


def attribute_of(owner: Any, name: str) -> Any:
    """Return an attribute's stored value, or MISSING. No property and no __getattr__ is run."""
    own = own_attributes(owner)
    if name in own:
        return own[name]
    if name in (children := own.get("_modules") or ()) and isinstance(children, dict):  # torch.nn.Module
        return children[name]
    for base in (owner if issubclass(type(owner), type) else type(owner)).__mro__:
        if (value := vars(base).get(name, MISSING)) is not MISSING:
            if type(value) is not types.MemberDescriptorType:
                return MISSING if hasattr(type(value), "__get__") else value
            try:
                return value.__get__(owner)
            except (AttributeError, TypeError):
                break
    return MISSING


def own_attributes(owner: Any) -> Any:
    """Return the object's __dict__, or an empty one."""
    try:
        return object.__getattribute__(owner, "__dict__") if not issubclass(type(owner), type) else vars(owner)
    except (AttributeError, TypeError):
        return {}


def _parts(value: Any) -> list[Any]:
    """Return what a container holds, or what a callable is bound to."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is memoryview:
        try:
            return [value.obj]
        except ValueError:  # it was released
            return []
    for base, items in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
        if issubclass(kind, base):
            return list(itertools.islice(items(value), _MOST_ITEMS))
    return []
