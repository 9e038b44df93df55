"""Collects what a capsule keeps of the user's code: the sources, and the globals that the step reads."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import os
import sys
import tokenize
import types
from collections.abc import Iterable, Iterator
from typing import Any

from firstfault._base import source
from firstfault._diagnosis.capsule import definitions, literals
from firstfault._diagnosis.capsule.definitions import Source, TopLevelWalk, constant_text, globals_read
from firstfault._diagnosis.capsule.packing import Packer
from firstfault._diagnosis.capsule.reads import Functions
from firstfault._diagnosis.capsule.selection import Selection, Withheld

# For a value that only an edit could come to need. It may well be the dataset.
SPARE_BYTES = 64 * 1024
Ran = dict[types.CodeType, dict[str, Any]]  # the user's functions that have run, with their globals


@contextlib.contextmanager
def recording_calls(ran: Ran, library: set[types.CodeType] | None = None) -> Iterator[None]:
    """Collect into `ran` the user's functions that run in this block, and into `library` all the others."""

    def note(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and source.is_users(frame.f_code.co_filename):
            ran[frame.f_code] = frame.f_globals
        elif event == "call" and library is not None:
            library.add(frame.f_code)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before)


def with_globals(codes: Iterable[types.CodeType]) -> Ran:
    """Return what `recording_calls` would have collected, for functions that are known to have run."""
    modules = [vars(module) for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    homes = {os.path.abspath(file): home for home in modules if isinstance(file := home.get("__file__"), str)}
    return {code: homes.get(os.path.abspath(code.co_filename), {}) for code in codes}


def digest(value: Any) -> str | None:
    """Return a hash that tells when a constant has changed. It is all that is kept of most, as some are secrets."""
    text = constant_text(value)
    return None if text is None else hashlib.sha256(ascii(text).encode()).hexdigest()[:4]


class Collector:
    """Collects sources and globals. Make it before anything is packed, as it gives the packer its `Selection`."""

    def __init__(
        self, packer: Packer, started: float, ran: Ran, library: Iterable[types.CodeType], *, complete: bool = True
    ) -> None:
        self.values: list[bytes] = []
        self.objects: dict[str, Any] = {"shared": packer.shared, "values": self.values}  # for objects.pickle
        self.packer, self._started, self._ran = packer, started, ran
        self._modules: dict[str, dict[str, Any]] = {}  # their globals
        self._sources: dict[str, Source] = {}
        self._globals: dict[str, dict[str, int]] = {}  # positions in `values`
        self._tried: set[int] = set()
        for name, text in _used_modules(ran):
            self._sources[name], self._modules[name], self._globals[name] = text, vars(sys.modules[name]), {}
        functions = Functions(self._sources.values())
        self.selection = packer.selection = Selection(functions, ran, library, packer.plain, complete=complete)

    def collect(self) -> None:
        """Pack the globals that the step reads, and those that the packed classes and functions read."""
        ran = self._ran
        # In a spawned process, the script's module has only a copy of the globals that its functions use.
        self._modules |= {home["__name__"]: home for home in ran.values() if home.get("__name__") == "__mp_main__"}
        for code, namespace in ran.items():
            self._keep(globals_read(code, nested=False), namespace, float("inf"))
        # Keeping one thing may name more classes and modules, so both lists grow as they are walked.
        seen: set[tuple[str, str]] = set()
        names = objects = 0
        while names < len(self.packer.named) or objects < len(self.packer.originals):
            if names < len(self.packer.named):
                module, name = self.packer.named[names]
                names += 1
                if module in self._modules and (key := (module, name.partition(".")[0])) not in seen:
                    seen.add(key)
                    self._keep_for_definition(*key)
            else:
                self._notice(objects, self.packer.originals[objects])
                objects += 1

    def _notice(self, number: int, shared: Any) -> None:
        """Keep whatever else a shared object needs. This is called once for each."""
        if isinstance(shared, types.FunctionType) and shared.__globals__["__name__"] in self._modules:
            self._keep(globals_read(shared.__code__), shared.__globals__, SPARE_BYTES)

    def describe(self) -> dict[str, Any]:
        """Return the manifest's `program`."""
        folders = filter(os.path.isdir, map(os.path.abspath, sys.path))
        return {
            "python": list(sys.version_info[:2]),
            "directory": os.getcwd(),
            "path": [folder for folder in folders if source.is_users(folder + os.sep)],
            "by_value": sorted(set(self.packer.by_value)),
            "modules": {name: self._describe(name) for name in self._modules},
        }

    def _describe(self, name: str) -> dict[str, Any]:
        text, live = self._sources[name], self._modules[name]
        walk = _Constants(text, name, dict(live))
        walk.run()
        digests = {key: digest(walk.namespace[key]) for key in sorted(walk.assigned) if key in live}
        readers = [node for node in definitions.flattened(text.tree.body) if definitions.assigned_value(node)]
        variables = set[str]().union(*map(definitions.strings_in, filter(definitions.reads_environment, readers)))
        return {
            "file": text.file,
            "package": live.get("__package__"),
            "source": self._stored_source(text, live),
            "stale": os.path.getmtime(text.file) > self._started,
            "constants": {key: value for key, value in digests.items() if value and value == digest(live[key])},
            "variables": [key for key, value in digests.items() if value and value != digest(live[key])],
            "environment": sorted(variables & set(os.environ)),
            "globals": self._globals[name],
        }

    def _stored_source(self, text: Source, live: dict[str, Any]) -> str:
        """Keep the literals that the step needs when the file is gone, and those that the capsule holds anyway."""
        selection = self.selection
        wanted = selection.step.variables | selection.step.fields | selection.library_words
        parts: list[ast.AST] = [node for node in ast.walk(text.tree) if node in selection.step.nodes]
        parts += definitions.needed_to_define(text.tree, live, wanted)
        needed = {node for part in parts for node in ast.walk(part)}
        return literals.withhold(text.text, text.tree, lambda n: n in needed or selection.knows(getattr(n, "value", 0)))

    def _keep_for_definition(self, module: str, name: str) -> None:
        text = self._sources[module]
        for statement in text.definitions():
            if statement.name == name:
                self._keep(globals_read(text.compiled(statement)), self._modules[module], SPARE_BYTES)

    def _keep(self, chains: Iterable[list[str]], namespace: dict[str, Any], room: float) -> None:
        for chain in chains:
            scope = namespace
            for name in chain:
                if name not in scope:
                    break
                self._keep_value(value := scope[name], name, room, of_module=scope is not namespace)
                if not isinstance(value, types.ModuleType) or value.__name__ not in self._modules:
                    break
                scope = vars(value)

    def _keep_value(self, value: Any, name: str, room: float, *, of_module: bool) -> None:
        """Pack a global under every name that it has, as another of the user's modules may import it."""
        is_shared = isinstance(value, int | str | None)  # by Python, among names that have nothing in common
        if not is_shared and id(value) in self._tried:
            return
        places = [
            (kept, key)
            for module, kept in self._globals.items()
            for key, held in list(self._modules[module].items())
            if held is value and (key == name or not is_shared)
        ]
        chosen = self.selection.variable(name, value, [key for _, key in places], of_module=of_module)
        if isinstance(chosen, Withheld):
            places = [(kept, key) for kept, key in places if key not in kept]
        else:
            self._tried.add(id(value))
        if (packed := self.packer.try_pack(chosen, room)) is None:
            return
        self.values.append(packed)
        for kept, key in places:
            kept[key] = len(self.values) - 1


class _Constants(TopLevelWalk):
    """Works out what the source says that the constants are, to compare with what they are now."""

    def define(self, statement: ast.stmt) -> None:
        pass


def _used_modules(ran: Iterable[types.CodeType]) -> list[tuple[str, Source]]:
    """Return the script, the modules whose code has run or is on a stack, and all the user's that they import."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if isinstance(file, str) and source.is_users(file) and module.__name__ == name:
            files[name] = os.path.abspath(file)
    waiting = (frame for top in sys._current_frames().values() for frame in source.users_frames(top))
    active = {os.path.abspath(code.co_filename) for code in (*ran, *(frame.f_code for frame in waiting))}
    pending = [name for name, file in files.items() if file in active or name in ("__main__", "__mp_main__")]
    sources: dict[str, Source] = {}
    while pending:
        if (name := pending.pop()) in files and name not in sources:
            with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(files[name]) as stream:
                sources[name] = Source(files[name], stream.read())
                pending += [name.rpartition(".")[0], *_imported_by(sources[name].tree, sys.modules[name].__package__)]
    return [(name, sources[name]) for name in files if name in sources]


def _imported_by(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in node.names)
