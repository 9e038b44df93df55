"""Writes and checks a capsule's manifest. docs/formats.md gives the folder's layout."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, TypedDict

from firstfault._base import VERSION
from firstfault._base.errors import UsageError

FORMAT = 1
MANIFEST, TENSORS, OBJECTS = "capsule.json", "tensors.safetensors", "objects.pickle"
Manifest = dict[str, Any]


class _Module(TypedDict):
    """The fields that a manifest must have for each of the user's modules."""

    file: str
    package: str | None
    source: str
    stale: bool
    constants: dict[str, str]
    globals: dict[str, int]


class _Program(TypedDict):
    """The fields that a manifest must have for the user's code."""

    python: tuple[int, int]
    directory: str
    path: list[str]
    by_value: list[str]
    modules: dict[str, _Module]


class _Required(TypedDict):
    """The fields that a manifest must have, whatever its framework."""

    framework: str
    scene: str
    fault: dict[str, Any]
    expected: dict[str, Any]
    diverged: bool
    program: _Program
    tensors: list[dict[str, Any]]


def folder_for(attempt: str | Path, pid: int) -> Path:
    """Return the folder of a process's capsule."""
    return Path(attempt, f"capsule-{pid}")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the checksums of the other files and its own."""
    files = {name: _checksum(folder / name) for name in (TENSORS, OBJECTS)}
    whole = {"format": FORMAT, "version": VERSION, **manifest, "files": files}
    (folder / MANIFEST).write_text(json.dumps({**whole, "crc32": _own_checksum(whole)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest. Raise UsageError unless the whole capsule is as it was written."""
    from firstfault._report import checking, model

    path = folder / MANIFEST
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise UsageError(f"{path} has format {manifest['format']}, and this firstfault reads {FORMAT}: upgrade it")
        if manifest.pop("crc32") != _own_checksum(manifest):
            raise ValueError
        for name in (TENSORS, OBJECTS):
            if _checksum(path := folder / name) != manifest["files"][name]:
                raise ValueError
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged") from None
    checking.check(manifest, _Required, file := str(folder / MANIFEST))
    for fault in (manifest["fault"], manifest["expected"]):
        checking.add_defaults(fault)
        checking.check(fault, model.FaultEntry, file, " in a fault")
    # The first release did not say that Keras replays a JAX capsule which holds its objects.
    return {"replayed_by": "keras" if "keras" in manifest else manifest["framework"], **manifest}


def _own_checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
