"""Checks HDF5 files: datasets, and the weights of Keras 2 and 3."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from firstfault._tools.files import arrays, isolated, keras_names, stored
from firstfault._tools.files.job import Job, require
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

MAX_CHUNK_BYTES = 1 << 30  # the library unpacks a compressed chunk whole
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError)
_ELSEWHERE = "not checked: its values are in other files"


def check(job: Job) -> None:
    """Check every dataset of the file."""
    check_region(job, job.file)


def check_region(job: Job, file: Region, optimizer: object = None) -> None:
    """Check HDF5 bytes in a child process. `optimizer` is its entry in a Keras model's config.json."""
    h5py = require("h5py")
    isolated.run(job, file, lambda observed: _check_root(job, h5py, observed, optimizer))


def _check_root(job: Job, h5py: Any, file: Region, optimizer: object) -> None:
    job.result.tensors = 0
    try:
        with h5py.File(file, "r") as root:
            paths: list[str | bytes] = []
            root.visititems(lambda path, item: paths.append(path) if isinstance(item, h5py.Dataset) else None)
            labels = keras_names.labels(root, [path for path in paths if isinstance(path, str)], optimizer)
            for path in paths:
                name = path if isinstance(path, str) else path.decode(errors="replace")
                with job.part(name):
                    _check_dataset(job, f"{name} ({labels[name]})" if name in labels else name, root[path])
            for link in _external_links(h5py, root):
                job.error(f"{link}: {_ELSEWHERE}")
    except LIBRARY_ERRORS as error:
        raise Unreadable(f"{'truncated' if 'truncated' in str(error) else 'truncated or damaged'}: {error}") from error


def _external_links(h5py: Any, root: Any) -> list[str]:
    """Return the links to other files, which `visititems` passes over."""
    links: list[bytes] = []

    def note(name: bytes, info: Any) -> None:
        if info.type == h5py.h5l.TYPE_EXTERNAL:
            links.append(name)

    root.id.links.visit(note, info=True)
    return [name.decode(errors="replace") for name in links]


def _check_dataset(job: Job, name: str, dataset: Any) -> None:
    if dataset.is_virtual or dataset.external:
        raise Unreadable(_ELSEWHERE)
    dtype = dataset.dtype
    # Keras stores the types that HDF5 lacks as raw bytes, and names them in an attribute.
    stored_as = str(dataset.attrs.get("dtype")) if dtype.kind == "V" and not dtype.names else None
    if stored_as and stored.FLOAT_SIZES.get(stored_as) != dtype.itemsize:
        raise Unreadable("not checked: it holds raw bytes")
    ragged = require("h5py").check_vlen_dtype(dtype)
    if dataset.shape is None or dataset.id.get_storage_size() == 0:
        if dataset.size and dtype.kind == "f" and not math.isfinite(dataset.fillvalue):
            raise Unreadable(f"nothing was ever written to it, so it loads as {dataset.fillvalue}")
        job.count_tensor()
        return
    if dataset.chunks and math.prod(dataset.chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise Unreadable(f"not checked: its chunks are larger than the limit of {MAX_CHUNK_BYTES:,} bytes")
    try:
        if getattr(ragged, "kind", None) == "f":
            arrays.check_blocks(job, name, dataset.shape, ragged, _ragged_blocks(dataset))
        elif stored_as or any(True for _ in arrays.float_fields(dtype)):
            arrays.check_blocks(job, name, dataset.shape, dtype, _blocks(dataset), stored_as=stored_as)
        else:
            job.count_tensor()
    except LIBRARY_ERRORS as error:
        raise Unreadable(f"damaged, or compressed by a filter that h5py lacks: {error}") from error


def _blocks(dataset: Any) -> Iterator[arrays.Block]:
    """Yield blocks that are made of whole chunks, so that none is unpacked twice."""
    box = list(dataset.chunks or [1] * dataset.ndim)
    for axis in reversed(range(dataset.ndim)):
        times = max(arrays.BLOCK_BYTES // (math.prod(box) * dataset.dtype.itemsize), 1)
        box[axis] = max(min(box[axis] * times, dataset.shape[axis]), 1)
    for start in itertools.product(*(range(0, size, step) for size, step in zip(dataset.shape, box, strict=True))):
        yield start, dataset[(*(slice(first, first + step) for first, step in zip(start, box, strict=True)), ...)]


def _ragged_blocks(dataset: Any) -> Iterator[arrays.Block]:
    for position in range(dataset.size):
        index = stored.unravel(position, dataset.shape)
        yield [*index, 0], dataset[tuple(index)].reshape([1] * len(index) + [-1])
