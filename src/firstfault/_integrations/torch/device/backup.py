"""The weights from before an update, which a replay needs once a late check has failed."""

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
    """PyTorch's fused kernels do nothing if `found_inf` is 1. Its other implementations refuse that attribute."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
        and not hasattr(optimizer, "found_inf")
    )


class Aside:
    """One optimizer's copies, which each of its updates writes over."""

    def __init__(self) -> None:
        self._copies: list[Tensor] = []
        self._forms: list[object] = []
        self._needed = self._age = 0

    def keep(self, needed: list[Tensor], wanted: list[Tensor]) -> list[tuple[Tensor, Tensor]] | None:
        """Each tensor with its copy, leaving out the `wanted` if room is short. None if there is too little."""
        tensors = [*needed, *wanted]
        forms: list[object] = [(each.shape, each.dtype, each.device) for each in tensors]
        if forms != self._forms or len(needed) != self._needed or self._age >= _UPDATES_BETWEEN_LOOKS:
            held = sum(each.nbytes for each in self._copies)
            count = next((len(each) for each in (tensors, needed) if _fits(each, held)), 0)
            same = forms == self._forms and count == len(self._copies)
            self._copies = self._copies if same else []
            self._forms, self._needed, self._age = forms, len(needed), 0
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                self._copies = self._copies or [torch.empty_like(each) for each in tensors[:count]]
        self._age += 1
        if not self._copies:
            return None
        tensors = tensors[: len(self._copies)]
        return list(zip(tensors, measure.copies(tensors, self._copies), strict=True))


def _fits(tensors: list[Tensor], held: int) -> bool:
    sizes = collections.Counter[torch.device]()
    for each in tensors:
        sizes[each.device] += each.nbytes
    return all(size <= (cuda.spare_bytes(device) + held / len(sizes)) * _SHARE for device, size in sizes.items())


@contextlib.contextmanager
def put_back(pairs: list[tuple[Tensor, Tensor]], for_good: Callable[[], bool]) -> Iterator[None]:
    """The present values wait on the host, as the replay needs the device's memory. Autograd sees no write."""
    present = [(each, each.detach().to("cpu", copy=True)) for each, _ in pairs]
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
