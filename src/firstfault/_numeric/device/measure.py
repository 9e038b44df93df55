"""Norms, statistics and copies of tensors, made where the tensors are."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from firstfault import _native
from firstfault._native import Stats
from firstfault._numeric.device import cuda

NARROW = (torch.float32, torch.bfloat16, torch.float16)  # their squares cannot leave the range of float64
FLOATS = (*NARROW, torch.float64)
_CHUNK = 1 << 22
_kernel: Any = None  # the module, or False once it is known not to work here


def are_on_device(tensors: Sequence[Tensor]) -> bool:
    """Whether all are ordinary dense tensors, on a device whose work the host runs ahead of."""
    forced = _native.device_path_forced()
    return all(
        type(each) in (Tensor, Parameter)
        and (each.is_cuda or (forced and _native.is_viewable(each)))
        and each.layout is torch.strided
        and not each.is_nested
        for each in tensors
    )


def are_measurable(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and are_on_device(tensors) and all(each.dtype in FLOATS for each in tensors)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """By autograd, autocast and the program's function modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each in float64, without waiting: NaN if it holds a NaN, else Inf if it holds an Inf."""
    groups = alike(tensors)
    rows = [_norms_of_alike([tensors[at] for at in group]) for group in groups]
    if len(rows) == 1:
        return rows[0]
    device, order = tensors[0].device, [at for group in groups for at in group]
    places = cuda.upload(sorted(range(len(order)), key=order.__getitem__), device)
    return torch.cat([row.to(device) for row in rows]).index_select(0, places)


def numbers(tensors: Sequence[Tensor]) -> Tensor | None:
    """Tensors of one value each, as one row."""
    if not tensors:
        return None
    return torch.cat([each.reshape(1).to(tensors[0].device) for each in tensors]).double()


def scan(tensor: Tensor) -> Stats:
    """Only the statistics leave the device."""
    if not tensor.numel():
        return Stats()
    if tensor.is_contiguous() and (rows := _fused([tensor])) is not None:
        return _stats(tensor.numel(), *rows[0].tolist())
    ends = [each.double() for each in torch.aminmax(tensor)]
    low, high, norm = torch.stack([*ends, *torch._foreach_norm([tensor], 2, dtype=torch.float64)]).tolist()
    if math.isfinite(norm) and (tensor.dtype in NARROW or norm > 1e-100):
        return Stats(tensor.numel(), min=low, max=high, norm=norm)
    stats = Stats()
    for chunk in tensor.reshape(-1).split(_CHUNK):
        stats = stats.merged(_scan_with_care(chunk))
    return stats


def copies(tensors: Sequence[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
    into = into or [torch.empty_like(each) for each in tensors]
    for group in alike(tensors):
        torch._foreach_copy_([into[at] for at in group], [tensors[at] for at in group])
    return into


def alike(tensors: Sequence[Tensor]) -> list[list[int]]:
    """A `_foreach` operation is one kernel only for tensors of one device and type."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, each in enumerate(tensors):
        groups.setdefault((each.device, each.dtype), []).append(position)
    return list(groups.values())


def _norms_of_alike(tensors: list[Tensor]) -> Tensor:
    if (rows := _fused(tensors)) is None:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))
    return rows[:, -1]


def _fused(tensors: list[Tensor]) -> Tensor | None:
    """None where Triton is absent, or cannot take these."""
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
    except Exception:  # Triton may also lack a C compiler, or not know this GPU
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
    return _stats(len(chunk), *torch.stack([each.double() for each in row]).tolist())


def _stats(
    count: int, nan: float, inf: float, negative: float, first: float, low: float, high: float, norm: float, *_: float
) -> Stats:
    low, high = (low, high) if nan + inf < count else (math.nan, math.nan)
    return Stats(count, int(nan), int(inf), int(negative), int(first) if nan + inf else None, low, high, norm)
