"""Chooses the attributes and dictionary entries that a capsule stores, so that it holds no unread password or table.

A value that the step reads is stored. One that it *may* read, or that only an edit could need, is stored without any
text that the capsule does not hold already. Every other value is withheld.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from firstfault._base import debug, source
from firstfault._diagnosis.capsule import owners
from firstfault._diagnosis.capsule.literals import LONG_NUMBER, STAND_IN, checksum
from firstfault._diagnosis.capsule.reads import Functions, Reads, words_in

_LAYER_NAMESPACES = ("torch", "torch.nn", "torch.nn.functional", "keras.activations", "jax.nn")
_UNITED = ("certain", "handed_on", "by_constructor")  # an object with several uses has these if any use has
_SCALARS = {type(None), bool, int, float, complex}
_CONTAINERS = (dict, list, tuple, set, frozenset, types.MappingProxyType, os._Environ)
_CODE = (type, types.FunctionType, types.ModuleType)
_NEVER_PRUNED = (*_CODE, enum.Enum, types.MethodType)
_OF_THE_RUN = ("trainer", "fabric", "logger", "loggers")  # attributes that lead from a model to accounts and datasets
# Methods that a framework or Python calls, although the user's code does not name them.
_IMPLICIT = (
    *("forward", "backward", "call", "setup", "tree_flatten", "tree_unflatten"),
    *("__call__", "__post_init__", "__getattr__", "__getitem__", "__iter__", "__len__", "__hash__", "__eq__"),
)


@dataclass(frozen=True)
class Withheld:
    """Takes the place of a value that is not stored."""

    what: str


@dataclass
class Pruned:
    """Takes the place of a dictionary whose other keys are not stored. `removed` has their checksums."""

    entries: dict[Any, Any]
    removed: frozenset[str]


@dataclass(frozen=True)
class Use:
    """Describes how the code reaches a value."""

    name: str  # for the message if it is missed
    labels: frozenset[str]
    certain: bool = True  # else the step may not read it at all
    handed_on: bool = False  # to code that may take any part of it
    by_library: bool = False  # it is a library's own state, which may be needed in ways that leave no trace
    by_constructor: bool = False
    is_argument: bool = False  # of a constructor, which can run with any other text in place of a password


class Selection:
    """Decides what to store of each value. `ran` and `library` are the user's and the libraries' code in the step.

    Unless `complete`, they are only the functions that left a trace, and whatever they name counts as having run.
    `plain` turns a framework's own containers into Python's.
    """

    def __init__(
        self,
        functions: Functions,
        ran: Iterable[types.CodeType],
        library: Iterable[types.CodeType],
        plain: Callable[[Any], Any],
        *,
        complete: bool,
    ) -> None:
        self.step = Reads(functions, follow_calls=not complete)
        self.texts: set[str] = set()  # those that the capsule holds anyway
        self.library_words = set[str]().union(*map(words_in, filter(owners.may_read_settings, library)))
        self._possible = Reads(functions, follow_calls=True)  # also in a branch or a layer that was not reached
        self._constructors = Reads(functions, follow_calls=True)  # those too, and the constructors
        self._functions, self._plain, self._complete = functions, plain, complete
        self._keys: set[str] = set()  # text that the step reads, and may look something up with
        self._uses: dict[int, tuple[Any, Use]] = {}  # of objects that the pickler has yet to reach
        self._enclosing: set[int] = set()
        self._classes: set[type] = set()
        for code in ran:
            for reads in (self.step, self._possible, self._constructors):
                reads.add(code)

    def notice(self, value: Any) -> None:
        """Take account of a function or a class that is being stored, whose code a replay may come to run."""
        if issubclass(type(value), type):
            if value not in self._classes:
                self._classes.add(value)
                for members in map(vars, filter(owners.is_users, value.__mro__)):
                    for name in members.keys() & _IMPLICIT:
                        self.notice(members[name])
                    if code := owners.code_of(members.get("__init__")):
                        self._constructors.add(code)
        elif (code := owners.code_of(value)) and source.is_users(code.co_filename):
            self.notice_code(code)

    def notice_code(self, code: types.CodeType) -> None:
        """Take account of the user's code that a replay may come to run."""
        for reads in (self._possible, self._constructors, *([] if self._complete else [self.step])):
            reads.add(code)

    def knows(self, text: object) -> bool:
        """Return whether storing this text tells nothing new: the code or the capsule has it, or it names a layer."""
        if not isinstance(text, str):
            return False
        layers = [getattr(sys.modules.get(name), "__dict__", ()) for name in _LAYER_NAMESPACES]
        known = (self.texts, self.step.fields, self._constructors.compared, *layers)
        return not text or any(text in words for words in known)

    def variable(self, name: str, value: Any, aliases: Collection[str] = (), *, of_module: bool = False) -> Any:
        """Return what to store for a closure's variable or a global. Only a global has `aliases`.

        A global serves constructors too. `of_module` if it is read as `module.name`.
        """
        for reads in (self.step, self._possible, self._constructors):
            if name in (reads.fields if of_module else reads.variables):
                use = Use(name, frozenset((name, *aliases)), reads is self.step)
                return self._choose(value, replace(use, by_constructor=bool(aliases) or reads is self._constructors))
        return self._unread(value, name)

    def argument(self, name: str | int, value: Any, *, handed_on: bool = True) -> Any:
        """Return what to store for an argument of a call in the step, by its keyword or position."""
        label = name if isinstance(name, str) else f"({name})"
        return self._choose(value, Use("an argument", frozenset([label]), handed_on=handed_on))

    def arguments(
        self, args: Iterable[Any], kwargs: Mapping[str, Any], *, handed_on: bool = True
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return what to store for all the arguments of a call in the step."""
        chosen = functools.partial(self.argument, handed_on=handed_on)
        positional = tuple(chosen(position, value) for position, value in enumerate(args))
        return positional, {key: chosen(key, value) for key, value in kwargs.items()}

    def constructor_argument(self, name: str, value: Any, *, is_keyword: bool = False) -> Any:
        """Return what to store for an argument that is needed only to try an edit of `__init__`.

        `is_keyword` if it is one of `**kwargs`, which the constructor need not name to pass it on.
        """
        reads = self._constructors
        if name in reads.variables or reads.has_field(name) or (is_keyword and type(value) in (*_SCALARS, str, tuple)):
            use = Use(name, frozenset([name]), certain=False, by_constructor=True, is_argument=True)
            return self._choose(value, use)
        return self._unread(value, name)

    def constructor_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return what to store for the `**kwargs` of a constructor."""
        return {name: self.constructor_argument(name, value, is_keyword=True) for name, value in keywords.items()}

    def attribute(self, name: str, value: Any) -> Any:
        """Return what to store for an attribute that a framework keeps apart from its object."""
        if name not in self._functions.attributes:
            return value
        use = Use(f"the attribute {name}", frozenset([name]))
        return self._entry(name, value, use, use, every=False, keyed="self" in self._possible.keyed)

    def attributes(self, owner: Any, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return what to store of an object's attributes. Those that a framework needs are stored whole."""
        kind: type = type(owner)
        self.notice(kind)
        use, (of_framework, of_library) = self._use_of(owner), owners.inherited_attributes(kind)
        if owners.is_users(kind):
            use = replace(use, labels=use.labels | {"self"})
        labels = (reads := self._reads(use)).aliases(use.labels)
        every = not self.step.aliases(use.labels).isdisjoint(self.step.opened)
        keyed = use.handed_on or not labels.isdisjoint(reads.keyed | reads.opened)
        is_plain = isinstance(owner, owners.NAMESPACES) or (owners.is_users(kind) and not of_framework | of_library)
        self._note_keys(state)
        chosen = {}
        for name, value in state.items():
            names = frozenset([name, name.lstrip("_"), *(f"{label}[]" for label in labels)])
            inner = replace(use, name=f"the attribute {name}", labels=names, handed_on=False, by_library=False)
            is_own = is_plain or name in self._functions.attributes
            is_internal = name.startswith("_") and of_framework and not is_own and name not in of_library
            if name in of_framework or name.startswith("__") or is_internal:
                chosen[name] = value
            elif name in of_library or not is_own:
                is_named = every or name in self.library_words or self.step.has_field(name)
                is_needed = is_named or name.lstrip("_") not in _OF_THE_RUN
                is_read = is_named or (name in of_library and is_needed)
                by_library = is_needed and (name in of_library or not owners.is_users(kind))
                inner = replace(inner, certain=use.certain and is_read, handed_on=True, by_library=by_library)
                chosen[name] = self._choose(value, inner)
            else:
                outer = replace(use, handed_on=use.handed_on or bool(of_library))
                chosen[name] = self._entry(name, value, inner, outer, every=every, keyed=keyed)
        return chosen

    def applies_to(self, value: Any) -> bool:
        """Return whether to prune an object: it is the user's, or no framework's and their code reaches it."""
        kind: type = type(value)
        if issubclass(type(value), _NEVER_PRUNED):
            return False
        if owners.is_users(kind) or issubclass(kind, owners.NAMESPACES):
            return True
        is_open = issubclass(kind, Mapping | functools.partial) or not owners.is_numeric(kind)
        return is_open and id(value) in self._uses

    def reduced(self, value: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """Prune what `__reduce_ex__` gives for an object: its constructor's arguments, its state and its entries."""
        padded: tuple[Any, ...] = parts + (None,) * (5 - len(parts))
        make, arguments, state, items, pairs, *rest = padded
        kind, use = type(value), self._use_of(value)
        has_setter = hasattr(kind, "__setstate__")
        if kind is functools.partial:
            self.notice(value.func)
            is_users = (code := owners.code_of(value.func)) is not None and source.is_users(code.co_filename)
            state = (state[0], *self.arguments(value.args, value.keywords, handed_on=not is_users), state[3])
        elif issubclass(kind, tuple) and hasattr(kind, "_fields") and arguments and arguments[0] is kind:
            self._uses[id(value)] = value, replace(use, handed_on=True)  # a named tuple may be unpacked
            arguments = (kind, *self.attributes(value, value._asdict()).values())
        elif issubclass(kind, Mapping) or (has_setter and hasattr(kind, "keys")):
            pairs = pairs and iter(self._entries(dict(pairs), use).items())
            arguments = tuple(self._storage(value, part, use) for part in arguments)
            if type(state) is dict:
                state = self._storage(value, state, use)
                state = {name: self._storage(value, part, use) for name, part in state.items()}
        elif type(state) is dict and type(state.get("__dict__")) is dict:  # pydantic
            state = {**state, "__dict__": self.attributes(value, state["__dict__"])}
        elif type(state) is dict and not has_setter and all(type(name) is str for name in state):
            state = self.attributes(value, state)
        elif type(state) is tuple and not has_setter:  # it has slots
            state = tuple(part and self.attributes(value, part) for part in state)
        elif type(state) is list and dataclasses.is_dataclass(value) and len(state) == len(dataclasses.fields(value)):
            names = [field.name for field in dataclasses.fields(value)]
            state = list(self.attributes(value, dict(zip(names, state, strict=True))).values())
        return (make, arguments, state, items, pairs, *rest)

    def _choose(self, value: Any, use: Use) -> Any:
        """Return what to store for a value. An object is pruned later, when the pickler reaches it."""
        kind = type(value := self._plain(value))
        if kind in _SCALARS:
            return value
        if issubclass(kind, str | bytes | os.PathLike) and not issubclass(kind, enum.Enum):
            if use.certain and kind is str:
                self._keys.add(value)
            if use.certain or self.knows(value):
                return value
            return STAND_IN if use.is_argument and kind is str else Withheld(use.name)
        if kind in _CONTAINERS:
            if id(value) in self._enclosing:
                return Withheld(use.name)
            self._enclosing.add(id(value))
            try:
                return self._dictionary(value, use) if issubclass(kind, Mapping) else self._sequence(value, use)
            finally:
                self._enclosing.remove(id(value))
        if not use.certain and owners.is_opaque(value.__self__ if kind is types.MethodType else value):
            if not use.by_library:
                return Withheld(use.name)
            use = replace(use, certain=True)
        _, other = self._uses.get(id(value), (value, use))
        flags = {flag: getattr(use, flag) or getattr(other, flag) for flag in _UNITED}
        self._uses[id(value)] = value, replace(use, labels=use.labels | other.labels, **flags)
        return value

    def _reads(self, use: Use) -> Reads:
        return self._constructors if use.by_constructor else self._possible

    def _use_of(self, value: Any) -> Use:
        use = self._uses[id(value)][1] if id(value) in self._uses else Use("an object", frozenset())
        kind: type = type(value)
        is_layer, _ = owners.inherited_attributes(kind)  # and so part of the model, however it is reached
        return replace(use, certain=True) if is_layer else use

    def _storage(self, mapping: Any, part: Any, use: Use) -> Any:
        """Prune a part of a mapping's state if it is the dictionary that has the mapping's entries."""
        if issubclass(type(part), Mapping) and type(part) is not dict:  # such as the configuration around it
            return self._choose(part, replace(use, certain=True))
        with debug.tolerate():
            if type(part) is dict and part and part.keys() <= set(mapping.keys()):
                return self._entries(part, use)
        return part

    def _sequence(self, values: Any, use: Use) -> Any:
        if set(map(type, values)) <= _SCALARS:
            return values
        labels = self._reads(use).aliases(use.labels)
        handed_on = use.handed_on or not self._possible.aliases(use.labels).isdisjoint(self._possible.keyed)
        inner = replace(use, labels=frozenset(f"{label}[]" for label in labels), handed_on=handed_on)
        chosen = [self._choose(item, inner) for item in values]
        return values if all(new is old for new, old in zip(chosen, values, strict=True)) else type(values)(chosen)

    def _dictionary(self, mapping: Mapping[Any, Any], use: Use) -> Any:
        entries = self._entries(dict(mapping), use)
        if removed := {checksum(repr(key)) for key in mapping.keys() - entries.keys()}:
            return Pruned(entries, frozenset(removed - {checksum(repr(name)) for name in self._reads(use).fields}))
        is_same = type(mapping) is dict and all(entries[key] is value for key, value in mapping.items())
        return mapping if is_same else entries

    def _entries(self, entries: dict[Any, Any], use: Use) -> dict[Any, Any]:
        """Prune a dictionary. A key may be data too: it stays only if it is in the source or may be computed."""
        reads, possible = self._reads(use), self._possible
        every = not self.step.aliases(use.labels).isdisjoint(self.step.iterated)
        keyed = use.handed_on or possible.takes_any_entry(use.labels)
        is_copied = reads.takes_any_entry(use.labels)  # perhaps only by a constructor
        handed_on = use.handed_on or every or not possible.aliases(use.labels).isdisjoint(possible.keyed)
        elements, chosen = frozenset(f"{label}[]" for label in reads.aliases(use.labels)), {}
        self._note_keys(entries)
        for key, value in entries.items():
            is_written = key in self._functions.words or reads.has_field(key)
            is_open = (keyed and not use.is_argument) or ((keyed or is_copied) and (is_written or self.knows(key)))
            if is_open and type(value) in _SCALARS:
                chosen[key] = value
            elif is_open or is_written:
                name = f"the entry {key!r}" if is_written else "an entry"
                inner = replace(use, name=name, labels=elements | {str(key)}, handed_on=handed_on)
                may_be_taken = keyed or (is_copied and use.is_argument)
                chosen[key] = self._entry(key, value, inner, use, every=every, keyed=may_be_taken)
        return chosen

    def _entry(self, key: Any, value: Any, inner: Use, outer: Use, *, every: bool, keyed: bool) -> Any:
        is_computed = (keyed and key in self._keys) or ((keyed or outer.handed_on) and key in self.library_words)
        if every or is_computed or self.step.has_field(key):
            return self._choose(value, inner)
        if keyed or self._reads(outer).has_field(key):
            return self._choose(value, replace(inner, certain=False, handed_on=keyed))
        return self._unread(value, inner.name)

    def _note_keys(self, entries: Mapping[Any, Any]) -> None:
        """Note the text that the step reads here, which may be the key of a dictionary beside it."""
        for key, value in entries.items():
            if key in self.step.fields and type(value) in (str, list, tuple):
                self._keys.update(item for item in ([value] if type(value) is str else value) if type(item) is str)

    def _unread(self, value: Any, name: str) -> Any:
        """Withhold a value that nothing reads, unless the stored source tells as much. An edit may come to read it."""
        if type(value) in (int, float):
            is_in_source = abs(value) in self._functions.numbers and (type(value) is float or abs(value) < LONG_NUMBER)
        else:
            is_in_source = value is None or issubclass(type(value), (bool, *_CODE))
        return value if is_in_source else Withheld(name)
