"""Measures and scales PyTorch gradients: in the engine where it can read them, else in PyTorch's own operations."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

import torch
from torch import Tensor

from firstfault import _native
from firstfault._native import Magnitude, is_viewable
from firstfault._numeric.device import measure

# Over any norm of the narrow types, this gives a factor that is the product of two normal float32 numbers.
_LEAST_QUEUED_LIMIT = 2.0**-64


def norms(grads: list[Tensor], p: float, foreach: bool | None) -> list[Magnitude]:
    """Return the p-norm of each gradient, with no overflow or underflow."""
    if all(map(is_viewable, grads)):
        return _native.p_norms(grads, p, torch.get_num_threads())
    measured = [(grad, 0) if is_viewable(grad) else _sizes(grad, p) for grad in grads]
    tensors = [tensor for tensor, _ in measured]
    host, groups = _by_place(tensors)
    found = dict(zip(host, _native.p_norms([tensors[i] for i in host], p, torch.get_num_threads()), strict=True))
    # Every device gets its work before any is waited for.
    started = [_start_norms([tensors[i] for i in group], p, foreach) for group in groups]
    for group, rows in zip(groups, started, strict=True):
        found.update(zip(group, (_finish_norm(row, p) for row in rows.tolist()), strict=True))
    return [Magnitude(found[i].fraction, found[i].exponent + shift) for i, (_, shift) in enumerate(measured)]


def scale(grads: list[Tensor], factor: Magnitude, foreach: bool | None) -> None:
    """Multiply the gradients by the factor, in place."""
    grads = _distinct(grads)[::-1]  # the last to be read are still in the cache
    tensors = [grad if is_viewable(grad) else _real_view(_stored(grad)) for grad in grads]
    host, groups = _by_place(tensors)
    _native.scale([tensors[i] for i in host], factor, torch.get_num_threads())
    for group in groups:
        _scale_alike([tensors[i] for i in group], factor, foreach)
    for grad in grads:
        torch.autograd.graph.increment_version(grad)


def can_queue(grads: list[Tensor], max_norm: float, p: float) -> bool:
    """Return whether every device can do the whole clip in float64, so that the host need not wait for the norm."""
    return (
        bool(grads)
        and p in (1, 2, math.inf)
        and max_norm >= _LEAST_QUEUED_LIMIT
        and all(
            (not grad.is_cpu or _native.device_path_forced())
            and type(grad) is Tensor
            and grad.layout == torch.strided
            and grad.dtype in measure.NARROW
            and _widest(grad.device) == torch.float64
            for grad in grads
        )
    )


def queue_clip(grads: list[Tensor], max_norm: float, p: float, foreach: bool | None) -> Tensor:
    """Clip on the devices. The norm is returned in float64, as only a wait would tell if less can hold it."""
    if p == 2 and foreach is not False:
        parts = [measure.norms(grads)]
    else:
        parts = [
            _wide_norms([grads[i] for i in group], p, foreach).to(grads[0].device) for group in measure.alike(grads)
        ]
    norm: Tensor = torch.linalg.vector_norm(torch.cat(parts), p)
    factor = torch.where(norm.isfinite() & (norm > max_norm), max_norm / norm, 1.0)
    grads = _distinct(grads)
    for group in measure.alike(grads):
        tensors = [grads[i] for i in group]
        here = factor.to(tensors[0].device)
        if tensors[0].dtype == torch.float32 and foreach is not False:
            # One fast kernel takes only a factor of the tensors' own type, and this one may need two.
            first = here.clamp(min=2.0**-120)
            torch._foreach_mul_(tensors, first.float())
            torch._foreach_mul_(tensors, (here / first).float())
        else:
            # With a dimension, the factor is not rounded to the tensor's type.
            here = here[None]
            for tensor in tensors:
                torch.atleast_1d(tensor).mul_(here)
    return norm


def norm_as_tensor(norm: float, grads: list[Tensor]) -> Tensor:
    """Return the norm in the gradients' type and on their device, as PyTorch does, if that type can hold it."""
    if not grads:
        return torch.tensor(0.0)
    dtype, device = _common_type(frozenset(grad.dtype for grad in grads)), grads[0].device
    limits = torch.finfo(dtype)
    if 0 < norm < limits.tiny or limits.max < norm < math.inf:
        dtype = torch.float64
        device = device if _widest(device) == dtype else torch.device("cpu")
    return torch.full((), norm, dtype=dtype, device=device)


@functools.cache
def _common_type(dtypes: frozenset[torch.dtype]) -> torch.dtype:
    # PyTorch can neither promote nor compare float8.
    reals = (torch.float32 if dtype.itemsize == 1 else dtype.to_real() for dtype in dtypes)
    return functools.reduce(torch.promote_types, reals)


def _distinct(grads: list[Tensor]) -> list[Tensor]:
    """Return each gradient once. Parameters can share one, which must be scaled once."""
    return list({id(grad): grad for grad in grads}.values())


