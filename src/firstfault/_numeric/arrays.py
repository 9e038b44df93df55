"""Implements `firstfault.scan`: one pass over an array of any framework."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

from firstfault import _native
from firstfault._native import Stats

_CHUNK = 1 << 20


def scan(array: Any, *, threads: int = 0) -> Stats:
    """Count the NaN and Inf in a NumPy, PyTorch or JAX array, and measure its finite values.

    Real, dense arrays in host memory are read in place. `threads` is the most to use; 0 means every processor that
    the process may run on. Small arrays use one, and the result never depends on the number.
    """
    if threads < 0:
        raise ValueError(f"threads must be 0 or more, not {threads}")
    try:
        if _native.device_path_forced() and _native.is_viewable(array):
            raise TypeError("it stands for a tensor on a device")
        return _native.scan(array, threads)
    except TypeError as error:
        refusal = error
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    try:
        if torch is not None and isinstance(array, torch.Tensor):
            with torch.no_grad():
                return _scan_tensor(torch, array.detach(), threads)
        if numpy is not None and hasattr(array, "__array__"):
            return _scan_ndarray(numpy.asarray(array), threads)
    except (RuntimeError, TypeError, ValueError) as error:
        raise refusal from error
    raise refusal


def _scan_ndarray(array: Any, threads: int) -> Stats:
    if array.dtype.kind == "c":
        return _scan_ndarray(array[..., None].view(array.real.dtype), threads)
    try:
        return _native.scan(array, threads)
    except TypeError:
        # Strings would convert, and a structured array of one field would too.
        if array.dtype.kind not in "biufV" or array.dtype.names is not None:
            raise
    return functools.reduce(Stats.merged, (_native.scan(_as_float64(chunk)) for chunk in _chunks(array)), Stats())


def _as_float64(chunk: Any) -> Any:
    """Convert values to a row of float64, so that no finite long double becomes an Inf."""
    if chunk.itemsize > 8:
        numpy = sys.modules["numpy"]
        chunk = numpy.where(numpy.isinf(chunk), chunk, chunk.clip(-sys.float_info.max, sys.float_info.max))
    return chunk.astype("float64").reshape(-1)


def _scan_tensor(torch: Any, tensor: Any, threads: int) -> Stats:
    if tensor.is_nested:
        parts = tensor.unbind()
    elif tensor.is_mkldnn:
        parts = [tensor.to_dense()]
    elif tensor.layout != torch.strided:
        return _scan_sparse(tensor.to_sparse_coo().coalesce(), threads)
    elif tensor.is_complex():
        parts = [torch.view_as_real(tensor.resolve_conj())]
    elif tensor.is_quantized:
        parts = [tensor.dequantize()]
    else:
        from firstfault._numeric.device import measure

        if not measure.are_measurable([tensor]):
            return _scan_copies(torch, tensor, threads)
        with measure.unobserved():
            return measure.scan(tensor.resolve_neg())
    return functools.reduce(Stats.merged, (scan(part, threads=threads) for part in parts), Stats())


def _scan_copies(torch: Any, tensor: Any, threads: int) -> Stats:
    """Bring a tensor to the host, and to a type that the engine reads, a part at a time."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError("its values are kept by a subclass")
    if tensor.numel() and not tensor._is_zerotensor() and tensor.untyped_storage().data_ptr() == 0:
        raise TypeError("it has no memory")
    readable = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
    dtype = tensor.dtype if tensor.dtype in readable else torch.float64
    copies = (torch.empty(chunk.shape, dtype=dtype, device="cpu").copy_(chunk) for chunk in _chunks(tensor))
    return functools.reduce(Stats.merged, (_native.scan(copy.view(-1), threads) for copy in copies), Stats())


def _scan_sparse(tensor: Any, threads: int) -> Stats:
    """Return the statistics of the dense tensor that a coalesced one stands for."""
    values = tensor.values()
    stored = scan(values, threads=threads)
    if stored.count == 0:
        count = tensor.numel() * (2 if tensor.is_complex() else 1)
        return Stats(count, min=0.0, max=0.0) if count else stored
    entry_size = stored.count // len(values)
    sparse_shape = tensor.shape[: tensor.sparse_dim()]
    first_bad = None
    if stored.first_bad is not None:
        entry, within = divmod(stored.first_bad, entry_size)
        position = 0
        for index, length in zip(tensor.indices()[:, entry].tolist(), sparse_shape, strict=True):
            position = position * length + index
        first_bad = position * entry_size + within
    zeros = math.prod(sparse_shape) * entry_size - stored.count
    whole = stored.merged(Stats(zeros, min=0.0, max=0.0)) if zeros else stored
    return Stats(whole.count, whole.nan, whole.inf, whole.negative_inf, first_bad, whole.min, whole.max, whole.norm)


def _chunks(array: Any) -> Iterator[Any]:
    """Yield views of bounded size that cover an array in row-major order."""
    count = math.prod(array.shape)
    if count <= _CHUNK:
        yield array
    elif (rows := _CHUNK // (count // len(array))) > 0:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for index in range(len(array)):
            yield from _chunks(array[index])
