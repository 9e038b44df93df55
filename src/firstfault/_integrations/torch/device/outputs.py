"""A model's outputs outside training. They are held unread until the program itself waits for one of their results."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._integrations.torch.hooks import loaders
from firstfault._native import Entry
from firstfault._numeric.device import measure

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_MOST_BYTES = 256 << 20
_MOST_CALLS = 4096


class Outputs:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel = sentinel
        self._calls: list[tuple[bool, Entry, list[Tensor], list[Tensor]]] = []
        self._results: dict[int, Tensor] = {}  # the outputs, and all that has been computed from them
        self._unread: list[Tensor] = []
        self._needed: list[object] = []  # the tape holds models and datasets weakly
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES or len(self._calls) > _MOST_CALLS

    def add(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._unread += [each for each in outputs if each.is_floating_point()]
        self._needed += [entry.callable, *loaders.datasets_in_use()]
        self._keep(True, entry, inputs, outputs)
        self._sentinel.tape.holding = True

    def follow(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Whether the call uses an output. One that goes into a training loss is left to the check of that."""
        if not any(id(each) in self._results for each in inputs) or any(each.requires_grad for each in outputs):
            return False
        self._keep(False, entry, inputs, outputs)
        return True

    def read(self) -> None:
        """If one is bad, the calls since then are told as they would have been at the time."""
        calls, unread, evaluation = self._calls, self._unread, self._sentinel.evaluation
        try:
            if not unread or measure.norms(unread).sum().isfinite():
                return
            for is_output, entry, inputs, outputs in calls:
                if is_output:
                    evaluation.bad_output(entry, inputs, outputs)
                elif self._sentinel.tape.following:
                    evaluation.follow(entry, inputs, outputs)
        finally:
            self.forget()

    def forget(self) -> None:
        self._calls, self._results, self._unread, self._needed, self._bytes = [], {}, [], [], 0
        self._sentinel.tape.holding = False

    def _keep(self, is_output: bool, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._calls.append((is_output, entry, inputs, outputs))
        new = [each for each in (*inputs, *outputs) if id(each) not in self._results and not each.is_nested]
        self._bytes += sum(each.numel() * each.element_size() for each in new)
        self._results.update({id(each): each for each in outputs})
