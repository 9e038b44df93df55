"""Checks what torch.save writes, as a zip or as before PyTorch 1.6, TorchScript and plain pickles, without PyTorch."""

import io
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from firstfault._tools.files import archives, embedded, objects, pickled_arrays, pickles, stored
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.formats import TORCH_LEGACY_MAGIC
from firstfault._tools.files.job import Job, Measured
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
OTHER_STORAGE_SIZES = {"Long": 8, "Int": 4, "QInt32": 4, "Short": 2} | dict.fromkeys(
    ("Byte", "Char", "Bool", "Untyped", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), 1
)
ALWAYS_FINITE = ("int", "uint", "bool", "bits", "qint", "quint", "float4")
NO_VALUES = ("code/", "bytecode.pkl", "traced_inputs")  # members of TorchScript. It keeps only the inputs' shapes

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
    job.count_tensor(0)
    if TORCH_LEGACY_MAGIC in job.file.head(32):
        _check_legacy(job)
    elif job.file.head(2) == b"PK":
        for inner, archive in archives.each_in(job):
            _check_zip(inner, archive)
    elif job.file.head(1) == b"\x80":
        check_pickle(job)
    else:
        raise Unreadable("truncated, damaged or of another format: it does not start as a PyTorch checkpoint does")


def check_pickle(job: Job) -> None:
    """Check every tensor and array of a plain pickle: calling `pickle.dump` again on an open file adds an object."""
    stream = io.BufferedReader(job.file)
    for number in itertools.count(1):
        check_objects(job, pickles.parse(stream), f"(object {number})" if number > 1 else "")
        if not stream.peek(1):
            return


def check_objects(job: Job, root: Any, name: str) -> None:
    """Check a parsed pickle that holds all of its values itself."""
    job.count_tensor(0)
    _check_found(job, objects.find(job, root, name), _no_storage, big_endian=False)


def measure_only_tensor(job: Job, file: Region) -> tuple[list[int], Measured | None]:
    """Return the shape and the statistics of what `torch.save(tensor)` wrote. Integers have no statistics."""
    archive = Archive(file)
    folder, big_endian = _folder_of(archive)
    match _find_in(job, archive, f"{folder}data.pkl", ""):
        case [(_, node)] if storage := _storage_of(node):
            with archive.region(f"{folder}data/{storage.key}") as data:
                return _measure(node, storage, data, big_endian)
    raise Unreadable("not checked: it is not one plain tensor")


def _no_storage(key: str) -> AbstractContextManager[Region]:
    raise Unreadable("not checked: its values are not in this file")


def _folder_of(archive: Archive) -> tuple[str, bool]:
    """Return the folder in the archive that holds the checkpoint, and whether its values are big-endian."""
    main = min((name for name in archive.names if name.endswith("/data.pkl")), key=len, default=None)
    if main is None:
        raise Unreadable("it is a zip archive, but not a PyTorch checkpoint: it has no data.pkl")
    folder = main.removesuffix("data.pkl")
    if folder + "byteorder" not in archive.names:
        return folder, False
    with archive.region(folder + "byteorder") as member:
        return folder, member.head(3) == b"big"


def _find_in(job: Job, archive: Archive, member: str, root_name: str) -> list[tuple[str, Node]]:
    with archive.region(member) as data:
        root = pickles.parse(stream := io.BufferedReader(data))
        if stream.peek(1):
            job.error(f"not checked: more bytes follow the pickle in {member}")
    return objects.find(job, root, root_name)


def _check_zip(job: Job, archive: Archive) -> None:
    folder, big_endian = _folder_of(archive)
    unread = {name: None for name in archive.names if not name.removeprefix(folder).startswith(NO_VALUES)}

    def check_member(stem: str) -> None:
        del unread[f"{folder}{stem}.pkl"]
        found = _find_in(job, archive, f"{folder}{stem}.pkl", "" if stem == "data" else stem)
        for storage in filter(None, (_storage_of(node) for _, node in found)):
            unread.pop(f"{folder}{stem}/{storage.key}", None)
        _check_found(job, found, lambda key: archive.region(f"{folder}{stem}/{key}"), big_endian)

    for stem in ("data", "constants"):
        if f"{folder}{stem}.pkl" in unread:
            check_member(stem)
    embedded.check_members(job, archive, unread)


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
    if offset < job.file.size and not job.result.errors:
        job.error(f"not checked: {job.file.size - offset:,} more bytes follow the checkpoint")
    whole = {key for key, (start, size) in places.items() if start + size <= job.file.size}
    if not job.result.errors and len(whole) < len(storages):
        job.error("damaged: its list of storages is not complete")
    kept = [(name, node) for name, node in found if not (storage := _storage_of(node)) or storage.key in whole]
    _check_found(job, kept, lambda key: nullcontext(job.file.part(*places[key])), big_endian=False)


