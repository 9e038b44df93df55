"""Checks safetensors files. The header is read here, because the library maps the whole file and gives no offsets."""

import math
from dataclasses import dataclass

from firstfault._tools.files import stored
from firstfault._tools.files.job import Job, Measured, parsed_json
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

FLOATS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
BITS_OF_ALWAYS_FINITE = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6} | {
    f"{kind}{bits}": bits for kind in "IU" for bits in (8, 16, 32, 64)
}


@dataclass
class Entry:
    """Locates one tensor in the file."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int


def read_header(file: Region) -> list[Entry]:
    """Return the tensors in the order of their bytes, with offsets from the start of the file."""
    if file.size < 8:
        raise Unreadable("truncated: it ends before its header")
    size = int.from_bytes(file.head(8), "little")
    if size > MAX_HEADER_BYTES:
        raise Unreadable(f"its header claims {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if 8 + size > file.size:
        raise Unreadable(f"truncated: it ends inside its header, after {file.size:,} bytes")
    header = parsed_json(file.part(8, size).read(), "damaged: its header")
    if not isinstance(header, dict):
        raise Unreadable("damaged: its header is not a table of tensors")
    entries = [_entry(name, fields, 8 + size) for name, fields in header.items() if name != "__metadata__"]
    return sorted(entries, key=lambda entry: (entry.start, entry.end))


def _entry(name: str, fields: object, base: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if stored.is_sizes(shape) and 0 <= start <= end:
                return Entry(name, dtype, shape, base + start, base + end)
    raise Unreadable(f"damaged: its header has no valid type, shape and offsets for {name}")


def check(job: Job) -> None:
    """Check every tensor, and that the tensors fill the file exactly."""
    entries = read_header(job.file)
    job.count_tensor(0)
    end = 8 + int.from_bytes(job.file.head(8), "little")
    for entry in entries:
        if entry.end > job.file.size:
            raise Unreadable(
                f"truncated: it has {job.file.size:,} bytes of the {entries[-1].end:,} that it should have, "
                f"and ends at tensor {entry.name}"
            )
        if entry.start < end:
            raise Unreadable(f"damaged: {entry.name} overlaps the tensor before it")
        if entry.start > end:
            job.error(f"damaged: {entry.start - end:,} bytes before {entry.name} belong to no tensor")
        end = entry.end
        with job.part(entry.name):
            measured = measure(job.file, entry)
            job.count_tensor()
            if measured:
                job.check_tensor(entry.name, entry.shape, measured)
    if end < job.file.size:
        job.error(f"damaged: {job.file.size - end:,} bytes follow its last tensor")


def measure(file: Region, entry: Entry) -> Measured | None:
    """Return a tensor's statistics, or None if its type is always finite."""
    dtype = FLOATS.get(entry.dtype)
    bits = 8 * stored.item_size(dtype) if dtype else BITS_OF_ALWAYS_FINITE.get(entry.dtype)
    if bits is None:
        raise Unreadable(f"not checked, as its type {entry.dtype} is unknown")
    size = entry.end - entry.start
    if math.prod(entry.shape) * bits != 8 * size:
        raise Unreadable(f"damaged: {size:,} bytes cannot hold {entry.dtype} of shape {entry.shape}")
    return stored.measure(file.part(entry.start, size), dtype, entry.shape) if dtype else None
