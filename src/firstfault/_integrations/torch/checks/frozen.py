"""Tells which weights the run has never changed, such as the base model under an adapter."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from firstfault._base import linux

_LEAST_BYTES = 4 << 20
_WORD = 8
_WORDS_OF_A_FILE = 512  # reading all of a mapped weight would load pages that the program may never need


class FrozenWeights:
    """Keeps a checksum of each weight that is frozen at the process's first update.

    That a weight needs no gradient is not enough: it may have been trained earlier, or be written by hand as an
    average of others. A write through `.data` does not even change its version counter.
    """

    def __init__(self) -> None:
        self._is_first = True
        # By id: the weight, its version counter, how many of its words are added up, and their sum.
        self._first: dict[int, tuple[weakref.ref[Tensor], int, int, Tensor]] = {}

    def note(self, models: Iterable[Module]) -> None:
        """Take the checksums, at the first call and if most of these models is frozen. It waits for no device."""
        if not self._is_first:
            return
        self._is_first = False
        weights = {id(weight): weight for model in models for weight in model.parameters() if _is_plain(weight)}
        frozen = [weight for weight in weights.values() if not weight.requires_grad]
        size = sum(weight.nbytes for weight in frozen)
        if size < max(_LEAST_BYTES, sum(weight.nbytes for weight in weights.values()) / 2):
            return
        files = linux.mapped_files()
        for weight in frozen:
            address = weight.data_ptr() if weight.is_cpu else -1
            words = _WORDS_OF_A_FILE if any(address in file for file in files) else weight.nbytes // _WORD
            self._first[id(weight)] = weakref.ref(weight), weight._version, words, _checksum(weight, words)

    def has(self, weight: Tensor) -> bool:
        """Return whether a weight was frozen at the first update, and has not changed since."""
        if id(weight) not in self._first or not _is_plain(weight):
            return False
        reference, version, words, checksum = self._first[id(weight)]
        return reference() is weight and weight._version == version and int(_checksum(weight, words)) == int(checksum)


def _is_plain(weight: Tensor) -> bool:
    """Return whether a weight is a row of whole words in memory."""
    if type(weight).__torch_dispatch__ is not Parameter.__torch_dispatch__ or torch.nn.parameter.is_lazy(weight):
        return False
    if weight.layout != torch.strided or weight.is_meta or weight.is_quantized or weight.is_inference():
        return False
    start = weight.storage_offset() * weight.element_size()
    is_held = weight.untyped_storage().nbytes() >= start + weight.nbytes  # FSDP frees a weight's memory
    return is_held and weight.is_contiguous() and weight.nbytes % _WORD == start % _WORD == 0 < weight.nbytes


def _checksum(weight: Tensor, words: int) -> Tensor:
    return weight.detach().view(-1).view(torch.int64)[:words].sum()
