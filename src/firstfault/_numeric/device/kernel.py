"""Scans many tensors in one pass, in Triton. Each program takes one chunk, and a second kernel sums up each tensor's.

The order of every sum is fixed, so the same values always give the same result.
"""

import functools
import itertools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstfault._numeric.device import cuda

BLOCK, CHUNK = 2048, 32768
# NaN, Inf and -Inf counts, the first bad position, the finite values' minimum, maximum and norm, and the plain norm.
COLUMNS = 8
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def scan(tensors: list[Tensor]) -> Tensor | None:
    """Return a row of `COLUMNS` for each tensor of one type and device, or None if one has gaps in memory."""
    if not all(map(_is_dense, itertools.filterfalse(Tensor.is_contiguous, tensors))):
        return None
    device, addresses = tensors[0].device, tuple(map(Tensor.data_ptr, tensors))
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    sizes, firsts, owners = _layout(tuple(map(Tensor.numel, tensors)), device, stream)
    parts = torch.empty((len(owners), COLUMNS), dtype=torch.float64, device=device)
    rows = torch.empty((len(tensors), COLUMNS), dtype=torch.float64, device=device)
    aligned = math.gcd(*addresses) % 16 == 0
    with torch.cuda.device(device if device.type == "cuda" else -1):
        table, dtype = _table(addresses, device, stream), _TYPES[tensors[0].dtype]
        scan_chunks[len(parts),](table, sizes, firsts, owners, parts, dtype, aligned, BLOCK, CHUNK, num_warps=8)
        sum_chunks[len(rows),](parts, firsts, rows, BLOCK, num_warps=8)
    return rows


def _is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is contiguous in some order of its dimensions, as with channels last."""
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


@functools.lru_cache(maxsize=64)
def _table(numbers: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    """Upload addresses, once for each stream: another could not know when the upload is done."""
    return cuda.upload(list(numbers), device)


@functools.lru_cache(maxsize=64)
def _layout(sizes: tuple[int, ...], device: torch.device, stream: int) -> tuple[Tensor, ...]:
    """Upload each tensor's size and first chunk, and each chunk's tensor."""
    counts = [max(1, -(-size // CHUNK)) for size in sizes]
    owners = [owner for owner, count in enumerate(counts) for _ in range(count)]
    return tuple(cuda.upload(row, device) for row in (list(sizes), [0, *itertools.accumulate(counts)], owners))


@triton.jit
def scan_chunks(
    addresses,
    sizes,
    firsts,
    owners,
    parts,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Write one chunk's statistics to its row of `parts`."""
    chunk = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + chunk)
    start = (chunk - tl.load(firsts + owner)) * CHUNK
    count = tl.minimum(tl.load(sizes + owner) - start, CHUNK).to(tl.int32)
    values = tl.load(addresses + owner).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        values = tl.multiple_of(values, 16)
    lanes = tl.arange(0, BLOCK)
    row = parts + chunk * 8

    # Three operations on each value keep up with memory. They are enough unless the squares leave float32's range.
    squares = tl.zeros([BLOCK], tl.float32)
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    highs = tl.full([BLOCK], float("-inf"), tl.float32)
    if count == CHUNK:
        for offset in tl.static_range(0, CHUNK, BLOCK):
            x = tl.load(values + offset + lanes).to(tl.float32)
            squares += x * x
            lows = tl.minimum(lows, x)
            highs = tl.maximum(highs, x)
    total = tl.sum(squares.to(tl.float64))
    low = tl.min(lows)
    high = tl.max(highs)
    is_zero = (low == 0) & (high == 0) & (total == 0)
    if (count == CHUNK) & (((total > 1e-24) & (total < float("inf"))) | is_zero):
        _store(row, 0.0, 0.0, 0.0, float("inf"), low, high, total)
    else:
        _scan_with_care(values, start, count, row, BLOCK // 4)


@triton.jit
def _scan_with_care(values, start, count, row, BLOCK: tl.constexpr):
    nans = tl.zeros([BLOCK], tl.int32)
    infs = tl.zeros([BLOCK], tl.int32)
    negatives = tl.zeros([BLOCK], tl.int32)
    firsts = tl.zeros([BLOCK], tl.int32) + count
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    highs = tl.full([BLOCK], float("-inf"), tl.float32)
    squares = tl.zeros([BLOCK], tl.float64)
    for offset in range(0, count, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        x = tl.load(values + at, mask=at < count, other=0.0).to(tl.float32)
        finite = tl.abs(x) < float("inf")
        nans += (x != x).to(tl.int32)
        infs += (tl.abs(x) == float("inf")).to(tl.int32)
        negatives += (x == float("-inf")).to(tl.int32)
        firsts = tl.where(finite, firsts, tl.minimum(firsts, at))
        lows = tl.where(finite & (at < count), tl.minimum(lows, x), lows)
        highs = tl.where(finite & (at < count), tl.maximum(highs, x), highs)
        wide = tl.where(finite, x, 0.0).to(tl.float64)
        squares += wide * wide
    first = tl.min(firsts)
    position = tl.where(first < count, (start + first).to(tl.float64), float("inf"))
    _store(row, tl.sum(nans), tl.sum(infs), tl.sum(negatives), position, tl.min(lows), tl.max(highs), tl.sum(squares))


@triton.jit
def sum_chunks(parts, firsts, rows, BLOCK: tl.constexpr):
    """Merge the rows of one tensor's chunks into its row of `rows`."""
    owner = tl.program_id(0)
    end = tl.load(firsts + owner + 1)
    nans = tl.zeros([BLOCK], tl.float64)
    infs = tl.zeros([BLOCK], tl.float64)
    negatives = tl.zeros([BLOCK], tl.float64)
    positions = tl.full([BLOCK], float("inf"), tl.float64)
    lows = tl.full([BLOCK], float("inf"), tl.float64)
    highs = tl.full([BLOCK], float("-inf"), tl.float64)
    squares = tl.zeros([BLOCK], tl.float64)
    for offset in range(tl.load(firsts + owner), end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        part = parts + at * 8
        nans += tl.load(part, mask=at < end, other=0.0)
        infs += tl.load(part + 1, mask=at < end, other=0.0)
        negatives += tl.load(part + 2, mask=at < end, other=0.0)
        positions = tl.minimum(positions, tl.load(part + 3, mask=at < end, other=float("inf")))
        lows = tl.minimum(lows, tl.load(part + 4, mask=at < end, other=float("inf")))
        highs = tl.maximum(highs, tl.load(part + 5, mask=at < end, other=float("-inf")))
        squares += tl.load(part + 6, mask=at < end, other=0.0)
    nan = tl.sum(nans)
    inf = tl.sum(infs)
    norm = tl.sqrt(tl.sum(squares))
    row = rows + owner * 8
    _store(row, nan, inf, tl.sum(negatives), tl.min(positions), tl.min(lows), tl.max(highs), norm)
    tl.store(row + 7, tl.where(nan > 0, float("nan"), tl.where(inf > 0, float("inf"), norm)))


@triton.jit
def _store(row, nan, inf, negative, first, low, high, size):
    tl.store(row, nan)
    tl.store(row + 1, inf)
    tl.store(row + 2, negative)
    tl.store(row + 3, first)
    tl.store(row + 4, low)
    tl.store(row + 5, high)
    tl.store(row + 6, size)
