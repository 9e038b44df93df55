"""Reads the values of tensors of any layout, on any device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.catalogue import Message
from firstfault._base.findings import label as label
from firstfault._base.findings import operand_of
from firstfault._integrations.torch import compat
from firstfault._native import Stats
from firstfault._numeric.arrays import scan
from firstfault._numeric.device import cuda, measure

_LEAST_ROOT = 15.0  # no square of a smaller number overflows, in any type


def values_of(tensor: Tensor) -> Tensor | None:
    """Return the stored values as a dense, real tensor, or None if there are none that could be NaN."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if compat.is_functorch_wrapped(tensor) or (runs_behind(tensor) and cuda.is_capturing()):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    elif not has_memory(tensor):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def has_memory(tensor: Tensor) -> bool:
    """Return whether a dense tensor's storage has not been resized to nothing."""
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


def runs_behind(tensor: Tensor) -> bool:
    """Return whether the tensor is on a device for which checks are deferred."""
    return not _native.is_on_host(tensor) and (tensor.is_cuda or _native.device_path_forced())


def stats_of(tensor: Tensor | None) -> Stats:
    """Return the statistics of a tensor's values. They are empty for None."""
    if tensor is not None and _native.is_on_host(tensor):
        return _native.scan(tensor)
    values = None if tensor is None else values_of(tensor)
    return Stats() if values is None else scan(values)


def stats_if_bad(tensor: Tensor) -> Stats | None:
    """Return the statistics if a value is NaN or Inf. Nothing but a norm leaves the device otherwise."""
    if not _native.is_on_host(tensor) and not math.isnan(norms_of([tensor])[0]):
        return None
    stats = stats_of(tensor)
    return stats if stats.bad else None


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    """Return the L2 norms, with NaN for a tensor that is not finite. It waits once for each device."""
    norms = [0.0] * len(tensors)
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for position, tensor in enumerate(tensors):
        if (values := values_of(tensor)) is not None:
            by_device.setdefault(values.device, {})[position] = values
    for device, group in by_device.items():
        on_host = device.type == "cpu" and not _native.device_path_forced()
        found = [math.nan] * len(group) if on_host else _device_norms(device, list(group.values()))
        for (position, values), norm in zip(group.items(), found, strict=True):
            if not math.isfinite(norm):  # the square of a finite value may have overflowed
                stats = scan(values)
                norm = math.nan if stats.bad else stats.norm
            norms[position] = norm
    return norms


def _device_norms(device: torch.device, tensors: list[Tensor]) -> list[float]:
    wide = torch.float32 if device.type == "mps" else torch.float64
    tensors = [tensor.float() if tensor.element_size() == 1 else tensor for tensor in tensors]
    return torch.stack(compat.foreach_norm(tensors, 2, dtype=wide)).tolist()


def measurable(numbered: Iterable[tuple[int, Tensor]]) -> dict[int, Tensor]:
    """Return the values of those tensors whose norms can be measured without waiting, under the same numbers."""
    found = dict(numbered)
    if measure.are_measurable([*found.values()]):
        return found
    plain = ((at, values_of(tensor)) for at, tensor in found.items())
    return {at: values for at, values in plain if values is not None and measure.are_measurable([values])}


def completed(survey: _native.Survey, measured: Mapping[int, float] | None = None) -> _native.Survey:
    """Fill in the tensors that the engine could not read. Those with a finite norm in `measured` are not read again."""
    if not (elsewhere := survey.elsewhere):
        return survey
    norms, known = survey.norms, {at: norm for at, norm in (measured or {}).items() if math.isfinite(norm)}
    unknown = {at: tensor for at, tensor in elsewhere if at not in known}
    known.update(zip(unknown, norms_of([*unknown.values()]), strict=True))
    for position, tensor in elsewhere:
        norm = known[position]
        norms[position] = norm
        if math.isnan(norm) or norm > survey.largest:
            survey.largest = norm
        if norm > _LEAST_ROOT and norm * norm > torch.finfo(tensor.dtype).max:
            survey.near_overflow = True
    survey.norms = norms
    return survey


def survey(tensors: Iterable[Tensor | None]) -> _native.Survey:
    """Measure the norms of these tensors, wherever they are."""
    return completed(_native.survey_tensors(tensors))


def any_bad(tensors: Iterable[Tensor | None], allow_negative_infinity: bool = False) -> bool:
    """Return whether any of the tensors holds a NaN or an Inf."""
    found = filter(None, (stats_if_bad(tensor) for tensor in tensors if tensor is not None))
    return any(not allow_negative_infinity or stats.nan or stats.inf > stats.negative_inf for stats in found)


def bad_rows(tensor: Tensor) -> list[bool]:
    """Tell for each row whether it holds a NaN or an Inf. Empty if none does, or if it has no rows."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.ndim == 0 or stats_if_bad(tensor) is None:
        return []
    values = values_of(tensor)
    return [] if values is None else (~values.isfinite()).reshape(len(values), -1).any(1).tolist()


def sanitized(tensor: Tensor) -> Tensor:
    """Return a copy in which each bad value is 0.5, which lies inside the domain of nearly every operation."""
    return tensor.detach().nan_to_num(0.5, 0.5, 0.5)


def address(tensor: Tensor) -> int:
    """Return a number that is the same for all tensors that share memory."""
    try:
        return int(compat.storage_address(tensor))
    except RuntimeError:
        return id(tensor)


def dtype_name(tensor: Tensor) -> str:
    """Return a name such as "float32"."""
    return str(tensor.dtype).removeprefix("torch.")


def describe(name: str, tensor: Tensor) -> dict[str, Any]:
    """Return a tensor's entry in `Finding.operands`."""
    return operand_of(name, dtype_name(tensor), None if tensor.is_nested else tensor.shape, stats_of(tensor))


def operand(name: str, value: Any, *, mask: bool = False, made_at: str = "") -> _native.Operand:
    """Wrap a tensor of any layout or device, or a number, for the engine's rules."""
    if isinstance(value, Tensor) and not _native.is_viewable(value):
        values = values_of(value)
        value = (value.detach() if values is None else values).cpu().resolve_neg()
        value = value if _native.is_viewable(value) else []
    return _native.Operand(name, value, mask, made_at)


def already_bad(value: Tensor, origin: str, name: str | None = None, **evidence: Any) -> Message:
    """Explain a tensor that was not finite before any operation read it."""
    call = _native.Call("", "", [], [operand("", value)])
    return _native.explain(**{"phase": "input", **evidence}, call=call, source=origin, tensor=name or "")
