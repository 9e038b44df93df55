"""Implements `--inspect`, which records one step as it really runs, for a fault that no replay can bring back."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.diagnose.explainer import explainer_of
from firstfault._integrations.torch.diagnose.recorder import Op, Recorder
from firstfault._integrations.torch.names import Names
from firstfault._native import Source

_MOST_BYTES = 1 << 30
_MOST_OPERATIONS = 500_000


class Inspection(Recorder):
    """Records the program's own operations, from its construction until `close`."""

    def __init__(self, step: int) -> None:
        super().__init__(kept=None)
        self.classify = lambda tensor: Source.parameter if isinstance(tensor, torch.nn.Parameter) else Source.tensor
        self._step = step
        self._kept_operands: collections.deque[tuple[Op, int]] = collections.deque()
        self._bytes = 0
        self.open = True
        self.__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.open or len(self.ops) > _MOST_OPERATIONS:
            return func(*args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        op = self.ops[-1]
        if op.operands is not None and not self.graph.is_origin(op.id):
            size = sum(output.numel() * output.element_size() for output in op.operands.outputs)
            self._kept_operands.append((op, size))
            self._bytes += size
        while self._bytes > _MOST_BYTES:
            op, size = self._kept_operands.popleft()
            op.operands, self._bytes = None, self._bytes - size
        return result

    def close(self) -> None:
        """Stop recording."""
        self.open = False
        if compat.current_dispatch_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def finding(self, symptoms: Iterable[Tensor], ending: str) -> Finding | None:
        """Return the finding for the earliest origin of these tensors' bad values."""
        was_open, self.open = self.open, False
        try:
            if (explainer := explainer_of(self, symptoms, Names())) is None:
                return None
            finding = explainer.finding(ending)
            finding = explainer.second_opinion(finding) or finding
            finding.step, finding.confidence = self._step, "observed"
            return finding
        finally:
            self.open = was_open
