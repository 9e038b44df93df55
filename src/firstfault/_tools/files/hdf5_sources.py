"""Opens the other files that an HDF5 file keeps values in: external links, virtual datasets and raw storage.

For a source that is missing or short, the library gives zeros or the fill value in silence, so each is checked first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firstfault._tools.files.job import require
from firstfault._tools.files.results import Unreadable

MAX_DEPTH = 16  # of virtual datasets whose sources are virtual


def _locate(owner: str | None, name: str) -> str:
    """Find a file where the library looks for it: by an absolute name, beside its owner, or in the working folder."""
    if owner is None:
        raise Unreadable(f"not checked: its values are in {name}, outside this archive")
    relative = os.path.basename(name) if os.path.isabs(name) else name
    beside = os.path.join(os.path.dirname(owner), relative)
    for path in (name, beside, relative) if os.path.isabs(name) else (beside, relative):
        if os.path.isfile(path):
            return path
    raise Unreadable(f"its values are in {name}, which is missing")


@contextmanager
def opened(owner: str | None, file: str | bytes, member: str | bytes) -> Iterator[tuple[Any, str]]:
    """Yield an object of the file that `owner` names, and that file's path."""
    path = _locate(owner, name := os.fsdecode(file))
    try:
        with require("h5py").File(path, "r", locking=False) as root:
            if member not in root:
                raise Unreadable(f"its values should be {os.fsdecode(member)} in {name}, which has no such object")
            yield root[member], path
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise Unreadable(f"its values are in {name}, which is truncated or damaged: {error}") from error


@contextmanager
def with_sources(path: str | None, dataset: Any) -> Iterator[Any]:
    """Yield a virtual dataset, or one with raw storage, opened by its file's path so that it finds its sources."""
    if path is None:
        raise Unreadable("not checked: its values are in other files, outside this archive")
    _check_sources(path, dataset, 0)
    with opened(path, path, dataset.name) as (again, _):
        if dataset.external and _locate(path, first := dataset.external[0][0]) != first:
            again = _beside(path, again)
        yield again


def _beside(path: str, dataset: Any) -> Any:
    """Open a dataset again so that it looks for raw storage beside its file, and not in the working folder."""
    h5py = require("h5py")
    root, name = dataset.file, dataset.name
    dataset.id.close()  # the library refuses two prefixes at once
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_efile_prefix(os.fsencode(os.path.dirname(path)))
    return h5py.Dataset(h5py.h5d.open(root.id, os.fsencode(name), access))


def _check_sources(path: str, dataset: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Unreadable(f"not checked: its sources are nested more than {MAX_DEPTH} deep, which is the limit")
    needed = dataset.size * dataset.dtype.itemsize
    for name, offset, size in dataset.external or ():
        if os.path.isabs(name) and not os.path.isfile(name):
            raise Unreadable(f"its values are in {name}, which is missing")
        if (share := min(size, needed)) and os.path.getsize(_locate(path, name)) < offset + share:
            raise Unreadable(f"its values are in {name}, which is truncated")
        needed -= share
    sources = (
        {(source.file_name, source.dset_name) for source in dataset.virtual_sources()} if dataset.is_virtual else ()
    )
    for file, member in sorted(sources):
        with opened(path, path if file == "." else file, member) as (source, source_path):
            _check_sources(os.path.realpath(source_path), source, depth + 1)
