"""Checks the NumPy arrays, NumPy scalars and lists of floats that `objects.find` gives."""

import array
import math
from typing import Any

from firstfault import _native
from firstfault._tools.files import arrays, stored
from firstfault._tools.files.job import Job, Measured, require
from firstfault._tools.files.pickles import Global, Node
from firstfault._tools.files.results import Unreadable

_NO_TYPE = "damaged: it has no valid type and shape"


def check_floats(job: Job, name: str, node: Node) -> None:
    """Check the Python floats among an array's objects."""
    shape, items = node.arguments
    if not stored.is_sizes(shape) or math.prod(shape) != len(items):
        raise Unreadable(_NO_TYPE)
    if positions := [position for position, item in enumerate(items) if type(item) is float]:
        stats = _native.scan_buffer(array.array("d", map(items.__getitem__, positions)).tobytes(), "float64")
        first_bad = stored.unravel(positions[stats.first_bad or 0], shape) if stats.nan + stats.inf else None
        job.count_tensor()
        job.check_tensor(name, shape, Measured(stats, first_bad))


def check_array(job: Job, name: str, node: Node) -> None:
    """Check one array or scalar. What a masked array hides is not among its values."""
    described, data, shape, order, axes = node.arguments
    stored_as = None
    match described:
        case Node(arguments=(Global(type_name), *_)) if type_name.startswith("ml_dtypes."):
            stored_as = type_name.removeprefix("ml_dtypes.")
            if not stored.can_be_bad(stored_as):
                raise Unreadable(f"not checked, as its type {stored_as} is unknown")
            described = f"u{stored.item_size(stored_as)}"
        case Node(arguments=(str(code), *_)) if not code.startswith(("f", "c", "V")):
            job.count_tensor()
            return
    if not stored.is_sizes(shape):
        raise Unreadable(_NO_TYPE)
    numpy, order = require("numpy"), "F" if order == "F" else "C"
    try:
        values = numpy.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, _dtype(described))
        if values.size != math.prod(shape):
            raise Unreadable(f"damaged: it holds {values.size:,} of its {math.prod(shape):,} values")
        if node.state is not None and len(node.state) == values.size:
            values = values.copy()
            values[numpy.frombuffer(node.state, bool)] = 0
        values = values.reshape(shape, order=order)
        values = values if axes is None else values.transpose(axes)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise Unreadable(f"damaged: {error}") from error
    arrays.check_blocks(job, name, values.shape, values.dtype, [((), values)], stored_as=stored_as)


def _dtype(described: Any) -> Any:
    """Build a NumPy type from its pickled description, without calling anything that the pickle names."""
    dtype = require("numpy").dtype
    match described:
        case str():
            return dtype(described)
        case Node(state=(_, _, (base, shape), *_)):
            return dtype((_dtype(base), shape))
        case Node(state=(_, _, None, tuple(names), Node(pairs=pairs), int(size), *_)):
            fields = [field for name in names for key, field in pairs if key == name]
            formats, offsets = [_dtype(field[0]) for field in fields], [field[1] for field in fields]
            return dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
        case Node(arguments=(str(code), *_), state=(_, str(byte_order), *_)):
            return dtype(byte_order + code)
        case Node(arguments=(Global(), *_), state=(_, _, _, _, _, int(size), *_)):
            return dtype(f"V{size}")
    raise Unreadable(_NO_TYPE)
