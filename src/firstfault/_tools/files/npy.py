"""Checks NumPy's .npy and .npz files."""

import ast
import io
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

from firstfault._tools.files import archives, arrays, embedded, pickles, pytorch, stored
from firstfault._tools.files.archives import Archive
from firstfault._tools.files.job import Job, require
from firstfault._tools.files.results import Unreadable

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 18
MAX_RECORD_BYTES = 1 << 26


def check(job: Job) -> None:
    """Check every array of the file: calling `np.save` again on an open file adds one."""
    name = "" if job.within else os.path.splitext(os.path.basename(job.result.path))[0]
    stream = io.BufferedReader(job.file)
    _check_array(job, name, stream)
    for number in itertools.count(2):
        if not (rest := stream.peek(1)):
            return
        if not MAGIC.startswith(rest[: len(MAGIC)]):
            raise Unreadable(f"not checked: the bytes that follow {job.full_name(name)} are no array")
        _check_array(job, f"{name} (array {number})", stream)


def check_npz(job: Job) -> None:
    """Check every array of an .npz file."""
    for inner, archive in archives.each_in(job):
        check_members(inner, archive)


def check_members(job: Job, archive: Archive) -> None:
    """Check every member of an archive of arrays."""
    job.count_tensor(0)
    for member in archive.names:
        if member.endswith(".npy"):
            with job.part(name := member.removesuffix(".npy")), archive.stream(member) as stream:
                _check_array(job, name, stream)
                if stream.read(1):
                    raise Unreadable("not checked: more bytes follow it")
    embedded.check_members(job, archive, [member for member in archive.names if not member.endswith(".npy")])


def _read_header(stream: io.BufferedIOBase) -> tuple[Any, tuple[int, ...], bool]:
    """Return the type, the shape and whether the order is Fortran's.

    NumPy's own reader has no public form for version 3, and reads a header of any length before refusing it.
    """
    start = stream.read(8)
    if len(start) < 8 or not start.startswith(MAGIC):
        raise Unreadable("truncated or damaged: it does not start as a .npy array does")
    version = start[6]
    if version not in (1, 2, 3):
        raise Unreadable(f"version {version} of the .npy format is unknown")
    size = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
    if size > MAX_HEADER_BYTES:
        raise Unreadable(f"its header claims {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    text = stream.read(size)
    if not text or len(text) < size:
        raise Unreadable("truncated: it ends inside its header")
    to_dtype = require("numpy.lib.format").descr_to_dtype
    try:
        header = ast.literal_eval(text.decode("utf-8" if version == 3 else "latin-1"))
        if stored.is_sizes(header["shape"]):
            return to_dtype(header["descr"]), tuple(header["shape"]), bool(header["fortran_order"])
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        pass
    raise Unreadable("damaged: its header gives no valid type and shape")


def _check_array(job: Job, name: str, stream: io.BufferedIOBase) -> None:
    dtype, shape, fortran = _read_header(stream)
    if dtype.hasobject:
        pytorch.check_objects(job, pickles.parse(stream), name)
        return
    if dtype.itemsize > MAX_RECORD_BYTES:
        raise Unreadable(f"one element has {dtype.itemsize:,} bytes, and the limit is {MAX_RECORD_BYTES:,}")
    if dtype.kind == "V" and not dtype.names:
        raise Unreadable(arrays.RAW_BYTES)
    blocks = _blocks(stream, dtype, math.prod(shape))
    arrays.check_blocks(job, name, shape, dtype, blocks, flat_order="F" if fortran else "C")


def _blocks(stream: io.BufferedIOBase, dtype: Any, count: int) -> Iterator[arrays.Block]:
    if dtype.itemsize == 0:
        return
    numpy = require("numpy")
    step = max(arrays.BLOCK_BYTES // dtype.itemsize, 1)
    for start in range(0, count, step):
        size = min(step, count - start) * dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise Unreadable(f"truncated: it holds {start + len(data) // dtype.itemsize:,} of its {count:,} values")
        yield [start], numpy.frombuffer(data, dtype)
