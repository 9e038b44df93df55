"""Recognizes a 0/0 that is the mean of a loss over no labels, written as a sum divided by a count."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, cast

from torch import Tensor

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.recorder import Key
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder

_LOSS_KERNELS = ("nll_loss_forward", "nll_loss2d_forward")
_COMPARISONS = ("eq", "ne")
_IGNORED = -100  # PyTorch's default ignore_index


class _LossAdder(GuardedRecorder):
    """Adds 1 to each loss that is 0 because its labels are ignored, and inverts a mask that leaves out every label."""

    losses: tuple[tuple[Tensor, int], ...] = ()  # which labels are ignored, and their value

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        result = super().run_kernel(func, kernel, args, kwargs, targets)
        if kernel.name in _LOSS_KERNELS:
            bound = kernel.bind(args, kwargs)
            if (ignored := bound["target"] == bound["ignore_index"]).any():
                self.losses += ((ignored, bound["ignore_index"]),)
                result[0].add_(ignored.reshape(result[0].shape) if result[0].dim() else ignored.all())
        elif kernel.name in _COMPARISONS and not targets and _are_all_ignored(*args[:2]):
            self.losses += ((args[0] == _IGNORED, _IGNORED),)
            result.logical_not_()
        return result


def _are_all_ignored(labels: Tensor, other: object) -> bool:
    return type(other) is int and other == _IGNORED and not labels.is_floating_point() and bool((labels == other).all())


def as_missing_labels(finding: Finding, plan: Plan, result: Result, sanitized: Collection[Key]) -> Finding:
    """Return an FF0211 finding in place of this 0/0, if it averages a loss whose labels are all ignored."""
    origin, ops = result.origin, result.recorder.ops
    if origin is None or not any(op.key[1] in (*_LOSS_KERNELS, *_COMPARISONS) for op in ops):
        return finding
    # The 0/0 goes away only if it is made of that loss or that mask.
    changed = Replay(plan, sanitized=sanitized, places=False, recorder=_LossAdder).run()
    losses = cast(_LossAdder, changed.recorder).losses
    graph = changed.recorder.graph
    division = next((op for op in changed.recorder.ops if op.key == origin), None)
    if not losses or division is None:
        return finding
    if (stats := graph.value(graph.first_output(division.id)).stats).nan:
        return finding
    ignored, label = next((loss for loss in losses if loss[0].all()), losses[-1])
    facts = {"labels": ignored.numel() if ignored.all() else None, "empty": stats.inf, "parts": stats.count}
    return dataclasses.replace(finding).reword(Message("torch_origins.no_labels", label=label, op=finding.op, **facts))
