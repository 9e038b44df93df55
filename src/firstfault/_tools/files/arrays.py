"""Scans NumPy arrays that arrive in consecutive blocks, whatever their type: .npy and HDF5 both give these."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from firstfault import _native
from firstfault._tools.files import stored
from firstfault._tools.files.job import Job, Measured, require

BLOCK_BYTES = 1 << 22

Fields = tuple[str, ...]
Block = tuple[Sequence[int], Any]  # where it starts in the whole array, and its values


def float_fields(dtype: Any, path: Fields = ()) -> Iterator[Fields]:
    """Yield the path of each float in a structured type. A plain float type has one, which is empty."""
    dtype = dtype.base
    if dtype.names:
        for name in dtype.names:
            yield from float_fields(dtype[name], (*path, name))
    elif dtype.kind in "fc":
        yield path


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
    fields = [()] if stored_as else list(float_fields(dtype))
    totals: dict[Fields, Measured] = {}
    for start, block in blocks:
        for path in fields:
            values = block
            for step in path:
                values = values[step]
            found = _measure(values, stored_as)
            if found.first_bad is not None:
                found.first_bad = [a + b for a, b in zip_longest(start, found.first_bad, fillvalue=0)]
            if earlier := totals.get(path):
                places = [place for place in (earlier.first_bad, found.first_bad) if place is not None]
                found = Measured(earlier.stats.merged(found.stats), min(places, default=None))
            totals[path] = found
    job.count_tensor()
    for path, found in totals.items():
        if flat_order and found.first_bad:
            way = 1 if flat_order == "C" else -1
            found.first_bad[:1] = stored.unravel(found.first_bad[0], shape[::way])[::way]
        job.check_tensor(".".join((name, *path)), shape, found)


def _measure(values: Any, stored_as: str | None) -> Measured:
    numpy = require("numpy")
    flat = numpy.ascontiguousarray(values).reshape(-1)
    if not stored_as:
        flat = flat.view(flat.real.dtype)
        if flat.itemsize > 8:
            most = numpy.finfo("float64").max
            flat = numpy.where(numpy.isfinite(flat), flat.clip(-most, most), flat).astype("float64")
        flat = flat.astype(flat.dtype.newbyteorder("="), copy=False)
    stats = _native.scan_buffer(flat.view("uint8"), stored_as or flat.dtype.name)
    if not stats.nan + stats.inf:
        return Measured(stats, None)
    return Measured(stats, stored.unravel(stats.first_bad // (flat.size // values.size), values.shape))
