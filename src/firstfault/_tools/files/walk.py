"""Turns the paths that the user gave into a list of files."""

import os
import re
from dataclasses import dataclass, field

from firstfault._tools.files import distributed, formats, shards
from firstfault._tools.files.region import opened
from firstfault._tools.files.results import Unreadable

# Many programs use .bin for raw bytes. These are checkpoints even when they are too damaged to look like one.
TORCH_BIN = re.compile(r"(pytorch_model|adapter_model|diffusion_pytorch_model|optimizer).*\.bin")
# Weights in formats that scan does not read. A folder or a checkpoint that holds some cannot be called ok.
UNREAD_WEIGHTS = re.compile(
    r".*\.(onnx|gguf|ggml|tflite|msgpack|eqx|ocdbt|joblib|nemo|pt2|pte|data-\d{5}-of-\d{5}"
    r"|(pt|pth|ckpt|safetensors|npy|h5|pkl)\.(gz|bz2|xz|zst|lz4|zip))"
)
# Pictures, sound, logs and tokenizers, which hold no weights and are not opened.
NOT_WEIGHTS = re.compile(
    r".*\.(png|jpe?g|gif|bmp|webp|tiff?|pdf|wav|flac|mp[34]|ogg|avi|pyc|log|spm|wandb)"
    r"|.*\.tfevents\..*|(tokenizer|spiece|spm|sentencepiece.*)\.model"
)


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
    unknown: list[Target] = field(default_factory=list)  # those of them that might hold weights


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
    unknown = {path: target for target in listing.unknown if (path := os.path.abspath(target.path)) not in unique}
    listing.skipped -= len(listing.unknown) - len(unknown)
    listing.unknown = list(unknown.values())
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
            everything = sorted(os.listdir(folder), key=natural)
        except OSError as error:
            listing.targets.append(Target(folder, root, error.strerror))
            continue
        names = [name for name in everything if not name.startswith(".")]
        if metadata := _distributed_metadata(folder, everything):
            listing.targets.append(Target(metadata, root))
            names = [name for name in names if formats.named(name) != "distcp"]
        inner = []
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isdir(path):
                inner.append(path)
            else:
                _add_file(listing, path, root)
        for name in shards.absent(names):
            listing.targets.append(Target(os.path.join(folder, name), root, "this shard is missing"))
        # Links come last, so that `latest` does not stand in for the numbered folder that it points to.
        pending = [path for path in inner if os.path.islink(path)] + pending
        pending += [path for path in reversed(inner) if not os.path.islink(path)]


def _distributed_metadata(folder: str, names: list[str]) -> str | None:
    """Return the file that stands for the folder's distributed checkpoint. Other programs write a `.metadata` too."""
    for path in (os.path.join(folder, name) for name in distributed.metadata_among(names)):
        if any(name.endswith(distributed.SUFFIX) for name in names) or b"torch.distributed" in (_start(path) or b""):
            return path
    return None


def _add_file(listing: Listing, path: str, root: str) -> None:
    name, target = os.path.basename(path).lower(), Target(path, root)
    if formats.named(name) and (not name.endswith(".bin") or TORCH_BIN.fullmatch(name)):
        listing.targets.append(target)
        if formats.named(name) == "index":
            listing.targets += [Target(shard, root) for shard in shards.listed(path) if _is_passed_over(shard)]
    elif UNREAD_WEIGHTS.fullmatch(name):
        listing.targets.append(Target(path, root, "not checked: scan does not read weights in this format"))
    elif NOT_WEIGHTS.fullmatch(name):
        listing.skipped += 1
    elif formats.by_content((start := _start(path)) or b"") or (start is None and name.endswith(".bin")):
        listing.targets.append(target)
    else:
        listing.skipped += 1
        if start is None or not formats.is_prose(start):
            listing.unknown.append(target)


def _is_passed_over(shard: str) -> bool:
    """Return whether only its index shows that this file holds weights, as when its start is damaged."""
    return formats.by_content(_start(shard) or b"") is None


def _start(path: str) -> bytes | None:
    try:
        with opened(path) as file:
            return file.head(formats.START_BYTES)
    except (OSError, Unreadable):
        return None
