"""Describes what is to be swept, and builds the dataset from that."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from firstfault._base import source
from firstfault._base.errors import UsageError


@dataclass
class Request:
    """Holds a sweep's settings as plain data, which can be sent to other machines."""

    target: str  # the dataset or, with `files`, their loader
    files: list[str] | None = None
    check: str | None = None
    allow: list[str] = field(default_factory=list)  # "nan", "inf"
    workers: int | None = None
    retries: int = 3
    timeout: float = 60.0
    memory_limit: int = 0

    @property
    def rules(self) -> str:
        """Return what counts as a bad sample. Results are combined only if they agree on it."""
        rules = [f"no {name}" for name in ("nan", "inf") if name not in self.allow]
        return ", ".join(["loads", *rules, *filter(None, [self.check])])


class Files:
    """Presents a list of files and their loader as a dataset."""

    def __init__(self, paths: list[str], loader: Callable[[str], object]) -> None:
        self.paths, self._loader = paths, loader

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> object:
        return self._loader(self.paths[index])


def build_dataset(request: Request) -> Any:
    """Import the target and return its dataset, or raise UsageError."""
    if request.files is not None:
        return Files(request.files, function(request.target))
    dataset = _resolve(request.target)
    if isinstance(dataset, type) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
        dataset = _users_code(f"cannot build the dataset with {request.target}()", dataset)
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(dataset, data.DataLoader):
        dataset = dataset.dataset
    streams = data is not None and isinstance(dataset, data.IterableDataset)
    if streams or isinstance(dataset, str | dict) or not all(hasattr(dataset, n) for n in ("__len__", "__getitem__")):
        raise UsageError(
            f"{request.target} gives a {type(dataset).__name__}, whose samples cannot be loaded by number; "
            "name a dataset with __len__ and __getitem__, or a function that loads one file, with --files"
        )
    if not _users_code(f"cannot take the length of {request.target}", len, dataset):
        raise UsageError(f"{request.target} has no samples")
    return dataset


def function(name: str) -> Callable[[Any], object]:
    """Import the function that `module:name` or `file.py:name` means."""
    found: Callable[[Any], object] = _resolve(name)
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}, not a function")
    return found


def _resolve(name: str) -> Any:
    home, _, attribute = name.rpartition(":")
    if not home or not attribute:
        raise UsageError(f"write {name!r} as module:name or file.py:name")
    is_file = home.endswith(".py") or os.sep in home
    if is_file and not os.path.isfile(home):
        raise UsageError(f"there is no file {home}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    sys.argv = [home]  # a script may parse its arguments as it is imported
    found = _users_code(f"cannot import {home}", _import_file if is_file else importlib.import_module, home)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{home} has no {attribute}")
        found = getattr(found, part)
    return found


def _import_file(given: str) -> ModuleType:
    path, name = os.path.abspath(given), os.path.splitext(os.path.basename(given))[0]
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.path.insert(0, os.path.dirname(path))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _users_code(failure: str, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if source.is_users(frame.filename)]
        where = f" (at {short_path(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
        raise UsageError(f"{failure}: {type(error).__name__}: {error}{where}") from None


def short_path(path: str) -> str:
    """Return the path from the working directory, if it lies inside that."""
    return path.removeprefix(os.getcwd() + os.sep)
