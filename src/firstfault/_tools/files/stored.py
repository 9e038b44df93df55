"""Scans a tensor where it lies in a file, one window at a time."""

import array
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from firstfault import _native
from firstfault._tools.files.job import Measured
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

WINDOW_BYTES = 1 << 19  # stays in a core's cache between the read and the scan
BYTES_PER_THREAD = 8 << 20
MAX_THREADS = 8
MAX_OVERLAP = 1024

FLOAT_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
COMPLEX_PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
# Types with one NaN and no Inf are recoded as float8_e4m3fn, which keeps which values are NaN and which are negative.
_FNUZ = bytes.maketrans(b"\x80\x7f\xff", b"\x7f\x7e\xfe")
RECODED = {"float8_e4m3fnuz": _FNUZ, "float8_e5m2fnuz": _FNUZ, "float8_e8m0fnu": b"\x38" * 255 + b"\x7f"}

Axes = list[tuple[int, int]]  # sizes and strides, in elements, from the slowest to the fastest
Window = tuple[int, Axes]


def can_be_bad(dtype: str) -> bool:
    """Return whether this type can hold NaN or Inf."""
    return dtype in FLOAT_SIZES or dtype in COMPLEX_PARTS or dtype in RECODED


def item_size(dtype: str) -> int:
    """Return the bytes of one element of a floating-point or complex type."""
    return 2 * FLOAT_SIZES[COMPLEX_PARTS[dtype]] if dtype in COMPLEX_PARTS else FLOAT_SIZES.get(dtype, 1)


def row_major(shape: Sequence[int]) -> list[int]:
    """Return the strides of a contiguous array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def unravel(position: int, shape: Sequence[int]) -> list[int]:
    """Turn a flat position into an index."""
    return [position // stride % size for size, stride in zip(shape, row_major(shape), strict=True)]


def is_sizes(value: object) -> bool:
    """Return whether a value from a file can be a shape, or strides."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= 64
        and all(type(size) is int and 0 <= size < 1 << 63 for size in value)
    )


def measure(
    data: Region, dtype: str, shape: Sequence[int], strides: Sequence[int] | None = None, *, big_endian: bool = False
) -> Measured:
    """Scan a tensor's own elements. The rest of a shared storage may hold anything."""
    strides = row_major(shape) if strides is None else strides
    if dtype in COMPLEX_PARTS:
        doubled = [2 * stride for stride in strides]
        parts = measure(data, COMPLEX_PARTS[dtype], [*shape, 2], [*doubled, 1], big_endian=big_endian)
        return Measured(parts.stats, parts.first_bad and parts.first_bad[:-1])
    if 0 in shape:
        return Measured(_native.scan_buffer(b"", "float32"), None)

    order = sorted((axis for axis, size in enumerate(shape) if size > 1 and strides[axis]), key=lambda a: -strides[a])
    axes = _joined([(shape[axis], strides[axis]) for axis in order])
    item = item_size(dtype)
    data.expect(_span(axes) * item)
    if math.prod(size for size, _ in axes) > MAX_OVERLAP * _span(axes):
        raise Unreadable(f"not checked, as its elements overlap more than {MAX_OVERLAP} times")

    def scan(windows: Iterator[Window]) -> _native.Stats:
        buffer = memoryview(bytearray(min(WINDOW_BYTES, _span(axes) * item)))

        def scan_window(window: Window) -> _native.Stats:
            start, piece = window
            view = buffer[: _span(piece) * item]
            data.fill(view, start * item)
            return _scan_bytes(view, dtype, piece, big_endian)

        return reduce(_native.Stats.merged, map(scan_window, windows))

    stats = _in_threads(scan, axes, item)
    if stats.first_bad is None or stats.first_bad < 0:
        return Measured(stats, None)
    found = dict(zip(order, unravel(stats.first_bad, [shape[axis] for axis in order]), strict=True))
    return Measured(stats, [found.get(axis, 0) for axis in range(len(shape))])


def _span(axes: Axes) -> int:
    return 1 + sum((size - 1) * stride for size, stride in axes)


def _joined(axes: Axes) -> Axes:
    joined: Axes = []
    for size, stride in axes:
        if joined and joined[-1][1] == size * stride:
            size *= joined.pop()[0]
        joined.append((size, stride))
    return joined or [(1, 1)]


def _windows(start: int, axes: Axes, limit: int) -> Iterator[Window]:
    (size, stride), inner = axes[0], axes[1:]
    if _span(inner) > limit:
        for row in range(size):
            yield from _windows(start + row * stride, inner, limit)
        return
    step = (limit - _span(inner)) // stride + 1
    for row in range(0, size, step):
        rows = min(step, size - row)
        yield start + row * stride, [(rows, stride if rows > 1 else 1), *inner]


def _scan_bytes(view: memoryview, dtype: str, axes: Axes, big_endian: bool) -> _native.Stats:
    if dtype in RECODED:
        view, dtype = memoryview(bytes(view).translate(RECODED[dtype])), "float8_e4m3fn"
    elif big_endian and FLOAT_SIZES[dtype] > 1:
        words = array.array({2: "H", 4: "I", 8: "Q"}[FLOAT_SIZES[dtype]], bytes(view))
        words.byteswap()
        view = memoryview(words).cast("B")
    return _native.scan_strided(view, dtype, [size for size, _ in axes], [stride for _, stride in axes])


def _in_threads(scan: Callable[[Iterator[Window]], _native.Stats], axes: Axes, item: int) -> _native.Stats:
    """Split a large tensor among threads, which each read and scan, as the read is the slower part."""
    (size, stride), limit = axes[0], WINDOW_BYTES // item
    count = min(MAX_THREADS, len(os.sched_getaffinity(0)), size, _span(axes) * item // BYTES_PER_THREAD)
    if count < 2:
        return scan(_windows(0, axes, limit))

    from concurrent.futures import ThreadPoolExecutor
    from itertools import pairwise, takewhile

    stop = threading.Event()
    shares = [
        takewhile(lambda _: not stop.is_set(), _windows(first * stride, [(last - first, stride), *axes[1:]], limit))
        for first, last in pairwise(size * share // count for share in range(count + 1))
    ]
    with ThreadPoolExecutor(count) as pool:
        try:
            return reduce(_native.Stats.merged, pool.map(scan, shares))
        finally:
            stop.set()  # so that Ctrl-C does not wait for the tensor's end
