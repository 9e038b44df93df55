"""Computes the norms and statistics of tensors on the device that holds them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from firstfault import _native
from firstfault._base import debug
from firstfault._native import Stats
from firstfault._numeric.device import cuda

NARROW = (torch.float32, torch.bfloat16, torch.float16)  # their squares cannot leave the range of float64
FLOATS = (*NARROW, torch.float64)
_CHUNK = 1 << 22
_kernel: Any = None  # the module, or False once it is known not to work here


def are_on_device(tensors: Sequence[Tensor]) -> bool:
    """Return whether all are ordinary dense tensors, on a device whose work the host runs ahead of."""
    # A model has hundreds of tensors, so no Python code runs for each.
    if not {Tensor, Parameter}.issuperset(map(type, tensors)):
        return False
    if _native.device_path_forced() and all(map(_native.is_viewable, tensors)):
        return True
    return {(True, torch.strided, False)}.issuperset(
        map(operator.attrgetter("is_cuda", "layout", "is_nested"), tensors)
    )


def are_measurable(tensors: Sequence[Tensor]) -> bool:
    """Return whether there are tensors, and all are real floats on such a device."""
    return bool(tensors) and are_on_device(tensors) and dtypes_of(tensors).issubset(FLOATS)


def dtypes_of(tensors: Sequence[Tensor]) -> set[torch.dtype]:
    """Return the types that these tensors have."""
    return set(map(operator.attrgetter("dtype"), tensors))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block from autograd, autocast and the program's function modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each L2 norm in float64, without waiting: NaN if the tensor holds a NaN, else Inf if it holds an Inf."""
    if len(groups := alike(tensors)) == 1:
        return _norms_of_alike(list(tensors))
    rows = [_norms_of_alike([tensors[at] for at in group]) for group in groups]
    device, order = tensors[0].device, [at for group in groups for at in group]
    places = cuda.upload(sorted(range(len(order)), key=order.__getitem__), device)
    return torch.cat([row.to(device) for row in rows]).index_select(0, places)


def numbers(tensors: Sequence[Tensor]) -> Tensor | None:
    """Join tensors of one value each into one row."""
    if not tensors:
        return None
    return torch.cat([tensor.reshape(1).to(tensors[0].device) for tensor in tensors]).double()


def scan(tensor: Tensor) -> Stats:
    """Return a tensor's statistics. Only they leave the device."""
    if not tensor.numel():
        return Stats()
    if tensor.is_contiguous() and (rows := _fused([tensor])) is not None:
        return _stats(tensor.numel(), *rows[0].tolist())
    ends = [end.double() for end in torch.aminmax(tensor)]
    low, high, norm = torch.stack([*ends, *torch._foreach_norm([tensor], 2, dtype=torch.float64)]).tolist()
    if math.isfinite(norm) and (tensor.dtype in NARROW or norm > 1e-100):
        return Stats(tensor.numel(), min=low, max=high, norm=norm)
    return functools.reduce(Stats.merged, map(_scan_with_care, tensor.reshape(-1).split(_CHUNK)), Stats())


def extremes(tensor: Tensor) -> Tensor:
    """Return the least and the greatest value of a tensor that has some. Both are NaN if it holds a NaN."""
    return torch.stack(torch.aminmax(tensor))


def alike(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the positions by device and type, as only then is a `_foreach` operation one kernel."""
    groups = torch._C._group_tensors_by_device_and_dtype([list(tensors)], True) if tensors else {}
    return sorted(positions for _, positions in groups.values())


def _norms_of_alike(tensors: list[Tensor]) -> Tensor:
    if (rows := _fused(tensors)) is None:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))
    return rows[:, -1]


def _fused(tensors: list[Tensor]) -> Tensor | None:
    """Scan with the Triton kernel. Return None where Triton is absent, or cannot take these tensors."""
    global _kernel
    interpreted = tensors[0].is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    if _kernel is False or not (tensors[0].is_cuda or interpreted) or tensors[0].dtype not in NARROW:
        return None
    if cuda.is_capturing():
        return None
    try:
        _kernel = _kernel or importlib.import_module("firstfault._numeric.device.kernel")
        rows: Tensor | None = _kernel.scan(tensors)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may also lack a C compiler, or not know this GPU
        debug.log("the Triton kernel cannot be used", error)
        _kernel, rows = False, None
    return rows


def _scan_with_care(chunk: Tensor) -> Stats:
    chunk = chunk.double()
    finite = chunk.isfinite()
    values = chunk.where(finite, 0.0)
    peak = values.abs().max().clamp(min=torch.finfo(torch.float64).tiny)
    row = [chunk.isnan().sum(), chunk.isinf().sum(), chunk.isneginf().sum(), finite.byte().argmin()]
    row += [chunk.where(finite, math.inf).min(), chunk.where(finite, -math.inf).max()]
    row += [(peak * torch.linalg.vector_norm(values / peak)).clamp(max=torch.finfo(torch.float64).max)]
    return _stats(len(chunk), *torch.stack([value.double() for value in row]).tolist())


def _stats(
    count: int, nan: float, inf: float, negative: float, first: float, low: float, high: float, norm: float, *_: float
) -> Stats:
    low, high = (low, high) if nan + inf < count else (math.nan, math.nan)
    return Stats(count, int(nan), int(inf), int(negative), int(first) if nan + inf else None, low, high, norm)
