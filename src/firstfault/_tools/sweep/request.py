"""Describes what is to be swept, and builds the dataset from that."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from firstfault._base import source
from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine import values
from firstfault._diagnosis.quarantine.identity import identify_files
from firstfault._diagnosis.quarantine.listing import Listing
from firstfault._tools.sweep.target import Target


@dataclass
class Request:
    """Holds a sweep's settings as plain data, which can be sent to other machines."""

    target: str  # the dataset or, with `files`, their loader
    files: list[str] | None = None
    check: str | None = None
    allow: list[str] = field(default_factory=list)  # "nan", "inf", "shape", "writes"
    workers: int | None = None
    retries: int = 3
    timeout: float = 60.0
    memory_limit: int = 0
    collate: str | None = None
    limit: int = 1_000_000  # of a stream's records
    like: Listing | None = None  # a fault's list
    program: list[str] = field(default_factory=list)  # the command that builds the data, in place of a target

    @property
    def allowed(self) -> list[str]:
        """Return what is accepted. A program's own table may have NaN in columns that it does not train on."""
        return [*self.allow, "nan", "inf"] if self.like and self.like.arrays else self.allow

    @property
    def rules(self) -> str:
        """Return what counts as a bad sample. Results are combined only if they agree on it."""
        rules = [f"no {name}" for name in ("nan", "inf") if name not in self.allowed]
        limits = map(str, self.like.limits if self.like else ())
        others = ["any shape" * ("shape" in self.allow), self.collate, self.check]
        return ", ".join(["loads", *rules, *limits, *filter(None, others)])


class Files:
    """Presents a list of files and their loader as a dataset."""

    def __init__(self, paths: list[str], loader: Callable[[str], object]) -> None:
        self.paths, self._loader = paths, loader

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> object:
        return self._loader(self.paths[index])


def build_target(request: Request) -> Target:
    """Import the target and return its dataset or stream, or raise UsageError."""
    if request.files is not None:
        files = Files(request.files, function(request.target))
        return Target(files, identify_files(request.files)[0], is_collated=False)
    dataset = _resolve(request.target)
    if isinstance(dataset, type) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
        dataset = _users_code(f"cannot build the dataset with {request.target}()", dataset)
    is_loader = values.is_a(dataset, "torch.utils.data", "DataLoader")
    target = Target.of_loader(dataset, dataset.dataset) if is_loader else Target(dataset)
    if request.collate:
        target.collate = function(request.collate)
    if isinstance(target.dataset, str | dict) or (target.is_stream and not isinstance(target.dataset, Iterable)):
        raise UsageError(
            f"{request.target} gives a {type(target.dataset).__name__}, which has no samples to load; "
            "name a dataset, a stream, or a function that loads one file, with --files"
        )
    if not target.is_stream and not _users_code(f"cannot take the length of {request.target}", len, target.dataset):
        raise UsageError(f"{request.target} has no samples")
    return target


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
