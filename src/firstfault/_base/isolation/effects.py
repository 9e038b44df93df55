"""Tells which objects a replay must not use in the program's own process, because their use cannot be undone.

The kernel sees no system call when a buffer, a queue, a transaction or shared memory is written to.
"""

import ctypes
import functools
import io
from typing import Any

from firstfault._base.isolation.lines import Line
from firstfault._base.isolation.undo import MOST_ARRAY_BYTES, is_writable_array

_FILE, _ITERATOR, _SIGNAL, _C_DATA = "an open file", "an iterator", "a signal to another thread", "ctypes"
_TENSOR, SHARED_MEMORY = "a tensor", "shared memory"
# By a class, or by a module and all of its classes.
_KINDS = {
    "_io._IOBase": _FILE,
    "_csv.writer": "a CSV writer",
    "_pickle.Pickler": "a pickler",
    "tempfile._TemporaryFileWrapper": "a temporary file",
    "_socket.socket": "a socket",
    "_queue.SimpleQueue": "a queue",
    "queue.Queue": "a queue",
    "asyncio.queues": "a queue",
    "multiprocessing.queues": "a queue",
    "multiprocessing.connection": "a pipe",
    "multiprocessing.synchronize": "a lock that other processes share",
    "multiprocessing.sharedctypes": SHARED_MEMORY,
    "multiprocessing.shared_memory": SHARED_MEMORY,
    "mmap.mmap": SHARED_MEMORY,
    "multiprocessing.managers": "another process",
    "multiprocessing.pool": "a pool of workers",
    "concurrent.futures._base.Executor": "a pool of workers",
    "subprocess.Popen": "another process",
    "threading.Event": _SIGNAL,
    "threading.Semaphore": _SIGNAL,
    "threading.Barrier": _SIGNAL,
    "sqlite3.Connection": "a database",
    "sqlite3.Cursor": "a database",
    "shelve.Shelf": "a database",
    "builtins.Environment": "a database",  # LMDB's classes name no module
    "builtins.Transaction": "a database",
    "_duckdb.DuckDBPyConnection": "a database",
    "h5py._hl.base.HLObject": "an HDF5 file",
    "pyarrow.lib.NativeFile": "an Arrow file",
    "_ctypes._CData": _C_DATA,
    "torch.Tensor": _TENSOR,
}


def lasting_use(value: Any, line: Line, shared: list[range], *, is_local: bool, is_users: bool) -> str | None:
    """Return what `value` is, such as "a queue", if this line must not run with it.

    `shared` holds the addresses of shared memory. A library's line is given more room than the user's, because it
    keeps the files and iterators that it has just made in attributes too.
    """
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    if kind == _FILE:
        is_in_memory = isinstance(value, io.StringIO | io.BytesIO)
        return kind if (is_users and not is_local) or (not is_in_memory and _is_writable(value)) else None
    if kind == _ITERATOR:
        return kind if not is_local and (is_users or "next" in line.globals) else None
    if kind == _SIGNAL:
        return None if "is_set" in line.attributes else kind
    if kind == _C_DATA:
        return SHARED_MEMORY if is_shared(ctypes.addressof(value), shared) else None
    if kind == _TENSOR:  # kernels are checked as they run, but not what is written through NumPy
        is_viewed = is_users and "numpy" in line.attributes and line.stores_item
        return SHARED_MEMORY if is_viewed and value.is_cpu and is_shared(value.data_ptr(), shared) else None
    if kind is None and is_writable_array(value):
        if value.base is not None and is_shared(value.__array_interface__["data"][0], shared):
            return SHARED_MEMORY
        if is_users and not is_local and line.stores_item and value.nbytes > MOST_ARRAY_BYTES:
            return "an array that is too large to put back"
    return kind


def is_shared(address: int, shared: list[range]) -> bool:
    """Return whether the address is in one of the shared regions."""
    return any(address in region for region in shared)


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: type) -> str | None:
    for base in kind.__mro__:
        module = str(base.__module__)
        if found := _KINDS.get(f"{module}.{base.__name__}") or _KINDS.get(module):
            return found
    return _ITERATOR if hasattr(kind, "__next__") else None


def _is_writable(file: Any) -> bool:
    try:
        return bool(file.writable())
    except (ValueError, AttributeError):  # it is closed, or not yet open
        return False
