"""Checks HDF5 files: datasets and attributes, and the weights of Keras 2 and 3."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from firstfault._tools.files import arrays, embedded, hdf5_sources, isolated, keras_names, stored
from firstfault._tools.files.job import Job, require
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

MAX_CHUNK_BYTES = 1 << 30  # the library unpacks a compressed chunk whole
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)
FILL_MARKS = ("_FillValue", "missing_value")  # attributes that say which value stands for a gap
RAGGED_BYTES = 1 << 12  # a guess at the size of a row of variable length, to choose how many to read at once

Blocks = Callable[[], Iterable[arrays.Block]]


def check(job: Job) -> None:
    """Check every dataset and attribute of the file, and those in other files that it links to."""
    check_region(job, job.file)


def check_region(job: Job, file: Region, optimizer: object = None) -> None:
    """Check HDF5 bytes in a child process. `optimizer` is its entry in a Keras model's config.json."""
    h5py = require("h5py")
    path = job.result.path if file is job.file and not job.within else None
    isolated.run(job, file, lambda observed: _check_root(job, h5py, observed, path, optimizer))


def _check_root(job: Job, h5py: Any, file: Region, path: str | None, optimizer: object) -> None:
    job.count_tensor(0)
    try:
        with h5py.File(file, "r") as root:
            _Walk(job, h5py, file, optimizer).check_tree(root, path, "")
    except LIBRARY_ERRORS as error:
        raise Unreadable(f"{'truncated' if 'truncated' in str(error) else 'truncated or damaged'}: {error}") from error


