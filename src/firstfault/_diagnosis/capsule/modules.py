"""Chooses the user's modules that a capsule stores: those that the failing step is made of."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import sys
import tokenize
import types
from collections.abc import Iterable, Iterator

from firstfault._base import source
from firstfault._diagnosis.capsule.definitions import Source


def used_modules(ran: Iterable[types.CodeType]) -> list[tuple[str, Source]]:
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
