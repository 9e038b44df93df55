"""Checks what torch.save writes, as a zip or as before PyTorch 1.6, and TorchScript archives. It needs no PyTorch."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from firstfault._tools.files import objects, pickles, stored
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.formats import TORCH_LEGACY_MAGIC
from firstfault._tools.files.job import Job
from firstfault._tools.files.pickles import PERSISTENT, Global, Node
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

FLOAT_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
OTHER_STORAGE_SIZES = {"Long": 8, "Int": 4, "QInt32": 4, "Short": 2}
ALWAYS_FINITE = ("int", "uint", "bool", "bits", "qint", "quint", "float4")

OpenStorage = Callable[[str], AbstractContextManager[Region]]


@dataclass(frozen=True)
class Storage:
    """Describes the block of memory that one or more tensors view."""

    key: str
    dtype: str
    count: int
    item_size: int


def check(job: Job) -> None:
    """Check every tensor of a checkpoint."""
    job.result.tensors = 0
    if TORCH_LEGACY_MAGIC in job.file.head(32):
        _check_legacy(job)
    elif job.file.head(2) == b"PK":
        _check_zip(job)
    elif job.file.head(1) == b"\x80":
        raise Unreadable("it is a plain pickle or is cut short, not a whole checkpoint from torch.save")
    else:
        raise Unreadable("truncated, damaged or of another format: it does not start as a PyTorch checkpoint does")


def _check_zip(job: Job) -> None:
    archive = Archive(job.file)
    main = min((name for name in archive.names if name.endswith("/data.pkl")), key=len, default=None)
    if main is None:
        raise Unreadable("it is a zip archive, but not a PyTorch checkpoint: it has no data.pkl")
    folder = main.removesuffix("data.pkl")
    big_endian = False
    if folder + "byteorder" in archive.names:
        with archive.region(folder + "byteorder") as member:
            big_endian = member.head(3) == b"big"

    def check_pickle(stem: str, root_name: str) -> None:
        with archive.region(f"{folder}{stem}.pkl") as member:
            found = objects.find(job, pickles.parse(io.BufferedReader(member)), root_name)
        _check_tensors(job, found, lambda key: archive.region(f"{folder}{stem}/{key}"), big_endian)

    check_pickle("data", "")
    if folder + "constants.pkl" in archive.names:
        check_pickle("constants", "constants")


def _check_legacy(job: Job) -> None:
    stream = io.BufferedReader(job.file.part(0))
    _magic, _version, _system, root, keys = (pickles.parse(stream) for _ in range(5))
    found = objects.find(job, root)
    storages = {storage.key: storage for _, node in found if (storage := _storage_of(node))}
    places = {}
    offset = stream.tell()
    for key in keys.items if isinstance(keys, Node) else ():
        if not isinstance(key, str) or key not in storages:
            job.error("damaged: it lists a storage that no tensor uses, so those after it cannot be found")
            break
        size = storages[key].count * storages[key].item_size
        places[key] = (offset + 8, size)  # after its number of elements
        offset += 8 + size
    if offset > job.file.size:
        job.error(f"truncated: it has {job.file.size:,} bytes of the {offset:,} that it should have")
    whole = {key for key, (start, size) in places.items() if start + size <= job.file.size}
    if not job.result.errors and len(whole) < len(storages):
        job.error("damaged: its list of storages is not complete")
    kept = [(name, node) for name, node in found if not (storage := _storage_of(node)) or storage.key in whole]
    _check_tensors(job, kept, lambda key: nullcontext(job.file.part(*places[key])), big_endian=False)


def _storage_of(node: Node) -> Storage | None:
    source = node.arguments[0] if node.maker in objects.TENSOR_MAKERS and node.arguments else node
    if isinstance(source, Node) and source.maker == PERSISTENT:
        match source.arguments[0]:
            case ("storage", Global(name), str(key), _, int(count), *_) if count >= 0:
                kind = name.rpartition(".")[2].removesuffix("Storage")
                if dtype := FLOAT_STORAGES.get(kind):
                    return Storage(key, dtype, count, stored.item_size(dtype))
                return Storage(key, "int", count, OTHER_STORAGE_SIZES.get(kind, 1))
    return None


def _check_tensors(job: Job, found: list[tuple[str, Node]], open_storage: OpenStorage, big_endian: bool) -> None:
    for name, node in found:
        with job.part(name):
            if storage := _storage_of(node):
                _check_tensor(job, name, node, storage, open_storage, big_endian)
            elif node.maker in objects.TENSOR_MAKERS:
                raise Unreadable("damaged: it has no storage")
            elif node.maker != PERSISTENT:
                objects.check_array(job, name, node)


def _layout(node: Node, storage: Storage) -> tuple[str, int, Any, Any]:
    if node.maker == PERSISTENT:
        return storage.dtype, 0, [storage.count], [1]
    dtype = storage.dtype
    match node.arguments:
        case (_, _, _, _, _, _, Global(name), *_) if node.maker.endswith("_v3"):
            dtype = name.removeprefix("torch.")
    match node.arguments:
        case (_, int(offset), shape, strides, *_) if stored.is_sizes(shape) and stored.is_sizes(strides):
            if offset >= 0 and len(shape) == len(strides):
                return dtype, offset, shape, strides
    raise Unreadable("damaged: it has no valid shape and strides")


def _check_tensor(job: Job, name: str, node: Node, storage: Storage, open_it: OpenStorage, big_endian: bool) -> None:
    dtype, offset, shape, strides = _layout(node, storage)
    with open_it(storage.key) as data:
        data.expect(storage.count * storage.item_size)
        if stored.can_be_bad(dtype):
            view = data.part(min(offset * stored.item_size(dtype), data.size))
            job.check_tensor(name, shape, stored.measure(view, dtype, shape, strides, big_endian=big_endian))
        elif not dtype.startswith(ALWAYS_FINITE):
            raise Unreadable(f"not checked, as its type {dtype} is unknown")
    job.count_tensor()
