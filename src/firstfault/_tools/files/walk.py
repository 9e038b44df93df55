"""Turns the paths that the user gave into a list of files."""

import os
import re
from dataclasses import dataclass, field

from firstfault._tools.files import formats, shards
from firstfault._tools.files.region import opened
from firstfault._tools.files.results import Unreadable

# Many programs use .bin for raw bytes. These are checkpoints even when they are too damaged to look like one.
TORCH_BIN = re.compile(r"(pytorch_model|adapter_model|diffusion_pytorch_model|optimizer).*\.bin")
# Weights in formats that scan does not read. A folder or a checkpoint that holds some cannot be called ok.
UNREAD_WEIGHTS = re.compile(r".*\.(onnx|gguf|ggml|tflite|msgpack|distcp|eqx|ocdbt|data-\d{5}-of-\d{5})")


@dataclass
class Target:
    """Names one file to check, or says why it cannot be checked."""

    path: str
    origin: str  # the argument that led to it
    error: str | None = None


@dataclass
class Listing:
    """Holds the files to check."""

    targets: list[Target] = field(default_factory=list)
    skipped: int = 0  # files of other formats


def natural(text: str) -> list[str | int]:
    """Return a sort key under which "epoch-9" comes before "epoch-10"."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", text))]


def list_files(paths: list[str]) -> Listing:
    """List the files under these paths, each once, with the shards that an index names."""
    listing = Listing()
    for path in paths:
        before = len(listing.targets)
        if os.path.isdir(path):
            _add_folder(listing, path)
            if len(listing.targets) == before:
                listing.targets.append(Target(path, path, "this folder holds no file of a format that scan reads"))
        else:
            listing.targets.append(Target(path, path))
            if formats.named(path) == "index":
                listing.targets += [Target(shard, path) for shard in shards.listed(path)]
    unique: dict[str, Target] = {}
    for target in listing.targets:
        unique.setdefault(os.path.abspath(target.path), target)
    listing.targets = list(unique.values())
    return listing


def _add_folder(listing: Listing, root: str) -> None:
    visited = set()
    pending = [root]
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        try:
            names = sorted((name for name in os.listdir(folder) if not name.startswith(".")), key=natural)
        except OSError as error:
            listing.targets.append(Target(folder, root, error.strerror))
            continue
        inner = []
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isdir(path):
                inner.append(path)
            elif _is_wanted(path):
                listing.targets.append(Target(path, root))
            elif UNREAD_WEIGHTS.fullmatch(path.lower()):
                listing.targets.append(Target(path, root, "not checked: scan does not read weights in this format"))
            else:
                listing.skipped += 1
        for name in shards.absent(names):
            listing.targets.append(Target(os.path.join(folder, name), root, "this shard is missing"))
        # Links come last, so that `latest` does not stand in for the numbered folder that it points to.
        pending = [path for path in inner if os.path.islink(path)] + pending
        pending += [path for path in reversed(inner) if not os.path.islink(path)]


def _is_wanted(path: str) -> bool:
    name = os.path.basename(path).lower()
    if not name.endswith(".bin") or TORCH_BIN.fullmatch(name):
        return formats.named(path) is not None
    try:
        with opened(path) as file:
            return formats.by_content(file.head(1024)) is not None
    except (OSError, Unreadable):
        return True
