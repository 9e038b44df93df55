"""Holds a model's outputs outside training unread, until the program itself waits for one of their results."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._native import Entry
from firstfault._numeric.device import measure

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_MOST_BYTES = 256 << 20
_MOST_CALLS = 4096


class Outputs:
    """Holds those outputs, and the calls that have used them since."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker = checker
        self._calls: list[tuple[bool, Entry, list[Tensor], list[Tensor]]] = []
        self._results: dict[int, Tensor] = {}  # the outputs, and all that has been computed from them
        self._unread: list[Tensor] = []
        self._needed: list[object] = []  # the tape holds models and datasets weakly
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Return whether so much is held that it must be read now."""
        return self._bytes > _MOST_BYTES or len(self._calls) > _MOST_CALLS

    def add(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Hold the outputs of a model's call."""
        self._unread += [output for output in outputs if output.is_floating_point()]
        self._needed += [entry.callable, *self._checker.tapes.datasets_in_use()]
        self._keep(True, entry, inputs, outputs)
        self._checker.tape.holding = True

    def follow(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Hold a call if it uses an output, and return whether it does. A training loss has its own check."""
        if not any(id(tensor) in self._results for tensor in inputs) or any(tensor.requires_grad for tensor in outputs):
            return False
        self._keep(False, entry, inputs, outputs)
        return True

    def read(self) -> None:
        """Read the outputs. If one is bad, check the calls since then as they would have been at the time."""
        calls, unread, evaluation = self._calls, self._unread, self._checker.evaluation
        try:
            if not unread or measure.norms(unread).sum().isfinite():
                return
            for is_output, entry, inputs, outputs in calls:
                if is_output:
                    evaluation.bad_output(entry, inputs, outputs)
                elif self._checker.tape.following:
                    evaluation.follow(entry, inputs, outputs)
        finally:
            self.forget()

    def forget(self) -> None:
        """Drop all that is held."""
        self._calls, self._results, self._unread, self._needed, self._bytes = [], {}, [], [], 0
        self._checker.tape.holding = False

    def _keep(self, is_output: bool, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._calls.append((is_output, entry, inputs, outputs))
        new = [tensor for tensor in (*inputs, *outputs) if id(tensor) not in self._results and not tensor.is_nested]
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in new)
        self._results.update({id(tensor): tensor for tensor in outputs})