def _storage_of(node: Node) -> Storage | None:
    source = node.arguments[0] if node.maker in objects.TENSOR_MAKERS and node.arguments else node
    if isinstance(source, Node) and source.maker == PERSISTENT:
        match source.arguments[0]:
            case ("storage", Global(name), str(key), _, int(count), *_) if count >= 0:
                kind = name.rpartition(".")[2].removesuffix("Storage")
                if dtype := FLOAT_STORAGES.get(kind):
                    return Storage(key, dtype, count, stored.item_size(dtype))
                dtype = "int" if kind in OTHER_STORAGE_SIZES else name
                return Storage(key, dtype, count, OTHER_STORAGE_SIZES.get(kind, 1))
    return None


def _inline_storage(node: Node) -> tuple[Storage, Region] | None:
    """Return the storage of a tensor that was pickled without torch.save: it is a checkpoint in the old format."""
    match node.arguments[0] if node.maker in objects.TENSOR_MAKERS and node.arguments else node:
        case Node(objects.INLINE_STORAGE, arguments=(bytes(data),)):
            stream = io.BytesIO(data)
            _magic, _version, _system, root, _keys = (pickles.parse(stream) for _ in range(5))
            if isinstance(root, Node) and (storage := _storage_of(root)):
                return storage, Region.of(data).part(stream.tell() + 8)
    return None


def _check_found(job: Job, found: list[tuple[str, Node]], open_storage: OpenStorage, big_endian: bool) -> None:
    for name, node in found:
        with job.part(name):
            if storage := _storage_of(node):
                with open_storage(storage.key) as data:
                    _check_tensor(job, name, *_measure(node, storage, data, big_endian))
            elif inline := _inline_storage(node):
                _check_tensor(job, name, *_measure(node, *inline, big_endian=False))
            else:
                _check_other(job, name, node)


def _check_other(job: Job, name: str, node: Node) -> None:
    match node:
        case Node(objects.ARRAY):
            pickled_arrays.check_array(job, name, node)
        case Node(objects.FLOATS):
            pickled_arrays.check_floats(job, name, node)
        case Node(objects.BYTES, arguments=(data,)):
            embedded.check(job, name, Region.of(data))
        case Node(objects.META_TENSOR):
            raise Unreadable("it has no values: it was saved from the meta device")
        case Node(pickles.PERSISTENT, arguments=(("module", *_),)):
            pass  # the old format keeps the source of a module's class
        case Node(pickles.PERSISTENT):
            raise Unreadable("not checked: its values are not in this file")
        case _:
            raise Unreadable("damaged: it has no storage")


def _layout(node: Node, storage: Storage) -> tuple[str, int, Any, Any]:
    if node.maker not in objects.TENSOR_MAKERS:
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


def _measure(node: Node, storage: Storage, data: Region, big_endian: bool) -> tuple[list[int], Measured | None]:
    dtype, offset, shape, strides = _layout(node, storage)
    data.expect(storage.count * storage.item_size)
    if stored.can_be_bad(dtype):
        view = data.part(min(offset * stored.item_size(dtype), data.size))
        return list(shape), stored.measure(view, dtype, shape, strides, big_endian=big_endian)
    if not dtype.startswith(ALWAYS_FINITE):
        raise Unreadable(f"not checked, as its type {dtype} is unknown")
    return list(shape), None


def _check_tensor(job: Job, name: str, shape: list[int], measured: Measured | None) -> None:
    if measured:
        job.check_tensor(name, shape, measured)
    job.count_tensor()