class _Walk:
    """Checks each object once, however many links lead to it."""

    def __init__(self, job: Job, h5py: Any, file: Region, optimizer: object) -> None:
        self._job, self._h5py, self._file, self._optimizer = job, h5py, file, optimizer
        self._seen: set[tuple[str | None, int]] = set()

    def check_tree(self, top: Any, path: str | None, prefix: str) -> None:
        """Check an object and all below it. `path` is that of its file, or None if that lies inside an archive."""
        h5py, path = self._h5py, path and os.path.realpath(path)
        if not self._check_object(top, path, prefix) or not isinstance(top, h5py.Group):
            return
        members: dict[str | bytes, bool] = {}
        top.visititems(lambda member, item: members.__setitem__(member, isinstance(item, h5py.Dataset)))
        datasets = [member for member in members if members[member] and isinstance(member, str)]
        labels = keras_names.labels(top, datasets, self._optimizer)
        for member in members:
            name = _below(prefix, member)
            label = labels.get(member) if isinstance(member, str) else None
            self._check_object(top[member], path, f"{name} ({label})" if label else name)
        links: dict[bytes, int] = {}  # `visititems` passes over those that leave the file
        top.id.links.visit(lambda link, info: links.__setitem__(link, info.type), info=True)
        for link in [link for link in links if links[link] not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)]:
            name, destination = _below(prefix, link), top.id.links.get_val(link)
            with self._job.part(name), hdf5_sources.opened(path, *destination) as (target, target_path):
                self.check_tree(target, target_path, name)

    def _check_object(self, item: Any, path: str | None, name: str) -> bool:
        """Check an object's own values, or return False if that has been done."""
        if (key := (path, self._h5py.h5o.get_info(item.id).addr)) in self._seen:
            return False
        self._seen.add(key)
        if isinstance(item, self._h5py.Dataset):
            with self._job.part(name):
                if item.is_virtual or item.external:
                    with hdf5_sources.with_sources(path, item) as whole:
                        self._check_dataset(name, whole)
                else:
                    self._check_dataset(name, item)
        for attribute in item.attrs:
            if attribute not in FILL_MARKS:
                with self._job.part(title := f"{name}@{os.fsdecode(attribute)}"):
                    self._check_attribute(title, item.attrs, attribute)
        return True

    def _check_attribute(self, name: str, attributes: Any, key: str | bytes) -> None:
        try:
            described = attributes.get_id(key)
            if described.shape is not None and _may_hold_floats(described.dtype):
                values = require("numpy").asarray(attributes[key])
                _check_values(self._job, name, described.shape, described.dtype, lambda: [((), values)])
        except LIBRARY_ERRORS as error:
            raise Unreadable(f"damaged, or of a type that h5py cannot read: {error}") from error

    def _check_dataset(self, name: str, dataset: Any) -> None:
        def blocks() -> Iterator[arrays.Block]:
            for block in _blocks(dataset):
                if dataset.is_virtual or dataset.file.driver != "fileobj":
                    self._file.on_read(0)  # other files are not read through ours, so show that this is no loop
                yield block

        job = self._job
        try:
            dtype = dataset.dtype
            if not dataset.size or not _may_hold_floats(dtype) or _is_blank(job, name, dataset):
                job.count_tensor()
                return
            if dataset.chunks and math.prod(dataset.chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
                raise Unreadable(f"not checked: its chunks are larger than the limit of {MAX_CHUNK_BYTES:,} bytes")
            # Keras stores the types that HDF5 lacks as raw bytes, and names them in an attribute.
            stored_as = str(dataset.attrs.get("dtype")) if _is_raw(dtype) else ""
            if stored.FLOAT_SIZES.get(stored_as) == dtype.itemsize:
                arrays.check_blocks(job, name, dataset.shape, dtype, blocks(), stored_as=stored_as)
            else:
                _check_values(job, name, dataset.shape, dtype, blocks)
        except LIBRARY_ERRORS as error:
            raise Unreadable(f"damaged, or of a type or a filter that h5py lacks: {error}") from error


def _below(prefix: str, member: str | bytes) -> str:
    name = member if isinstance(member, str) else member.decode(errors="replace")
    return f"{prefix}/{name}" if prefix else name


def _is_raw(dtype: Any) -> bool:
    return bool(dtype.kind == "V" and dtype.names is None and dtype.subdtype is None)


def _row_type(dtype: Any) -> Any:
    """Return the type of the values in a row of variable length, or None for any other type and for strings."""
    inner = require("h5py").check_vlen_dtype(dtype)
    return None if inner in (str, bytes) else inner


def _may_hold_floats(dtype: Any) -> bool:
    return any(
        leaf.kind in "fcV" or ((inner := _row_type(leaf)) is not None and _may_hold_floats(inner))
        for _, leaf in arrays.leaves(dtype)
    )


def _is_blank(job: Job, name: str, dataset: Any) -> bool:
    """Return whether nothing was written to a dataset and it loads as zeros. It may be huge, and takes no space."""
    if dataset.is_virtual or dataset.external or dataset.id.get_storage_size():
        return False
    job.note(f"nothing was ever written to {job.full_name(name)}, so it loads as its fill value")
    fill = dataset.id.get_create_plist().fill_value_defined()
    return bool(fill != require("h5py").h5d.FILL_VALUE_USER_DEFINED)


def _check_values(job: Job, name: str, shape: tuple[int, ...], dtype: Any, blocks: Blocks) -> None:
    """Check a dataset or an attribute of any type. `blocks` reads it, once more for each field of variable length."""
    if _is_raw(dtype) and shape == ():
        for _, values in blocks():
            embedded.check(job, name, Region.of(values.tobytes()))
        return
    if any(leaf.kind in "fcV" for _, leaf in arrays.leaves(dtype)):
        arrays.check_blocks(job, name, shape, dtype, blocks())
    for path, leaf in arrays.leaves(dtype):
        if (inner := _row_type(leaf)) is not None and _may_hold_floats(inner):
            rows = _rows(blocks, path)
            _check_values(job, ".".join((name, *path)), (*shape, 0), inner, rows)


def _rows(blocks: Blocks, path: arrays.Fields) -> Blocks:
    """Return a reader of a field of variable length, which gives each row as a block with one more axis."""

    def read() -> Iterator[arrays.Block]:
        numpy = require("numpy")
        for start, block in blocks():
            rows = arrays.field_of(block, path)
            if rows.dtype.kind != "O":  # h5py gives a lone row as itself
                yield start, rows
                continue
            for index, row in numpy.ndenumerate(rows):
                place = [a + b for a, b in itertools.zip_longest(start, index, fillvalue=0)]
                if len(row):
                    yield place, row.reshape([1] * len(place) + list(row.shape))

    return read


def _blocks(dataset: Any) -> Iterator[arrays.Block]:
    """Yield blocks that are made of whole chunks, so that none is unpacked twice."""
    box = list(dataset.chunks or [1] * dataset.ndim)
    item = max(dataset.dtype.itemsize, RAGGED_BYTES if dataset.dtype.hasobject else 1)
    for axis in reversed(range(dataset.ndim)):
        times = max(arrays.BLOCK_BYTES // (math.prod(box) * item), 1)
        box[axis] = max(min(box[axis] * times, dataset.shape[axis]), 1)
    for start in itertools.product(*(range(0, size, step) for size, step in zip(dataset.shape, box, strict=True))):
        yield start, dataset[(*(slice(first, first + step) for first, step in zip(start, box, strict=True)), ...)]
