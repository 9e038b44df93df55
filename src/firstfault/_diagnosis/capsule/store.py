"""Writes and checks a capsule's manifest. docs/formats.md gives the folder's layout."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

from firstfault._base import VERSION, namespaces
from firstfault._base.errors import UsageError

FORMAT = 1
MANIFEST, TENSORS, OBJECTS = "capsule.json", "tensors.safetensors", "objects.pickle"
WEIGHTS = "weights.pt"  # only if some tensors are in the last good weights: a hard link to that file
Manifest = dict[str, Any]


def folder_for(attempt: str | Path, process: str | None = None) -> Path:
    """Return the folder of the capsule of the process with this tag, by default our own."""
    return Path(attempt, f"capsule-{process or namespaces.own_tag()}")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the checksums of the other files and its own."""
    files = {name: _checksum(folder / name) for name in (TENSORS, OBJECTS, WEIGHTS) if (folder / name).exists()}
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
        for name in (TENSORS, OBJECTS, *{WEIGHTS}.intersection(manifest["files"])):
            if _checksum(path := folder / name) != manifest["files"][name]:
                raise ValueError
        faults = manifest["fault"], manifest["expected"]
        # The first release did not say that Keras replays a JAX capsule which holds its objects.
        manifest.setdefault("replayed_by", "keras" if "keras" in manifest else manifest["framework"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged") from None
    for fault in faults:
        checking.add_defaults(fault)
        checking.check(fault, model.FaultEntry, str(folder / MANIFEST), " in a fault")
    return manifest


def _own_checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
