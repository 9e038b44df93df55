"""Keeps the weights from before an update, which a replay needs once a deferred check has failed."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault._numeric.device import cuda, measure

# Of the memory that the program has never needed: a later batch may be larger than any so far.
_SHARE = 1 / 3
_UPDATES_BETWEEN_LOOKS = 64


def can_be_gated(optimizer: Optimizer) -> bool:
    """Return whether setting `found_inf` to 1 turns the step off. Only PyTorch's fused kernels accept that."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
        and not hasattr(optimizer, "found_inf")
    )


class WeightBackup:
    """One optimizer's copies, which each of its updates writes over."""

    def __init__(self) -> None:
        self._copies: list[Tensor] = []
        self._forms: list[object] = []
        self._needed = self._age = 0

    def keep(self, needed: list[Tensor], wanted: list[Tensor]) -> list[tuple[Tensor, Tensor]] | None:
        """Return each tensor with its copy: without the `wanted` if room is short, or None if there is too little."""
        tensors = [*needed, *wanted]
        forms: list[object] = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        if forms != self._forms or len(needed) != self._needed or self._age >= _UPDATES_BETWEEN_LOOKS:
            held = sum(copy.nbytes for copy in self._copies)
            count = next((len(group) for group in (tensors, needed) if _fits(group, held)), 0)
            same = forms == self._forms and count == len(self._copies)
            self._copies = self._copies if same else []
            self._forms, self._needed, self._age = forms, len(needed), 0
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                self._copies = self._copies or [torch.empty_like(tensor) for tensor in tensors[:count]]
        self._age += 1
        if not self._copies:
            return None
        tensors = tensors[: len(self._copies)]
        return list(zip(tensors, measure.copies(tensors, self._copies), strict=True))


def _fits(tensors: list[Tensor], held: int) -> bool:
    sizes = collections.Counter[torch.device]()
    for tensor in tensors:
        sizes[tensor.device] += tensor.nbytes
    return all(size <= (cuda.spare_bytes(device) + held / len(sizes)) * _SHARE for device, size in sizes.items())


@contextlib.contextmanager
def put_back(pairs: list[tuple[Tensor, Tensor]], for_good: Callable[[], bool]) -> Iterator[None]:
    """Write the copies back, unseen by autograd. The present values wait on the host, to leave room for a replay."""
    present = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor, _ in pairs]
    try:
        _write(pairs)
        yield
    finally:
        if not for_good():
            _write(present)


def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, values in pairs:
        if tensor.shape == values.shape:
            tensor.data.copy_(values)
