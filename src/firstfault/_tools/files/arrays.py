"""Scans NumPy arrays that arrive in consecutive blocks, whatever their type: .npy and HDF5 both give these."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

from firstfault import _native
from firstfault._tools.files import stored
from firstfault._tools.files.job import Job, Measured, require

BLOCK_BYTES = 1 << 22
RAW_BYTES = "not checked: it holds raw bytes, which is how NumPy saves bfloat16 and float8"

Fields = tuple[str, ...]
Block = tuple[Sequence[int], Any]  # where it starts in the whole array, and its values


def leaves(dtype: Any, path: Fields = ()) -> Iterator[tuple[Fields, Any]]:
    """Yield the path and the type of each plain field in a structured type. A plain type has one, with no path."""
    dtype = dtype.base
    if dtype.names is None:
        yield path, dtype
    for name in dtype.names or ():
        yield from leaves(dtype[name], (*path, name))


def field_of(values: Any, path: Fields) -> Any:
    """Return one of the fields that `leaves` gives."""
    return reduce(lambda inner, name: inner[name], path, values)


def check_blocks(
    job: Job,
    name: str,
    shape: Sequence[int],
    dtype: Any,
    blocks: Iterable[Block],
    *,
    flat_order: str | None = None,
    stored_as: str | None = None,
) -> None:
    """Check an array that arrives in blocks. With `flat_order` they are runs of the array flattened in that order, and
    `stored_as` overrides their type.
    """
    fields = [path for path, leaf in leaves(dtype) if stored_as or leaf.kind in "fc"]
    totals: dict[Fields, Measured] = {}
    for start, block in blocks:
        for path in fields:
            totals[path] = _measure(field_of(block, path), stored_as).joined(totals.get(path), start)
    job.count_tensor()
    for path, found in totals.items():
        if flat_order and found.first_bad:
            way = 1 if flat_order == "C" else -1
            found.first_bad[:1] = stored.unravel(found.first_bad[0], shape[::way])[::way]
        job.check_tensor(".".join(filter(None, (name, *path))), shape, found)
    for path, leaf in () if stored_as else leaves(dtype):
        if leaf.kind == "V" and leaf.itemsize:
            job.error(f"{job.full_name('.'.join((name, *path)))}: {RAW_BYTES}")


def _measure(values: Any, stored_as: str | None) -> Measured:
    numpy = require("numpy")
    flat = numpy.ascontiguousarray(values).reshape(-1)
    if not stored_as:
        flat = flat.view(flat.real.dtype)
        if flat.itemsize > 8:
            most = numpy.finfo("float64").max
            flat = numpy.where(numpy.isfinite(flat), flat.clip(-most, most), flat).astype("float64")
        flat = flat.astype(flat.dtype.newbyteorder("="), copy=False)
    if stored_as in stored.RECODED:
        flat, stored_as = numpy.frombuffer(flat.tobytes().translate(stored.RECODED[stored_as]), "u1"), "float8_e4m3fn"
    stats = _native.scan_buffer(flat.view("uint8"), stored_as or flat.dtype.name)
    if not stats.nan + stats.inf:
        return Measured(stats, None)
    return Measured(stats, stored.unravel(stats.first_bad // (flat.size // values.size), values.shape))