def _widest(device: torch.device) -> torch.dtype:
    """Return the widest float type of a device. Other kinds may lack float64, or narrow it in silence."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def _by_place(tensors: list[Tensor]) -> tuple[list[int], list[list[int]]]:
    """Return the positions of the tensors that the engine reads, and of the rest in groups for one operation."""
    host = []
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if is_viewable(tensor):
            host.append(position)
        else:
            groups[tensor.device, tensor.dtype, type(tensor), getattr(tensor, "device_mesh", None)].append(position)
    return host, list(groups.values())


def _stored(grad: Tensor) -> Tensor:
    """Return the values in a gradient's memory, up to sign."""
    if grad.layout != torch.strided:
        return grad._values() if grad.is_sparse else grad.values()
    if grad.is_conj():
        return grad.conj()
    return torch._neg_view(grad) if grad.is_neg() else grad


def _real_view(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _sizes(grad: Tensor, p: float) -> tuple[Tensor, int]:
    """Return real, dense values whose p-norm, times 2 to the power of the second result, is the gradient's."""
    stored = _stored(grad)
    repeated = grad.is_sparse and not grad.is_coalesced()
    if grad.layout == torch.strided and (p == 2 or not grad.is_complex()):
        return _real_view(stored), 0
    wide = _widest(grad.device)
    stored = stored.to(wide.to_complex() if grad.is_complex() else wide)

    def sizes_of(values: Tensor) -> Tensor:
        if repeated:
            values = torch.sparse_coo_tensor(grad._indices(), values, grad.shape, check_invariants=False)
            values = values.coalesce().values()
        values = values.abs() if values.is_complex() else values
        # One implicit zero has the same effect on a norm as all of them.
        return torch.cat([values.flatten(), values.new_zeros(1)]) if values.numel() < grad.numel() else values

    sizes = sizes_of(stored)
    # A modulus, or the sum of the entries for one index, can overflow where the stored values are finite.
    if (wide == torch.float64 and grad.dtype.to_real() != wide) or sizes.isfinite().all():
        return sizes, 0
    shift = stored.numel().bit_length() + 1
    return sizes_of(stored * 2.0**-shift), shift


def _whole(tensor: Tensor) -> Tensor:
    """Gather a DTensor, or a reduction of one, which otherwise covers only this rank's shard."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _wide_norms(tensors: list[Tensor], p: float, foreach: bool | None) -> Tensor:
    if foreach is False:
        return torch.stack([torch.linalg.vector_norm(tensor, p, dtype=torch.float64) for tensor in tensors])
    return torch.stack(torch._foreach_norm(tensors, p, dtype=torch.float64))


def _start_norms(tensors: list[Tensor], p: float, foreach: bool | None) -> Tensor:
    """Return a row for each of some tensors of one type: its norm, or what `_finish_norm` needs to find that."""
    wide = _widest(tensors[0].device)
    if p in (1, 2) and wide == torch.float64 and tensors[0].dtype in measure.NARROW:
        return _whole(_wide_norms(tensors, p, foreach))[:, None]
    # Gathered, as a rank may have an empty shard, and a maximum across ranks may drop a NaN.
    return torch.stack([part for tensor in tensors for part in _powers(_whole(tensor).to(wide).abs(), p)]).view(-1, 3)


def _powers(sizes: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the greatest size, the size with the greatest power, and the sum of all powers relative to that one."""
    greatest = sizes.max()
    pivot = sizes.min() if p < 0 else greatest
    if math.isinf(p):
        return greatest, pivot, torch.ones_like(pivot)
    if p == 0:
        return greatest, pivot, sizes.sign().sum()
    ratios = sizes / pivot
    powers = ratios**p
    if abs(p) < 1:
        # With a small p, a ratio that is out of range still counts.
        in_range = (ratios >= torch.finfo(sizes.dtype).tiny) & ratios.isfinite()
        powers = powers.where(in_range, ((sizes.log() - pivot.log()) * p).exp())
    return greatest, pivot, powers.sum()


def _finish_norm(row: list[float], p: float) -> Magnitude:
    if len(row) == 1 or not math.isfinite(row[0]):
        return Magnitude(row[0])
    _, pivot, total = row
    return Magnitude(total) if p == 0 else Magnitude.from_powers(Magnitude(pivot), total, p)


def _scale_alike(tensors: list[Tensor], factor: Magnitude, foreach: bool | None) -> None:
    """Multiply tensors of one type in steps that each fit in the type that PyTorch multiplies them in."""
    dtype = tensors[0].dtype
    if dtype.itemsize == 1:  # PyTorch has no arithmetic on float8
        for tensor in tensors:
            wider = tensor.float()
            _scale_alike([wider], factor, foreach)
            tensor.copy_(wider)
        return
    step = -1000 if dtype == torch.float64 else -120
    fraction, left = factor.fraction, max(factor.exponent, 3 * step)
    while fraction != 1 or left:
        taken = max(left, step)
        multiplier = math.ldexp(fraction, taken)
        if foreach is False or dtype.itemsize == 2:  # foreach may round the multiplier to the tensors' type
            for tensor in tensors:
                tensor.mul_(multiplier)
        else:
            torch._foreach_mul_(tensors, multiplier)
        fraction, left = 1, left - taken
