"""Loads the user's modules as definitions only, with the capsule's values for their other globals."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import linecache
import os
import sys
import tokenize
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from firstfault._base import source
from firstfault._base.errors import UsageError
from firstfault._diagnosis.capsule import definitions, literals
from firstfault._diagnosis.capsule.definitions import Source, TopLevelWalk
from firstfault._diagnosis.capsule.unpacking import Absent, Unpacker, member

# Not __main__, because some decorators start the training when they find themselves there.
_SCRIPT = "__replayed__"


class Program(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The code as it is now, or with `as_recorded` as it was at the fault. A file that is gone is as it was."""

    def __init__(
        self, facts: dict[str, Any], values: list[bytes], unpacker: Callable[[Program], Unpacker], *, as_recorded: bool
    ) -> None:
        self.facts, self.as_recorded = facts, as_recorded
        self.unpacker = unpacker(self)
        # cloudpickle makes each local class once, and the old code and the new must not share one.
        getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {}).clear()
        self.walks: dict[str, _ModuleLoader] = {}
        self.missing: list[str] = []
        self.recorded = {name: Source(old["file"], old["source"]) for name, old in facts["modules"].items()}
        self.sources = {name: self._source(old.file, old) for name, old in self.recorded.items()}
        self.value = functools.cache(lambda number: self.unpacker.unpack(values[number]))  # of a stored global
        self._modules: dict[str, types.ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make imports and tracebacks use this version of the code, inside the block."""
        path = sys.path[:]
        sys.path[:0] = self.facts["path"]
        sys.meta_path.insert(0, self)
        sys.modules.pop("__mp_main__", None)  # here it is ours, and in a spawned process it was the script
        sys.modules.update(self._modules)
        for text in self.sources.values():
            linecache.cache[text.file] = (len(text.text), None, text.text.splitlines(keepends=True), text.file)
        try:
            yield
        finally:
            sys.path[:] = path
            sys.meta_path.remove(self)
            for name in self._modules:
                sys.modules.pop(name, None)

    def load(self) -> None:
        """Load the script and what it imports. Other modules are loaded when something names them."""
        if "__main__" in self.sources:
            self._import("__main__")

    def complete(self) -> None:
        """Set the stored globals that had to wait for a class, and delete those whose values are unknown."""
        for walk in list(self.walks.values()):
            walk.fill(kept := list(walk.facts.get("globals", ())))
            # The program had changed these, and their first values would pass for the ones at the fault.
            for name in set(walk.facts.get("variables", ())).difference(kept):
                walk.namespace.pop(name, None)

    def find(self, module: str, name: str) -> Any:
        """Return the object that a module has under a qualified name, or raise LookupError."""
        home = self._import(module)
        try:
            return member(home, name)
        except AttributeError:
            if (walk := self.walks.get(module)) and (error := walk.failures.get(name.partition(".")[0])):
                raise LookupError(f"defining {name} raised {type(error).__name__}: {error}") from None
            raise LookupError(f"{getattr(home, '__file__', module)} no longer defines {name}") from None

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Claim the import of any of the user's modules."""
        if (recorded := "__main__" if name == _SCRIPT else name) in self.sources:
            return importlib.util.spec_from_file_location(name, self.sources[recorded].file, loader=self)
        spec = PathFinder.find_spec(name, path)
        if spec is None or not (spec.origin or "").endswith(".py") or not source.is_users(file := spec.origin or ""):
            return None
        self.sources[name] = self._source(file, None)
        return importlib.util.spec_from_file_location(name, file, loader=self)

    def is_package(self, name: str) -> bool:
        """Return whether this module is a package."""
        return name != _SCRIPT and os.path.basename(self.sources[name].file) == "__init__.py"

    def exec_module(self, module: types.ModuleType) -> None:
        """Run a module's definitions, and set its stored globals."""
        self._modules[module.__name__] = module
        name = "__main__" if module.__name__ == _SCRIPT else module.__name__
        walk = self.walks[name] = _ModuleLoader(self, name, vars(module))
        if name == "__main__":
            module.__package__, module.__spec__ = walk.facts["package"], None
        walk.run()
        walk.fill(list(walk.facts.get("globals", ())))

    def _import(self, name: str) -> types.ModuleType:
        return importlib.import_module(_SCRIPT if name == "__main__" and name in self.sources else name)

    def _source(self, file: str, recorded: Source | None) -> Source:
        if recorded is not None and (self.as_recorded or not os.path.exists(file)):
            self.missing += [] if self.as_recorded else [file]
            return recorded
        try:
            with tokenize.open(file) as stream:
                return Source(file, stream.read())
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"cannot load {file}: {error}") from None


def restore_sources(facts: dict[str, Any]) -> None:
    """Put back into the stored sources the literals that were withheld, from the files that still have them."""
    for module in facts["modules"].values():
        if literals.MARK.search(module["source"]):
            with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(module["file"]) as stream:
                module["source"] = literals.restore(module["source"], stream.read())


class _ModuleLoader(TopLevelWalk):
    """Runs one module's definitions, and takes its other globals from the capsule."""

    def __init__(self, program: Program, name: str, namespace: dict[str, Any]) -> None:
        super().__init__(program.sources[name], name, namespace)
        self.facts, self._program = program.facts["modules"].get(name, {}), program
        self._settled: set[str] = set()
        self._defined = {node.name for node in self.source.definitions()}
        self._unset = set(self.facts.get("environment", ())) - set(os.environ)

    def can_evaluate(self, expression: ast.expr) -> bool:
        """Refuse also what reads withheld text, or an environment variable that is no longer set."""
        is_withheld = literals.MARK.search(ast.dump(expression)) is not None
        is_given = self._unset.isdisjoint(definitions.strings_in(expression))
        return super().can_evaluate(expression) and is_given and not is_withheld

    def bound(self, names: list[str], fresh: bool) -> None:
        for name in names:
            is_constant = name in self.facts.get("constants", ()) and not self._program.as_recorded
            if fresh and (is_constant or name not in self.assigned):
                self._settled.add(name)
            elif fresh or name in self.failures or not is_constant:
                self._settled.discard(name)
        self.fill(names)

    def fill(self, names: list[str]) -> None:
        for name in names:
            number = self.facts.get("globals", {}).get(name)
            if number is None or name in self._settled or name in self._defined:
                continue
            starred = name in self.namespace and name not in self.assigned and name not in self.computed
            try:
                is_written = name in self.facts.get("constants", ()) and name in self.assigned - self.computed
                if not starred and not (isinstance(value := self._program.value(number), Absent) and is_written):
                    self.namespace[name] = value
                self._settled.add(name)
            except Exception as error:  # its class may be defined further down
                self.failures.setdefault(name, error)
