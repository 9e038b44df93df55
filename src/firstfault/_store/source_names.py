"""Finds which parts of a fault's names are written in the source. The others may come from the data.

Only the watched process can tell, so it notes them in the fault, and a shared report hides the rest.
"""

import functools
import inspect
import linecache
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from firstfault._base import debug, source
from firstfault._native import find_instances
from firstfault._store.versions import members

# The code of these classes and of their subclasses gives parts of models their names.
_BASES = (
    *("torch.nn:Module", "torch.optim:Optimizer", "torch.autograd:Function", "keras:Layer", "keras:Optimizer"),
    *("keras:Metric", "keras:Loss", "tensorflow:Module", "flax.linen:Module", "flax.nnx:Module", "flax.nnx:Optimizer"),
    *("flax.struct:PyTreeNode", "equinox:Module", "haiku:Module"),
)
_OPERATIONS = (
    *("torch", "torch:Tensor", "torch._C:TensorBase", "torch.nn.functional", "torch.linalg", "torch.special", "numpy"),
    *("torch.ops:aten", "jax.lax", "jax.numpy", "jax.nn", "keras.ops", "tensorflow:raw_ops", "tensorflow:math"),
)
_OURS = ("loss", "gradient", "output", "input", "result", "buffer", "update", "weight", "weights", "bias", "model")
_COUNTER = re.compile(r"(.*?)[_#:-]?(0|[1-9]\d{0,2})")
_ENDINGS = re.compile(r"_(g|v|u|orig|mask|reverse)$")  # that PyTorch adds to a parameter's name


class _Vocabulary(NamedTuple):
    """Holds the words that are written in the source."""

    program: set[str]
    libraries: set[str]
    classes: set[str]  # in lower case, as Keras names a layer after its class


def parts_of(name: str) -> list[str]:
    """Return the parts of a dotted name or a path, without any key in brackets."""
    return re.split(r"[./]", name.partition("[")[0])


def written_parts(names: Iterable[str | None], files: Iterable[str]) -> list[str]:
    """Return the parts of these names that the program or a library's layers spell out. `files` are on the stack."""
    parts = {part for name in names if name for part in parts_of(name)}
    if not parts:
        return []
    with debug.tolerate():  # the program's threads go on meanwhile. If this fails, the fault shares no name
        known = _vocabulary(frozenset(filter(source.is_users, files)), len(sys.modules), len(linecache.cache))
        written = {part for part in parts if part in known.program and not part.isdecimal()}
        made = {part for part in parts - written if _is_made_by_code(part, known)}
        # A key such as "17" or "ward_7" looks like a counted layer, and one such as "score" like a library's own name.
        keys = _dictionary_keys() - set(_OURS) if made.difference(_OURS) else set()
        return sorted(written | (made - keys))
    return []


def words_of(text: str) -> set[str]:
    """Return the words of a source text, also those with hyphens."""
    return {*re.findall(r"\w+", text), *re.findall(r"\w+(?:-\w+)+", text)}


def is_position(part: str) -> bool:
    """Return whether this is a number as small as those of the layers in a sequence."""
    return part.isdecimal() and (counted := _COUNTER.fullmatch(part)) is not None and not counted[1]


def _is_made_by_code(part: str, known: _Vocabulary) -> bool:
    stems = {part, bare := _ENDINGS.sub("", part)}
    if (counted := _COUNTER.fullmatch(bare)) and not counted[1][-1:].isdecimal():
        stems |= {counted[1], f"{counted[1]}_"}
    words = {stem for stem in stems if stem.strip("_") and not stem.isdecimal()}
    is_written = not words.isdisjoint(known.program) or not words.isdisjoint(known.libraries)
    return is_position(part) or is_written or any(stem.replace("_", "") in known.classes for stem in words)


def _dictionary_keys() -> set[str]:
    kinds = tuple(filter(None, map(_loaded, ("torch.nn:ModuleDict", "torch.nn:ParameterDict"))))
    modules = find_instances(_loaded("torch.nn:Module")) if kinds else []
    found = [vars(module) for module in modules if issubclass(type(module), kinds)]
    return {key for attributes in found for name in ("_modules", "_parameters") for key in attributes.get(name, ())}


@functools.lru_cache(maxsize=1)
def _vocabulary(on_stack: frozenset[str], *_: int) -> _Vocabulary:
    """Collect the words of the program and its libraries. The other arguments change when more code is loaded."""
    modules = {name: members(module) for name, module in sys.modules.copy().items()}
    files = {
        file
        for namespace in modules.values()
        if type(file := namespace.get("__file__")) is str and file.endswith(".py")
    }
    cells = {file for file in linecache.cache.copy() if not os.path.exists(file)}
    texts = ["".join(linecache.getlines(file)) for file in files | cells | on_stack if source.is_users(file)]
    command = sys.orig_argv
    texts += command[command.index("-c") + 1 :][:1] if sys.argv[:1] == ["-c"] and "-c" in command else []
    classes = set(_subclasses(filter(None, map(_loaded, _BASES))))
    states = [member for name, found in modules.items() if name.startswith("optax.") for member in found.values()]
    classes |= {state for state in states if type(state) is type and issubclass(state, tuple)}
    libraries = {*_OURS, *(word for kind in classes for word in _words_of_class(kind))}
    libraries.update(*(members(_loaded(path)) for path in _OPERATIONS))
    return _Vocabulary(words_of("\n".join(texts)), libraries, {kind.__name__.lower() for kind in classes})


def _loaded(path: str) -> Any:
    module, _, name = path.partition(":")
    return members(sys.modules.get(module)).get(name) if name else sys.modules.get(module)


def _subclasses(kinds: Iterable[type]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _subclasses(type.__subclasses__(kind))


def _words_of_class(kind: type) -> Iterator[str]:
    yield kind.__name__
    yield from getattr(kind, "__dataclass_fields__", ())
    for name, member in members(kind).items():
        yield name
        if type(member) is types.FunctionType:
            yield from _words_of_code(getattr(inspect.unwrap(member), "__code__", member.__code__))


def _words_of_code(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        for item in constant if type(constant) is tuple else [constant]:
            if type(item) is str and " " not in item:  # which leaves out docstrings and messages
                yield from re.findall(r"\w+", item.replace("%d", ""))
            elif type(item) is types.CodeType:
                yield from _words_of_code(item)
